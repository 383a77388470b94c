"""The two halves of a boosting fit, on arrays."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from seasonfl.federation.algorithms.trees.booster import BINNING_EXCHANGES, Booster, Options
from seasonfl.federation.algorithms.trees.losses import MAX_SUMMED_ROWS, AbsoluteError, CrossEntropy
from seasonfl.federation.algorithms.trees.replies import TrainingRows, add_reply, create_sums
from seasonfl.training.trees.binning import MAX_BIN, MISSING_BIN, Bins
from seasonfl.training.trees.forest import find_sample_nodes

OPTIONS = Options(exchanges=40, trees_per_exchange=8, depth=6, lr=0.55, min_leaf_rows=10)


def fit_forest(x, y, loss, clients=None, weights=None, options=OPTIONS, transform_sums=dict):
    """Fit on the sum of separately computed replies. `clients` has each row's client."""
    keys = np.linspace(0, 1, len(y), endpoint=False)
    y = y.astype(np.float32 if loss == AbsoluteError() else np.int64)
    weights = np.ones(len(y)) if weights is None else weights
    clients = np.zeros(len(y)) if clients is None else clients
    masks = [clients == client for client in np.unique(clients)]
    shards = [TrainingRows(x[mask], y[mask], weights[mask], keys[mask]) for mask in masks]
    caches = [None] * len(shards)
    booster = Booster(options, loss, x.shape[1], seed=0, stage=0)
    for _ in range(options.exchanges):
        request = booster.create_request(is_new_cohort=False)
        replies = [create_sums(request, loss) for _ in shards]
        for index, shard in enumerate(shards):
            caches[index] = add_reply(
                request, loss, lambda shard=shard: shard, caches[index], replies[index]
            )
        assert all(array.dtype == np.int32 for array in replies[0].values())
        sums = {name: sum(reply[name] for reply in replies) for name in replies[0]}
        booster.apply_sums(request, transform_sums(sums))
    return booster.get_forest()


def fit_bins(x):
    bins = Bins.create_grid(x.shape[1])
    for _ in range(BINNING_EXCHANGES - 1):
        bins = bins.subdivide(bins.count_values(x))
    return bins.merge(bins.count_values(x))


def create_inputs(row_count, feature_count=4, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, feature_count))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e12, 0), (1e6, -1.7e9)])
def test_bins_have_about_equal_counts_in_any_unit(scale, shift):
    x = scale * np.c_[create_inputs(20_000, 1), np.exp(3 * create_inputs(20_000, 1, 1))] + shift
    bins = fit_bins(x)
    encoded = bins.encode(x)
    assert np.bincount(encoded[:, 0]).max() < 3 * len(x) / MAX_BIN
    assert shift or np.bincount(encoded[:, 1]).max() < 3 * len(x) / MAX_BIN
    edges = bins.edges[: bins.edge_starts[1]]
    assert np.array_equal(encoded[:, 0], 1 + np.searchsorted(edges, x[:, 0]))


def test_bins_separate_discrete_values_and_reveal_no_outlier():
    x = np.ones((5000, 4))
    x[:8, 0] = 0
    x[:, 1] = np.arange(5000) % 24
    x[:, 2] = np.nan
    x[0, 3] = 987_654.321
    bins = fit_bins(x)
    encoded = bins.encode(x)
    assert [len(np.unique(column)) for column in encoded.T[:3]] == [2, 24, 1]
    assert (encoded[:, 2] == MISSING_BIN).all()
    x[0, 3] = 600_000
    assert np.array_equal(fit_bins(x).edges, bins.edges)


@pytest.mark.parametrize("loss", [AbsoluteError(), CrossEntropy(2), CrossEntropy(7)])
def test_forest_is_independent_of_the_partition_among_clients(loss):
    x = create_inputs(400)
    y = np.abs(3 * x[:, 0] * x[:, 1]) % max(loss.output_count, 2)
    weights = np.exp(x[:, 2])
    x[::7, 1] = np.nan
    clients = np.digitize(x[:, 0], [-2.5, 0, 1])
    pooled = fit_forest(x, y, loss, weights=weights)
    federated = fit_forest(x, y, loss, clients, weights)
    assert all(map(np.array_equal, pooled, federated))
    pooled.validate(4, loss.output_count)


def test_missing_value_is_learned_as_separate_category():
    x = create_inputs(600, 2)
    x[::3, 0] = np.nan
    forest = fit_forest(x, 5.0 * np.isnan(x[:, 0]), AbsoluteError())
    outputs = forest.predict(np.array([[np.nan, 0], [-9, 0], [0, 0], [9, 0], [0, np.nan]]))
    assert outputs[:, 0] == pytest.approx([5, 0, 0, 0, 0], abs=0.1)


def test_regression_predicts_the_weighted_median():
    y = np.resize([1.0, 1.0, 1.0, 3.0, 1000.0], 500)
    x = np.zeros((500, 1))
    assert fit_forest(x, y, AbsoluteError()).predict(x[:1]) == pytest.approx(1, abs=0.01)
    forest = fit_forest(x, y, AbsoluteError(), weights=np.where(y == 3, 5e6, 1e6))
    assert forest.predict(x[:1]) == pytest.approx(3, abs=0.01)


def test_probabilities_are_calibrated_and_an_absent_class_is_improbable():
    x = (np.arange(2000) % 2)[:, None].astype(float)
    y = np.arange(2000) // 2 % 10 < np.where(x[:, 0], 8, 1)
    exponentials = np.exp(fit_forest(x, y, CrossEntropy(3)).predict(x[:2]))
    probabilities = exponentials / exponentials.sum(1, keepdims=True)
    assert probabilities == pytest.approx(np.array([[0.9, 0.1, 0], [0.2, 0.8, 0]]), abs=0.005)


def test_every_leaf_has_the_minimum_row_count():
    x = create_inputs(300)
    options = replace(OPTIONS, min_leaf_rows=17)
    forest = fit_forest(x, np.exp(3 * x[:, 0]), AbsoluteError(), options=options)
    bins = Bins(forest.edges, forest.edge_starts).encode(x)
    tree_count = len(forest.nodes)
    ranges = np.tile([[[0, len(x)]]], (tree_count, 1, 1))
    leaves = find_sample_nodes(bins, forest.nodes, np.full(tree_count, 6), ranges)
    for tree_leaves in leaves.reshape(tree_count, -1):
        assert np.unique(tree_leaves, return_counts=True)[1].min() >= 17
    assert leaves.max() > 6


def test_sums_that_may_have_overflowed_are_discarded():
    exchange_numbers = count(1)

    def enlarge_last_cohort(sums):
        is_last = next(exchange_numbers) == OPTIONS.exchanges
        return sums | {"row_count": np.array([MAX_SUMMED_ROWS + 1])} if is_last else sums

    x = create_inputs(100)
    forest = fit_forest(x, x[:, 0], AbsoluteError(), transform_sums=enlarge_last_cohort)
    assert forest.values[-16:-8].any()
    assert not forest.values[-8:].any()


@pytest.mark.parametrize("class_count", [1, 2, 6])
def test_error_is_close_to_pooled_scikit_learn(class_count):
    ensemble = pytest.importorskip("sklearn.ensemble")
    x = create_inputs(5000, 5)
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + 0.5 * create_inputs(5000, 1, 1)[:, 0]
    train = slice(600)
    test = slice(600, None)
    if class_count == 1:
        pooled = ensemble.HistGradientBoostingRegressor(loss="absolute_error")
        predictions = fit_forest(x[train], y[train], AbsoluteError()).predict(x[test])[:, 0]
    else:
        y = y.argsort().argsort() * class_count // len(y)
        pooled = ensemble.HistGradientBoostingClassifier(max_iter=200 // class_count)
        forest = fit_forest(x[train], y[train], CrossEntropy(class_count))
        predictions = forest.predict(x[test]).argmax(1)
    with pytest.importorskip("threadpoolctl").threadpool_limits(1):
        expected = pooled.fit(x[train], y[train]).predict(x[test])
    assert np.abs(predictions - y[test]).mean() < 1.02 * np.abs(expected - y[test]).mean()

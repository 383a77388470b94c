"""The ridge algorithm, checked against a ridge regression on the pooled rows."""

import numpy as np
import pytest
import torch
from support.datasets import TOY
from support.jobs import plan_job, run_job

from seasonfl import InputError, tensors
from seasonfl.federation.algorithms.ridge import statistics as ridge
from seasonfl.runner.execution.cache import RunCache
from seasonfl.runner.execution.local_executor import LocalExecutor
from seasonfl.runner.execution.progress import ProgressDisplay
from seasonfl.utils.hardware import use_single_thread

CLOSED_FORM = {"preset": "closed-form", "model.filters": 2}
OVERLAPPING = [
    {"name": "Winter", "rounds": 2, "classes": ["a", "b"]},
    {"name": "Spring", "rounds": 1, "classes": ["b", "c"]},
    {"name": "Summer", "rounds": 1, "classes": ["d", "a"]},
]


def solve_pooled_ridge(x, y, relative_ridge, weights=None):
    weights = np.ones(len(x)) if weights is None else weights
    centred = x - np.average(x, 0, weights)
    gram = centred.T * weights @ centred
    penalty = relative_ridge * np.trace(gram) / weights.sum() * np.eye(len(gram))
    return np.linalg.solve(gram + penalty, centred.T * weights @ y).T


def accumulate_statistics(rows, sizes):
    statistics = ridge.RidgeStatistics.create_empty(rows.shape[1])
    for index, part in enumerate(torch.from_numpy(rows).float().split(sizes)):
        statistics.add_replies(ridge.summarize_rows(part, str(index)))
    return statistics


@pytest.mark.parametrize("sizes", [[200], [1, 2, 22, 23, 24, 128]])
@pytest.mark.parametrize("max_float64_width", [0, 100])
def test_statistics_of_any_partition_give_pooled_regression(sizes, max_float64_width, monkeypatch):
    monkeypatch.setattr(ridge, "_BLOCK_SIZE", 6)
    monkeypatch.setattr(ridge, "_MAX_FLOAT64_WIDTH", max_float64_width)
    rows = np.random.default_rng(0).normal(5, 1, (200, 23))
    rows[:, :2] = 0
    weight, bias = accumulate_statistics(rows, sizes).solve_weights(
        20, 0.5, is_classification=False
    )
    expected = solve_pooled_ridge(rows[:, :20], rows[:, 20:], 0.5)
    np.testing.assert_allclose(weight, expected, atol=1e-5)
    np.testing.assert_allclose(bias, (rows[:, 20:] - rows[:, :20] @ expected.T).mean(0), atol=1e-4)


@pytest.mark.parametrize("chunk_rows", [1, 4, 7, 100])
def test_factors_are_unpacked_in_chunks(chunk_rows, monkeypatch):
    monkeypatch.setattr(ridge, "_CHUNK_ROWS", chunk_rows)
    factors = [torch.rand(row_count, 12).triu() for row_count in (0, 3, 1, 11, 0, 6)]
    chunks = ridge._unpack_factors(map(ridge.pack_triangle, factors), 12)
    torch.testing.assert_close(list(chunks), list(torch.cat(factors).split(chunk_rows)))


@pytest.mark.parametrize("expansion", [0, 50])
def test_single_run_in_threads_matches_serial_run(expansion, tmp_path, monkeypatch):
    monkeypatch.delattr(LocalExecutor, "_run_in_pool")
    job = plan_job(CLOSED_FORM | {"method.expansion": expansion, "federation.clients": 40})
    progress = ProgressDisplay([job], lambda *_: None)
    [(_, output)] = LocalExecutor("cpu", 4).run_jobs([job], RunCache(tmp_path), progress)
    with use_single_thread():
        expected = run_job(job)
    torch.testing.assert_close(output.weights, expected.weights, rtol=0, atol=0)
    assert output.record.model_dump()["accuracy"] == expected.record["accuracy"]


@pytest.mark.parametrize("row_count", [1, 2, 10, 40, 41, 500])
def test_reply_size_is_bounded_by_rows_and_triangular_matrix(row_count):
    reply = ridge.summarize_rows(torch.rand(row_count, 40), "0")
    assert sum(map(len, reply.values())) <= min(row_count * 40 + 1, 40 * 41 / 2 + 41)


@pytest.mark.parametrize(("row_count", "noise"), [(30, 3), (60, 3), (60, 0.1), (2000, 1), (500, 0)])
def test_selected_ridge_is_near_optimal(row_count, noise):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, 60))
    true_weights = rng.normal(size=(60, 8)) / 4
    y = x @ true_weights + noise * rng.normal(size=(row_count, 8))
    statistics = accumulate_statistics(np.hstack([1000 * x, y]), [row_count])

    def compute_error(relative_ridge):
        weight, _ = statistics.solve_weights(60, relative_ridge, is_classification=False)
        return noise**2 + np.square(1000 * weight.numpy().T - true_weights).sum() / 8

    assert (
        compute_error(None)
        < 1.1 * min(compute_error(2.0**power) for power in range(-16, 10)) + 1e-4
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"phases": OVERLAPPING},
        {"phases": OVERLAPPING[::-1], "drift.cycles": 2, "federation.clients": 40},
        {"federation": {"partition": "dirichlet", "alpha": 0.05}, "drift.fresh": True},
        {"control": "centralized"},
    ],
)
def test_final_model_is_invariant_to_phase_order_and_partition(changes):
    job = plan_job(CLOSED_FORM | changes)
    x = job.train.get_inputs(np.arange(1200)).double().numpy()
    weight = run_job(plan_job(CLOSED_FORM | changes | {"method.ridge": 0.1})).weights["1.weight"]
    np.testing.assert_allclose(
        weight, solve_pooled_ridge(x, np.eye(4)[job.data.train.y], 0.1), atol=3e-4
    )
    reference = run_job(plan_job(CLOSED_FORM))
    result = run_job(job)
    rows = job.test.get_inputs(np.arange(200))
    scores = [rows @ w["1.weight"].T + w["1.bias"] for w in (result.weights, reference.weights)]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)
    assert result.record["accuracy"][-1] > 95 and result.record["steps"] == 0


def test_rows_are_sent_once_and_expansion_is_never_sent():
    changes = CLOSED_FORM | {"method.expansion": 30, "phases": OVERLAPPING[:1]}
    record = run_job(plan_job(changes)).record
    assert record["bytes_sent"] == 3 * 4 * (1 + 34 + 34 * 35 / 2)
    assert record["bytes_received"] == 2 * 3 * 4 * (30 * 4 + 4)
    assert record["per_class_accuracy"][-1] == [100, 100, 0, 0]


def test_balance_protects_minority_classes():
    rng = np.random.default_rng(0)
    y = np.arange(4000) % 2
    x = (rng.normal(size=(4000, 3)) + y[:, None] * 0.7).astype(np.float32)
    phases = [{"name": "Init", "samples": 400, "rounds": 1}, {"name": "A", "classes": [0]}]
    table = {"data.source": tensors(x, y), "phases": phases, "preset": "closed-form"}
    unbalanced, balanced = (
        run_job(plan_job({"method": {"expansion": 0, "balance": power}}, table)).record["accuracy"]
        for power in (0, 1)
    )
    assert unbalanced[-1] < unbalanced[0] - 10 and balanced[-1] > unbalanced[0] - 3


def test_decay_tracks_changing_regression_function():
    x = np.random.default_rng(0).normal(size=(1200, 2))
    time = np.arange(1200) // 200
    y = np.where(time < 2, -1, 1) * 10 * np.abs(x[:, 0])
    table = {"data.source": tensors(x, y, time=time), "data.task": "regression"}
    table |= {"preset": "closed-form", "method.expansion": 100, "data.rounds_per_period": 2}
    undecayed, decayed = (
        run_job(plan_job({"method.decay": decay}, table)).record["forward"]["scores"]["mae"]
        for decay in (1, 0.1)
    )
    assert undecayed[1] < 0.7 and undecayed[-1] > 4 and decayed[-1] < 0.7


def test_recurring_phase_is_counted_again_under_decay():
    phases = [{"name": name, "rounds": 2, "classes": list(name)} for name in ("ab", "cd")]
    method = {"decay": 0.5, "ridge": 0.1, "balance": 0}
    job = plan_job(CLOSED_FORM | {"phases": phases, "drift.cycles": 2, "method": method})
    x = job.train.get_inputs(np.arange(1200)).double().numpy()
    y = job.data.train.y
    expected = solve_pooled_ridge(x, np.eye(4)[y], 0.1, np.where(y < 2, 1 / 8 + 1 / 2, 1 / 4 + 1))
    np.testing.assert_allclose(run_job(job).weights["1.weight"], expected, atol=1e-4)


def test_too_many_features_are_rejected():
    with pytest.raises(InputError, match="16,384"):
        plan_job({"preset": "closed-form", "model.filters": 500}, TOY)

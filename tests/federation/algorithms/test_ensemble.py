"""The online ensemble, in whole runs and in its parts."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from support.datasets import make_stream_settings
from support.exchanges import record_exchanges
from support.jobs import plan_job, run_job
from support.sales import create_sales

from seasonfl import InputError, load_model, tensors
from seasonfl.cli import estimate
from seasonfl.federation.algorithms.ensemble import mixture
from seasonfl.federation.algorithms.ensemble.protocol import StepRequest, SurveyRequest
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.runner.execution.outputs import serialize_final_model
from seasonfl.training.ensemble_model import (
    TRAINED_MEMBERS,
    EnsembleModel,
    predict_ensemble,
    validate_ensemble,
)

ENSEMBLE = {"preset": "ensemble", "data.test_share": 0, "data.rounds_per_period": 1}
SMALL = ENSEMBLE | {"method.exchanges": 20, "method.hidden": [8], "method.random_features": 16}
SALES = {
    "data.label": "sold",
    "data.time": "date",
    "data.client": "store",
    "data.period": "month",
    "data.task": "regression",
}


def plan_sales(frame, changes=None):
    return plan_job(SMALL | {"data.source": frame} | (changes or {}), SALES)


def plan_arrays(x, y, period_count, changes=None):
    data = tensors(x, y, time=np.arange(len(x)) * period_count // len(x))
    return plan_job(SMALL | {"data.source": data, "federation.clients": 2} | (changes or {}), {})


def create_weekly_sales(day_count=150, noise=1.0):
    """Create three series with a weekly cycle and no useful covariate."""
    frame = create_sales(day_count=day_count)[["date", "store"]]
    cycle = np.array([0, 30, -20, 10, 50, -40, 5])[frame["date"].dt.day_of_week]
    return frame.assign(sold=500 + cycle + np.random.default_rng(1).normal(0, noise, len(frame)))


def get_scores(output, name):
    return output.record["forward"]["scores"][name][1:]


def assert_equal_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("participation", [1, 0.5])
def test_period_takes_40_exchanges_of_sums(monkeypatch, participation):
    exchanges = record_exchanges(monkeypatch)
    changes = {"method.exchanges": 40, "data.rounds_per_period": 3}
    changes["federation.participation"] = participation
    output = run_job(plan_job(SMALL | changes, make_stream_settings(periods=2, rows=600)))
    counts = Counter(request.round.stage for request, _ in exchanges)
    assert counts == dict.fromkeys([0, 1], 40 if participation == 1 else 39)
    assert get_scores(output, "accuracy")[0] > 95
    assert output.record["bytes_sent"] == sum(
        total.sender_count * sums.nbytes for _, total in exchanges for sums in total.extras.values()
    )


def test_regression_reaches_the_noise_in_any_unit_and_after_rescaling():
    frame = create_sales(day_count=120)
    frame.loc[frame["date"] >= "2023-02-01", "pressure"] += 40 * np.random.default_rng(1).normal(
        size=(frame["date"] >= "2023-02-01").sum()
    )
    frame["sold"] = 1000 + 1000 * frame["rate"] + 4 * (frame["pressure"] - 1013)
    job = plan_sales(frame)
    assert job.spec.rescalings
    scores = get_scores(run_job(job), "mae")
    assert scores[-1] < 0.15 * (frame["sold"] - 1000).abs().mean()
    scaled = get_scores(run_job(plan_sales(frame.assign(sold=frame["sold"] * 1024))), "mae")
    assert np.array(scaled) / 1024 == pytest.approx(scores, rel=1e-3)


@pytest.mark.slow
def test_forecast_is_close_to_its_best_member_from_the_first_scored_period():
    output = run_job(plan_sales(create_weekly_sales(240), {"data.horizon": "1d"}))
    forward = output.record["forward"]
    member_scores = {name: scores[1:] for name, scores in forward["member_scores"].items()}
    assert {"autoregression", "trees", "network", "persistence"} < member_scores.keys()
    assert get_scores(output, "mae")[0] < 0.05 * member_scores["persistence"][0]
    assert np.mean(get_scores(output, "mae")) < 1.02 * min(map(np.mean, member_scores.values()))
    weights = np.array([by_period[1:] for by_period in forward["member_weights"].values()])
    assert weights.sum(0) == pytest.approx(1, abs=1e-3)


def test_untrained_members_are_not_charged_with_the_losses_of_persistence():
    frame = create_weekly_sales(540).assign(orders=lambda f: np.cos(np.arange(len(f)) ** 2))
    frame["sold"] += 5 * frame.groupby("store")["orders"].shift(fill_value=0)
    output = run_job(plan_sales(frame, {"data.horizon": "1d", "data.period": "quarter"}))
    best = np.min([scores[2:] for scores in output.record["forward"]["member_scores"].values()], 0)
    assert np.mean(get_scores(output, "mae")[1:]) < 1.1 * best.mean()


def test_autoregression_takes_the_latest_labels():
    frame = create_weekly_sales(day_count=90)
    frame["sold"] = 500 + 50 * np.sin(np.arange(len(frame)) // 3 * 1.3)
    changes = {"data.horizon": "1d", "data.seasonal_periods": []}
    scores = run_job(plan_sales(frame, changes)).record["forward"]["member_scores"]
    assert scores["autoregression"][-1] < 0.3 * scores["persistence"][-1]


@pytest.mark.slow
def test_step_buckets_have_separate_weights():
    output = run_job(plan_sales(create_weekly_sales(60, noise=10), {"data.horizon": "1d..7d"}))
    model = EnsembleModel.from_tensors(output.weights)
    x = torch.zeros(3, len(model.input_map.mean))
    x[:, model.naive_columns[5:]] = torch.nan  # no row has a year of history
    x[:, model.step_columns[0]] = torch.tensor([1.0, 2.0, 7.0])
    assert len(model.member_weights[model.find_regimes(x)].unique(dim=0)) == 3


def test_members_are_scored_once_per_row_before_training(monkeypatch):
    exchanges = record_exchanges(monkeypatch)
    rng = np.random.default_rng(0)
    output = run_job(plan_arrays(rng.normal(size=(900, 20)), rng.integers(2, size=900), 3))
    surveys = [total for request, total in exchanges if isinstance(request.extras, SurveyRequest)]
    assert [total.extras["loss_sums"][:, -1].sum() for total in surveys] == [300] * 3
    # On noise, a member that had seen the rows would beat chance.
    assert (surveys[-1].extras["loss_sums"][0, :-1] / 300 > 0.67).all()
    assert output.weights["member_weights"][0, TRAINED_MEMBERS.index("trees")] < 0.3


def test_recent_members_take_over_after_concept_drift():
    output = run_job(plan_job(SMALL, make_stream_settings(periods=6, rows=60, flips=(3, 4, 5))))
    assert output.record["forward"]["member_scores"]["linear"][-1] < 60
    assert min(get_scores(output, "accuracy")[-2:]) > 85


@pytest.mark.slow
def test_later_periods_with_new_classes_and_categories_change_no_earlier_score():
    frame = create_sales(day_count=150)
    frame["sold"] = np.where(frame["sold"] > 1000, "high", "low")
    is_late = frame["date"] >= "2023-05-01"
    frame.loc[is_late & (frame["rate"] > 0), ["sold", "kind"]] = "new"
    changes = {"data.task": "classification"}
    short, full = (run_job(plan_sales(rows, changes)) for rows in (frame[~is_late], frame))
    for name, scores in short.record["forward"]["member_scores"].items():
        assert scores == full.record["forward"]["member_scores"][name][:4]
    assert get_scores(short, "accuracy") == get_scores(full, "accuracy")[:3]


@pytest.mark.parametrize("changes", [{"federation.participation": 0.7}, {"control": "local"}])
def test_resumed_run_has_the_same_bits(changes):
    job = plan_sales(create_sales(day_count=59), changes | {"data.rounds_per_period": 2})
    checkpoints = [pickle.dumps(state) for state in simulate_rounds(job, map_in_process)]
    expected = pickle.loads(checkpoints[-1])
    *_, resumed = simulate_rounds(job, map_in_process, pickle.loads(checkpoints[0]))
    assert_equal_tensors(resumed.server.weights, expected.server.weights)
    for client, state in expected.clients.items():
        assert_equal_tensors(resumed.clients[client].local, state.local)
        assert state.algorithm.design is None and state.algorithm.ids is None


@pytest.mark.slow
def test_groups_of_one_client_give_the_same_model(monkeypatch):
    job = plan_sales(create_sales())
    pooled = run_job(job)
    monkeypatch.setattr("seasonfl.federation.algorithms.trees._GROUP_ROWS", 1)
    assert get_scores(run_job(job), "mae") == pytest.approx(get_scores(pooled, "mae"), rel=1e-5)


def test_local_models_learn_contrary_clients():
    stream = make_stream_settings(periods=3, rows=60, contrary_client=True)
    output = run_job(plan_job(SMALL | {"control": "local"}, stream))
    assert get_scores(output, "accuracy")[-1] > 90
    assert output.record["bytes_sent"] == 0


def test_buffer_limits_the_past_rows(monkeypatch):
    exchanges = record_exchanges(monkeypatch)
    run_job(plan_sales(create_sales(day_count=90), {"buffer.total": 5}))
    counts = [total.extras["age_counts"] for _, total in exchanges if "age_counts" in total.extras]
    assert (counts[-1][0], counts[-1][1:].sum()) == (93, 15)


def test_no_sum_covers_fewer_than_three_rows_of_a_client(monkeypatch):
    exchanges = record_exchanges(monkeypatch)
    frame = create_sales(day_count=7).assign(date=lambda rows: rows["date"].dt.day)
    run_job(plan_sales(frame, {"data.period": 1}))
    surveys = [total.extras for _, total in exchanges if "loss_sums" in total.extras]
    assert [int(sums["age_counts"].sum()) for sums in surveys][:3] == [0, 0, 9]
    assert all(sums["loss_sums"][:, -1].sum() in (0, 9) for sums in surveys)
    assert any(sums["loss_sums"].any() for sums in surveys)


@pytest.mark.slow
def test_wide_table_gives_all_columns_to_the_linear_members(monkeypatch):
    exchanges = record_exchanges(monkeypatch)
    rng = np.random.default_rng(0)
    words = np.array([f"word{index}x{index * 7919 % 1000}" for index in range(300)])
    indices = rng.integers(300, size=900)
    frame = pd.DataFrame({"day": np.arange(900) // 450, "text": words[indices], "y": indices % 2})
    data = {"source": frame, "label": "y", "time": "day", "text": ["text"]}
    output = run_job(plan_job(SMALL | {"data": data, "federation.clients": 2}, {}))
    steps = [request.extras for request, _ in exchanges if isinstance(request.extras, StepRequest)]
    assert len(steps[0].setup.dense_columns) == 128 < len(steps[0].setup.sparse_columns)
    assert get_scores(output, "accuracy")[0] > 80


@pytest.mark.slow
def test_rare_class_gets_calibrated_probabilities():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3)).astype(np.float32)
    expected = 1 / (1 + np.exp(4 - 1.5 * x[:, 0]))
    output = run_job(plan_arrays(x, (rng.random(3000) < expected).astype(int), 3))
    probabilities = predict_ensemble(output.weights, torch.from_numpy(x)).exp().numpy()
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    assert np.abs(probabilities[:, 1] - expected).mean() < 0.012


@pytest.mark.parametrize("label", [np.zeros(600), np.r_[np.zeros(590, int), np.ones(10, int)]])
@pytest.mark.parametrize("value", [1.0, np.nan])
def test_constant_inputs_and_labels_give_finite_outputs(label, value):
    x = np.column_stack([np.ones(600), np.r_[np.full(400, value), np.arange(200)]])
    is_regression = label.dtype == float
    label = label + np.r_[np.zeros(500), np.arange(100) / 7] if is_regression else label
    changes = {"data.task": "regression" if is_regression else "classification"}
    output = run_job(plan_arrays(x, label, 2, changes))
    extreme = torch.tensor([[1e30, -1e30], [np.nan, np.nan]])
    assert predict_ensemble(output.weights, extreme).isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_weights_concentrate_on_the_best_candidate(seed):
    member_count = len(TRAINED_MEMBERS)
    prior_factors = {"trees": 0, "network": 0}
    candidates = mixture.create_candidates(member_count)
    rng = np.random.default_rng(seed)
    best = rng.choice(np.flatnonzero(candidates[:, -2:].sum(1) == 0))
    losses = rng.uniform(1.1, 2, len(candidates))
    losses[best] = 1
    [weights] = mixture.fit_weights(np.r_[losses, 1e5][None], member_count, prior_factors)
    assert weights == pytest.approx(candidates[best], abs=1e-3)
    [prior] = mixture.fit_weights(np.zeros((1, len(candidates) + 1)), member_count, prior_factors)
    assert prior.sum() == pytest.approx(1) and not prior[-2:].any()


@pytest.mark.slow
def test_malformed_tensors_are_refused():
    job = plan_sales(create_sales(day_count=120))
    weights = run_job(job).weights
    [feature_count] = job.spec.model.input_shape
    validate_ensemble(weights, feature_count, 1)
    for name, value in {
        "forest.nodes": weights["forest.nodes"] + 1000,
        "dense_columns": weights["dense_columns"] + feature_count,
        "member_weights": weights["member_weights"][:, :3],
    }.items():
        with pytest.raises(ValueError):
            validate_ensemble(weights | {name: value}, feature_count, 1)


@pytest.mark.parametrize("changes", [{"data.horizon": "1d"}, {"control": "local"}])
def test_saved_model_predicts_new_rows(tmp_path, changes):
    frame = create_weekly_sales(91) if "data.horizon" in changes else create_sales(day_count=91)
    job = plan_sales(frame.iloc[:-3], changes)
    path = tmp_path / "model.safetensors"
    path.write_bytes(serialize_final_model(job, run_job(job)))
    if "data.horizon" in changes:
        predictions = load_model(path).forecast(frame.iloc[:-3])["forecast"]
    else:
        predictions = load_model(path).predict(frame.iloc[-3:])
    assert list(predictions) == pytest.approx(frame["sold"].tolist()[-3:], abs=8)


def test_run_time_is_estimated():
    job = plan_sales(create_sales(day_count=40))
    assert 0 < estimate._estimate_run_seconds(job, {}) < 60


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"control": "matched"}, "errors on later periods"),
        ({"control": "repeat"}, "no training steps"),
        ({"drift.cycles": 2}, r"remove the \[drift\]"),
        ({"detection.enabled": True}, "detection.enabled"),
        ({"buffer.policy": "herding"}, "no network"),
    ],
)
def test_unsupported_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        plan_sales(create_sales(day_count=70), changes)


def test_data_without_time_is_refused():
    x = np.random.default_rng(0).normal(size=(400, 2))
    with pytest.raises(InputError, match="needs time-stamped data"):
        plan_job({"preset": "ensemble", "data.source": tensors(x, x[:, 0] > 0)}, {})

"""Prediction intervals and decision thresholds, fitted to sums over past periods."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support.jobs import plan_job, run_job

from seasonfl import InputError, tensors
from seasonfl.data.metrics import get_builtin_metrics
from seasonfl.federation.evaluation.forward import PeriodReply, PeriodScorer
from seasonfl.federation.evaluation.intervals import score_intervals
from seasonfl.federation.evaluation.prequential import PrequentialState
from seasonfl.results.forward import PeriodScores, average_periods

SMALL_MODEL = {"model": {"name": "mlp", "hidden": [4]}, "data.rounds_per_period": 1}


def plan_stream(y, period_count, metric=None, client_count=3):
    """Plan a job whose only feature is the row's index, by which tests look up predictions."""
    indices = np.arange(len(y))
    time = indices * period_count // len(y) if period_count else None
    source = tensors(indices[:, None] * 1.0, y, time=time, client=indices % client_count)
    timing = {"data.test_share": 0} | SMALL_MODEL if period_count else {"model.name": "mlp"}
    return plan_job({"metric": metric} if metric else {}, {"data.source": source} | timing)


def plan_walks(horizon="2d", unit=1.0, day_count=365):
    """Plan forecasts of random walks, whose steps differ 100-fold between the stores."""
    steps = np.random.default_rng(0).normal(size=(day_count, 3))
    sold = unit * (100 + steps.cumsum(0)) * [1, 10, 100]
    dates = pd.date_range("2023-01-01", periods=day_count).repeat(3)
    frame = pd.DataFrame({"date": dates, "store": ["a", "b", "c"] * day_count, "y": sold.ravel()})
    data = {"label": "y", "time": "date", "client": "store", "period": "month", "test_share": 0}
    data |= {"source": frame, "horizon": horizon, "task": "regression"}
    return plan_job({"data": data}, SMALL_MODEL)


def predict_last_values(rows):
    return rows.present[:, None]


def look_up_predictions(predictions):
    return lambda rows: predictions[rows.x[:, 0].long().numpy()]


def score_sites(job, predict, output_kind="logits", by_client=False):
    """Return the server's final state and record, from one reply or from one for each client."""
    train = job.data.train
    masks = [train.client == client for client in range(3)] if by_client else [train.client >= 0]
    sites = []
    for mask in masks:
        rows = train.select_rows(np.flatnonzero(mask))
        scorer = PeriodScorer(replace(job, data=replace(job.data, train=rows)))
        vars(scorer)["_train_clients"] = rows.client
        sites.append((scorer, rows, {}))
    state = PrequentialState()
    for period in range(len(job.data.periods)):
        request = state.create_request(job.spec, period, output_kind)
        total = PeriodReply({}, {})
        for scorer, rows, pending in sites:
            predictions = predict(rows.select_rows(scorer.get_rows(period).train))
            reply = scorer.score_period(request, predictions, pending)
            total.clients.update(reply.clients)
            for name, values in reply.statistics.items():
                total.statistics[name] = total.statistics.get(name, 0) + values
        state.add_reply(job.spec, request, total)
    return state, PeriodScores(**state.build_record(job))


def make_rare_classes(shares, row_count=6000, bias=0.0):
    """Return labels and their exact logits, with `bias` times the log of `shares` removed."""
    rng = np.random.default_rng(0)
    labels = rng.choice(len(shares), row_count, p=shares)
    evidence = 1.2 * np.eye(len(shares))[labels] + rng.normal(size=(row_count, len(shares)))
    return labels, 1.2 * evidence + (1 - bias) * np.log(shares)


def list_values(value):
    """Return the numbers in nested dicts and lists, in order, with -1 for a missing one."""
    if not isinstance(value, dict | list):
        return [-1 if value is None else value]
    items = value.values() if isinstance(value, dict) else value
    return [number for item in items for number in list_values(item)]


def test_sums_over_sites_equal_pooled_record():
    labels, logits = make_rare_classes([0.9, 0.1], 900)
    cases = [
        (plan_walks("1d..3d", day_count=120), predict_last_values),
        (plan_stream(labels, 4, "auc"), look_up_predictions(logits)),
    ]
    for job, predict in cases:
        _, pooled = score_sites(job, predict)
        _, summed = score_sites(job, predict, by_client=True)
        assert list_values(summed.model_dump()) == pytest.approx(
            list_values(pooled.model_dump()), rel=1e-9
        )
    exact_auc = get_builtin_metrics()["auc"](labels[-225:], logits[-225:])
    assert summed.scores["auc"][-1] == pytest.approx(exact_auc, abs=0.02)


def test_intervals_have_coverage_per_series_and_step():
    _, record = score_sites(plan_walks("1d..8d"), predict_last_values)
    assert 87 < record.compute_coverage() < 93
    for coverages in (*record.client_coverage.values(), *record.step_coverage.values()):
        assert 84 < average_periods(coverages, 0) < 96
    assert average_periods(record.step_scores["8d"], 0) > 2 * average_periods(
        record.step_scores["1d"], 0
    )


def test_final_calibration_covers_new_rows_at_any_level():
    rng = np.random.default_rng(0)
    signal = rng.lognormal(size=12000)
    labels = signal * (1 + 0.2 * rng.normal(size=12000))
    job = plan_stream(labels[:8000], 12)
    state, _ = score_sites(job, look_up_predictions(signal[:, None]))
    task = job.spec.get_rescaling(job.spec.schedule.round_count).task
    arguments = signal[8000:], torch.zeros(4000, 1), None, task
    for level in (0.2, 0.5, 0.8, 0.99):
        bounds = state.calibration.compute_bounds(*arguments, level)
        coverage = score_intervals(labels[8000:], *bounds)["coverage"]
        assert coverage.mean() == pytest.approx(100 * level, abs=3)
    with pytest.raises(InputError, match="level must be between 0 and 1"):
        state.calibration.compute_bounds(*arguments, 90)


def test_intervals_do_not_depend_on_unit_or_later_periods():
    _, record = score_sites(plan_walks(day_count=150), predict_last_values)
    _, scaled = score_sites(plan_walks(unit=2.0**-20, day_count=150), predict_last_values)
    assert scaled.coverage == record.coverage
    assert np.array(scaled.interval_score[1:]) * 2**20 == pytest.approx(record.interval_score[1:])
    _, shorter = score_sites(plan_walks(day_count=110), predict_last_values)
    assert shorter.truncate_periods(3) == record.truncate_periods(3)


def test_label_enters_calibration_only_in_label_period():
    job = plan_walks("10d", day_count=120)
    train = job.data.train
    is_late = (train.period == 1) & (train.label_period == 2)
    altered = replace(job, data=replace(job.data, train=replace(train, y=train.y * (1 + is_late))))
    original_scores, altered_scores = (
        score_sites(variant, predict_last_values)[1].interval_score for variant in (job, altered)
    )
    assert altered_scores[2] == original_scores[2]
    assert altered_scores[3] > 1.5 * original_scores[3]


@pytest.mark.parametrize("growth", [1.0, 1.12, 0.95])
def test_coverage_holds_for_accurate_model_as_noise_drifts(growth):
    rng = np.random.default_rng(0)
    signal = 100 * rng.normal(size=4000)
    labels = signal + growth ** (np.arange(4000) // 200) * rng.normal(size=4000)
    _, record = score_sites(plan_stream(labels, 20), look_up_predictions(signal[:, None]))
    assert record.compute_coverage() == pytest.approx(90, abs=4)


def test_interval_score_adds_width_and_scaled_distance():
    scores = score_intervals(np.array([0.0, 2, 3, 5]), np.full(4, 1.0), np.full(4, 3.0))
    assert scores["coverage"].tolist() == [0, 100, 100, 0]
    assert scores["interval_score"] == pytest.approx([22, 2, 2, 42])


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.85, 0.1, 0.05]])
@pytest.mark.parametrize("bias", [0.0, 1.0])
def test_offsets_approach_best_balanced_accuracy(shares, bias):
    labels, logits = make_rare_classes(shares, bias=bias)
    job = plan_stream(labels, 6, "balanced_accuracy")
    _, record = score_sites(job, look_up_predictions(logits))
    best_logits = make_rare_classes(shares, bias=1.0)[1]
    best_score = job.spec.metric(labels[2000:], best_logits[2000:])
    assert average_periods(record.scores["balanced_accuracy"], 2) > best_score - 2
    first_counts = np.bincount(labels[:1000])
    assert record.class_offsets[1] == pytest.approx(np.log(first_counts[0] / first_counts))


@pytest.mark.parametrize(
    ("shares", "metric", "output_kind"),
    [
        ([0.95, 0.05], "accuracy", "logits"),
        ([0.7, 0.3], "auc", "logits"),
        ([0.95, 0.05], "auc", "decisions"),
    ],
)
def test_offsets_need_rare_class_suitable_metric_and_scores(shares, metric, output_kind):
    labels, logits = make_rare_classes(shares, 900)
    job = plan_stream(labels, 3, metric)
    state, record = score_sites(job, look_up_predictions(logits), output_kind)
    assert state.calibration.class_offsets is None
    assert (
        record.scores["accuracy"][2] == 100 * np.sum(logits[600:].argmax(1) == labels[600:]) / 300
    )


def test_reliability_bins_match_calibrated_probabilities():
    labels, logits = make_rare_classes([0.7, 0.3])
    _, record = score_sites(plan_stream(labels, 2), look_up_predictions(logits))
    row_counts, probability_sums, outcome_counts = (
        np.array(by_period[1]) for by_period in record.reliability.values()
    )
    assert row_counts.sum() == 3000
    assert outcome_counts.sum() == labels[3000:].sum()
    assert (np.abs(outcome_counts - probability_sums) <= 1.5 * np.sqrt(row_counts)).all()


def test_regression_without_time_is_calibrated_on_held_out_rows_unless_private():
    x, noise = np.random.default_rng(0).normal(size=(2, 1500, 1))
    y = (3 * x + noise)[:, 0]
    base = {"data.source": tensors(x[:500], y[:500], x[500:1000], y[500:1000])}
    base |= {"federation.clients": 2, "phases": [{"name": "All", "rounds": 1, "samples": 500}]}
    job = plan_job({"model": {"name": "mlp", "hidden": [4]}}, base)
    output = run_job(job)
    model = job.spec.build_model()
    model.load_state_dict(output.weights)
    new_x = torch.from_numpy(x[1000:]).float()
    outputs = model(job.spec.scaling(new_x)).detach().numpy()
    predictions = job.spec.task.compute_predictions(outputs, None)[:, 0]
    bounds = output.calibration.compute_bounds(predictions, new_x, None, job.spec.task, 0.9)
    assert score_intervals(y[1000:], *bounds)["coverage"].mean() == pytest.approx(90, abs=4)
    private_job = plan_job({"model.name": "mlp", "privacy.noise_multiplier": 1}, base)
    assert run_job(private_job).calibration is None


def test_example_series_have_labels_at_their_target_times():
    job = plan_walks(day_count=70)
    examples = run_job(job).record["examples"]
    assert [example["client"] for example in examples] == ["c", "b", "a"]
    rows = job.data.train.select_rows(np.flatnonzero(job.data.train.client == 2))
    values_by_time = dict(zip(rows.time, rows.present, strict=True))
    example = examples[0]
    assert [values_by_time[time] for time in example["time"][:-2]] == example["label"][:-2]
    assert (np.diff([example[key] for key in ("lower", "forecast", "upper")], axis=0) > 0).all()

"""Robust scaling from the rows so far, and the invariance of models to rescaling."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import run_job
from support.sales import FORECAST, create_job, create_sales
from torch import nn

from seasonfl.data.moments import estimate_moments
from seasonfl.federation.evaluation.predictor import Predictor
from seasonfl.federation.rescaling import rescale_state
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods.messages import Broadcast
from seasonfl.runner.baselines.linear import Linear
from seasonfl.runner.baselines.persistence import Persistence

FEBRUARY = "2023-02-01"


class CustomNetwork(nn.Module):
    def __init__(self, input_shape, output_size):
        super().__init__()
        self.head = nn.Linear(16, output_size)
        self.body = nn.Linear(input_shape[0], 16)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def compute_forward_errors(frame, changes=None):
    job = create_job(frame, changes)
    vars(job)["refit"] = None
    return np.array(run_job(job).record["forward"]["scores"]["mae"][1:], float)


def estimate_over_clients(parts):
    def sum_over_clients(function, *arguments):
        return sum(function(part, *arguments) for part in parts)

    return estimate_moments(sum_over_clients, parts[0].shape[1])


@given(st.integers(0, 1000), st.integers(-9, 9), st.floats(-1e3, 1e3))
@settings(max_examples=20)
def test_moments_are_unit_equivariant_robust_and_partition_invariant(seed, exponent, offset):
    rng = np.random.default_rng(seed)
    clean = rng.uniform(-1, 1, 200)
    sparse = np.where(np.arange(200) % 20, 0, 2.0)
    with_sentinels = np.where(np.arange(200) < 30, -9999, clean)
    values = np.stack([clean, with_sentinels, sparse, clean * 0 + 0.1, clean * np.nan], 1)
    unit = 10.0**exponent
    moments = estimate_over_clients(np.array_split((values + offset) * unit, 7))
    expected_center = [clean.mean(), clean[30:].mean(), 0, 0.1]
    np.testing.assert_allclose(moments.center[:4] / unit - offset, expected_center, atol=1e-9)
    expected_spread = [clean.std(), clean[30:].std(), 2, 0, 0]
    np.testing.assert_allclose(moments.standard_deviation / unit, expected_spread, rtol=1e-6)


DEGENERATE_STARTS = {
    "empty": lambda frame: frame.assign(pressure=frame.pressure.where(frame.date >= FEBRUARY)),
    "constant": lambda frame: frame.assign(rate=frame.rate.where(frame.date >= FEBRUARY, 0)),
    "sentinels": lambda frame: frame.assign(
        pressure=frame.pressure.mask(frame.index.isin([5, 40, 70]), -9999)
    ),
    "constant label": lambda frame: frame.assign(
        sold=frame.sold.where(frame.date >= FEBRUARY, 1000)
    ),
    "narrow": lambda frame: frame.assign(
        sold=frame.sold.where(frame.date >= FEBRUARY, 1000 + (frame.sold - 1000) / 100),
        pressure=frame.pressure.where(frame.date >= FEBRUARY, 1013 + (frame.pressure - 1013) / 100),
        rate=frame.rate.where(frame.date >= FEBRUARY, frame.rate / 100),
    ),
}


@pytest.mark.parametrize("start", DEGENERATE_STARTS)
def test_degenerate_first_period_does_not_affect_final_error(start):
    frame = DEGENERATE_STARTS[start](create_sales())
    assert compute_forward_errors(frame)[-1] < 4.5  # the mean has 18


@pytest.mark.parametrize(
    "changes", [{}, FORECAST, {"preset": "closed-form", "method.expansion": 50}]
)
def test_forward_error_is_invariant_to_unit_and_offset(changes):
    frame = DEGENERATE_STARTS["empty"](DEGENERATE_STARTS["constant"](create_sales(day_count=90)))
    converted = frame.assign(
        pressure=frame.pressure * 100 - 1e5, rate=frame.rate * 1e6 + 7, sold=frame.sold / 1e4 + 3
    )
    errors = compute_forward_errors(frame, changes)
    np.testing.assert_allclose(compute_forward_errors(converted, changes) * 1e4, errors, rtol=0.01)
    linear = [Linear(create_job(table, changes)).score_periods() for table in (frame, converted)]
    original, other = (np.array(result["scores"]["mae"][1:]) for result in linear)
    np.testing.assert_allclose(other * 1e4, original, rtol=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        FORECAST,
        {"preset": "closed-form", "method.expansion": 50},
        {"model.name": CustomNetwork},
    ],
)
def test_later_periods_do_not_affect_earlier_errors(changes):
    frame = create_sales(day_count=120)
    frame["kind"] = frame.kind.mask((frame.date >= FEBRUARY) & (frame.index % 5 == 0), "w")
    is_later = frame.date > "2023-04-01"
    changed = frame.assign(
        kind=frame.kind.mask(is_later, [f"k{index % 70}" for index in frame.index]),
        pressure=frame.pressure.mask(is_later, frame.pressure * 1e3),
        sold=frame.sold.mask(is_later, -frame.sold),
    )
    expected = compute_forward_errors(frame, changes)[:2]
    np.testing.assert_allclose(compute_forward_errors(changed, changes)[:2], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"control": "local"},
        {"preset": "concepts"},
        {"preset": "closed-form", "method.expansion": 50},
        {"model.name": CustomNetwork},
    ],
)
def test_rescaling_preserves_predictions_of_earlier_rows(changes):
    frame = create_sales(day_count=59)
    is_later = frame.date >= FEBRUARY
    frame["rate"] = frame.rate.where(is_later, 0.02)
    frame["sold"] = frame.sold.mask(is_later, 3 * frame.sold)
    job = create_job(frame, changes)
    state = next(
        state for state in simulate_rounds(job, map_in_process) if state.server.round.number == 3
    )
    rows = np.flatnonzero(job.data.train.period == 0)

    def predict_in_round(round_number):
        broadcast = Broadcast.from_server(state.server)
        broadcast = broadcast._replace(round=broadcast.round._replace(number=round_number))
        models = Predictor(job, map_in_process, broadcast, state.get_client_weights(job.algorithm))
        return models.predict_samples("train", rows, job.data.train.client[rows])

    expected = predict_in_round(3)
    assert rescale_state(job.spec, job.algorithm, state, 4)
    assert job.spec.get_rescaling(4).task.scale > 10 * job.spec.task.scale
    np.testing.assert_allclose(predict_in_round(4), expected, atol=0.01)


def test_closed_form_keeps_statistics_when_target_scale_changes():
    frame = create_sales(day_count=90)
    is_later = frame.date >= FEBRUARY
    frame["rate"] = np.where(is_later, np.sign(frame.rate) + 2, 2)
    frame["sold"] = 4 * frame.pressure + 150 * frame.rate
    changes = {"preset": "closed-form", "method.expansion": 0}
    assert create_job(frame, changes).spec.rescalings[0].task.scale > 50
    assert compute_forward_errors(frame, changes)[-1] < 5  # asinh leaves about 2


def test_all_series_beat_persistence_at_any_magnitude():
    frame = create_sales().drop(columns=["kind", "rate", "pressure"])
    size = frame.store.map({"a": 0.01, "b": 1, "c": 100})
    frame["sold"] *= size * (1 + frame.date.dt.day_of_week % 3)
    job = create_job(frame, FORECAST | {"data.lags": []})
    errors = run_job(job).record["forward"]["clients"]
    for store, persistence in Persistence(job).score_periods()["clients"].items():
        assert errors[store][-1] < persistence[-1] / 3


def test_private_run_uses_no_client_statistics_for_scaling():
    changes = {"privacy.noise_multiplier": 1.0, "privacy.seeded": True, "preset": "balanced"}
    job = create_job(create_sales(), changes)
    assert not job.spec.rescalings and job.refit is None
    test = job.data.test
    public = test.x.numpy()[test.period == test.period.min(), : job.data.numeric_count]
    numeric = slice(public.shape[1])
    assert job.spec.scaling.mean[numeric] == pytest.approx(public.mean(0), rel=1e-5, abs=1e-7)
    assert job.spec.scaling.std[numeric] == pytest.approx(public.std(0), rel=1e-3)

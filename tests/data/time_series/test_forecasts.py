"""Horizons, lags and calendar features, from the input file to a saved model's predictions."""

import csv
import re
from datetime import datetime, timedelta

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import load_dataset, round_trip_input_format, write_csv

from seasonfl import Experiment, InputError, run, tensors
from seasonfl.data.scaling import Scaling
from seasonfl.settings.durations import parse_duration

START = datetime(2024, 1, 30)
ROLES = {"label": "load", "time": "time", "client": "site", "task": "regression", "period": "day"}


def get_ordered_field(data, field):
    """Return `field` of the training and test rows, sorted by client name and then by time."""

    def concatenate_splits(key):
        return np.concatenate([getattr(data.train, key), getattr(data.test, key)])

    time = concatenate_splits("period" if data.train.time is None else "time")
    keys = [np.array(data.clients)[concatenate_splits("client")]] if data.clients else []
    return concatenate_splits(field)[np.lexsort((time, *keys))]


def write_hourly_csv(path, readings):
    """Write a CSV file from `readings`, which maps (site, hour) to (feature, label)."""
    rows = [[START + timedelta(hours=h), site, *cells] for (site, h), cells in readings.items()]
    return write_csv(path, ["time", "site", "wind", "load"], rows)


def make_sparse_readings(rng):
    """Generate shuffled readings with missing hours and empty labels."""
    keys = [(site, hour) for site in "ab" for hour in range(72) if rng.random() > 0.2]
    return {
        keys[i]: (int(rng.integers(99)), int(rng.integers(99)) if rng.random() > 0.2 else "")
        for i in rng.permutation(len(keys))
    }


@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 5))
def test_rows_are_matched_by_time(tmp_path_factory, seed, horizon, lag):
    readings = make_sparse_readings(np.random.default_rng(seed))
    file = write_hourly_csv(tmp_path_factory.mktemp("t") / "t.csv", readings)
    data = load_dataset(file, **ROLES, horizon=f"{horizon}h", lags=[f"{lag}h"], seasonal_periods=[])

    def get_cell(site, hour, column):
        value = readings.get((site, hour), ("", ""))[column]
        return np.nan if value == "" else value

    kept = [(s, h) for s, h in sorted(readings) if not np.isnan(get_cell(s, h + horizon, 1))]
    assert get_ordered_field(data, "y").tolist() == [get_cell(s, h + horizon, 1) for s, h in kept]
    assert f"Left out {len(readings) - len(kept)} row" in " ".join(data.notes)
    merged = dict(re.findall(r"(\S+) \(\d+ rows?\) into ([-\d]+)", " ".join(data.notes)))
    days = [f"{START + timedelta(hours=h + horizon):%Y-%m-%d}" for _, h in kept]
    label_periods = np.searchsorted(data.periods, [merged.get(day, day) for day in days])
    assert get_ordered_field(data, "label_period").tolist() == label_periods.tolist()
    expected = []
    for site, hour in kept:
        history = [get_cell(site, h, 1) for h in range(hour + 1)]
        last_value = [np.nan, *(value for value in history if not np.isnan(value))][-1]
        wind = get_cell(site, hour, 0)
        earlier = get_cell(site, hour - lag, 1)
        window = np.array([value for value in history if not np.isnan(value)][-28:] or [np.nan])
        deviations = np.abs(window - np.median(window))
        limit = 10 * np.quantile(deviations, 0.75, method="lower") or np.inf
        scale = np.minimum(deviations, limit).mean() if len(window) > 1 else np.nan
        changes = (last_value - np.array([np.median(window), earlier])) / (scale or np.inf)
        numeric_features = [last_value, scale, *changes, wind - get_cell(site, hour - lag, 0), wind]
        expected.append([*numeric_features, np.isnan(earlier), np.isnan(history[-1])])
    x = np.delete(get_ordered_field(data, "x"), np.s_[4:8], axis=1)  # without the averages
    np.testing.assert_allclose(x, expected, rtol=1e-6)
    np.testing.assert_array_equal(get_ordered_field(data, "present"), np.array(expected)[:, 0])


@given(st.integers(0, 1000), st.integers(5, 60), st.booleans(), st.sampled_from([None, "3h"]))
def test_inputs_do_not_leak_future_values(tmp_path_factory, seed, now, has_classes, horizon):
    rng = np.random.default_rng(seed)
    directory = tmp_path_factory.mktemp("t")
    readings = {key: (a, b and b % 3) for key, (a, b) in make_sparse_readings(rng).items()}
    task = "classification" if has_classes else "regression"
    options = ROLES | {"task": task, "horizon": horizon, "lags": 5, "calendar": ["hour"]}
    data = load_dataset(write_hourly_csv(directory / "a.csv", readings), **options)
    changed = dict(readings)
    for (site, hour), (wind, label) in readings.items():
        is_later = hour > now or site == "b"
        is_unknown = is_later or (hour == now and not horizon)
        changed[site, hour] = wind + is_later, label if label == "" else (label + is_unknown) % 3
    other = load_dataset(write_hourly_csv(directory / "b.csv", changed), **options)
    hours = (
        get_ordered_field(data, "time") - (START - datetime(1970, 1, 1)).total_seconds()
    ) / 3600
    past = (hours <= now) & (get_ordered_field(data, "client") == 0)
    for field in ("x", "present"):
        np.testing.assert_array_equal(
            get_ordered_field(data, field)[past], get_ordered_field(other, field)[past]
        )
    assert not np.array_equal(
        get_ordered_field(data, "x")[~past], get_ordered_field(other, "x")[~past], equal_nan=True
    )


MONTHS = np.arange("2023-01", "2024-07", dtype="M8[M]")
DST_TIMES = [f"2024-03-{day}T00:00+0{1 + (day > 20)}:00" for day in range(11, 31)]


@pytest.mark.parametrize(
    ("times", "horizon", "period"),
    [
        (MONTHS, "2mo", "value"),
        ((MONTHS + 1).astype("M8[D]") - 1, "2 months", "quarter"),
        (MONTHS.astype("M8[D]") + 27, "2mo", "year"),
        (DST_TIMES, "2d", "week"),
        (range(1_700_000_000, 1_700_018_000, 900), "30min", "day"),
        (range(2001, 2021), 2, "value"),
        (range(0, 100, 5), 10, 25),
        ([f"wave {i}" for i in range(20)], 2, "value"),
        ([f"Q{i % 4 + 1} {2000 + i // 4}" for i in range(20)], 2, "value"),
    ],
)
def test_two_step_horizon_in_all_time_formats(tmp_path, times, horizon, period):
    file = write_csv(
        tmp_path / "t.csv", ["t", "y"], [[time, i * i] for i, time in enumerate(times)]
    )
    data = load_dataset(
        file, label="y", time="t", task="regression", horizon=horizon, period=period, lags=1
    )
    steps = np.arange(len(times) - 2)
    assert get_ordered_field(data, "y").tolist() == ((steps + 2) ** 2).tolist()
    scale, change = get_ordered_field(data, "x")[1:, [1, 3]].T
    np.testing.assert_allclose(scale * change, np.diff(steps**2), rtol=1e-6)
    assert get_ordered_field(data, "label_period").max() <= len(data.periods)


def test_calendar_features_use_local_time(tmp_path):
    rows = [[f"2024-07-{day:02}T06:00+09:00", day, day % 2] for day in range(1, 15)]
    options = {"label": "y", "time": "t", "period": "week", "calendar": ["hour", "weekday"]}
    data = load_dataset(write_csv(tmp_path / "t.csv", ["t", "a", "y"], rows), **options)
    x = get_ordered_field(data, "x")
    np.testing.assert_allclose(x[:, 1:3], [[1, 0]] * 14, atol=1e-6)
    assert np.diff(x[:7, 3:].argmax(1)).tolist().count(1) >= 5 and (x[:7, 3:] == x[7:, 3:]).all()
    assert data.train.present is None and data.numeric_count == 1


def test_zoned_polars_column_keeps_local_time():
    polars = pytest.importorskip("polars")
    days = polars.Series([datetime(2024, 7, day, 6) for day in range(1, 15)])
    times = days.dt.replace_time_zone("Asia/Tokyo")
    frame = polars.DataFrame({"t": times, "a": range(14), "y": [0, 1] * 7})
    data = load_dataset(frame, label="y", time="t", period="week", calendar=["hour"])
    np.testing.assert_allclose(get_ordered_field(data, "x")[:, 1:], [[1, 0]] * 14, atol=1e-6)


def test_missing_lag_scales_to_zero_and_holdout_uses_blocks(tmp_path):
    readings = {("a", hour): (1000 + hour % 7, 500 + hour % 5) for hour in range(24 * 31)}
    options = ROLES | {"period": "year", "horizon": "2h", "lags": 3}
    data = load_dataset(write_hourly_csv(tmp_path / "t.csv", readings), **options)
    scaling = Scaling([1.0] * data.input_shape[0], [2.0] * data.input_shape[0])
    first = scaling(torch.from_numpy(get_ordered_field(data, "x")))[0]
    lags = [*range(1, 6), *range(data.numeric_count - 4, data.numeric_count - 1)]
    assert not first[lags].any() and first[data.numeric_count - 1]
    assert np.count_nonzero(np.diff(np.sort(data.test.time)) > 3600) == 5


def test_groups_and_test_set_form_separate_series(tmp_path):
    rows = [[t, group, 100 * group + t] for group in range(10) for t in range(4)]
    train = write_csv(tmp_path / "a.csv", ["t", "g", "y"], rows)
    test = write_csv(tmp_path / "b.csv", ["t", "g", "y"], [[t + 4, 0, -t] for t in range(3)])
    options = {"label": "y", "time": "t", "group": "g", "task": "regression", "horizon": 1}
    data = load_dataset(train, test=str(test), lags=1, **options)
    assert (data.train.y - data.train.present).tolist() == [1] * 30
    assert data.test.y.tolist() == [-1, -2] and data.test.x[0, 1].isnan()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"client": None, "ignore": ["site"]}, "same time.*data.series"),
        ({"horizon": "90min"}, "most often 1h apart"),
        ({"horizon": 1.5}, "whole number of steps"),
        ({"time": None, "ignore": ["time"]}, "need a table with a data.time"),
        ({"period": 24}, "data.period = 24"),
    ],
)
def test_invalid_forecast_settings_are_rejected(tmp_path, changes, message):
    file = write_hourly_csv(tmp_path / "t.csv", make_sparse_readings(np.random.default_rng(0)))
    with pytest.raises(InputError, match=message):
        load_dataset(file, **ROLES | {"horizon": "1h"} | changes)


@pytest.mark.parametrize(
    "value_setting", ["6m", "1M", "0h", "-1d", "soon", "1.5mo", True, float("nan")]
)
def test_invalid_duration_is_rejected(value_setting):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(value_setting)


def test_new_rows_use_training_date_order_and_classes(tmp_path):
    rows = [[f"{day:02}/03/2024", ["dry", "wet"][day % 2]] for day in range(1, 29)]
    data = load_dataset(
        write_csv(tmp_path / "a.csv", ["t", "y"], rows),
        label="y",
        time="t",
        horizon="1d",
        lags=1,
        seasonal_periods=[],
    )
    with pytest.warns(UserWarning, match="no prediction for 1 of 2 rows"):
        new = round_trip_input_format(data).read_inputs(
            write_csv(tmp_path / "b.csv", ["t", "y"], [rows[1], rows[0]])
        )
    assert new.x.tolist() == [[1, 0, 0, 1, 0], [0, 1, 0, 0, 0]] and new.present.tolist() == [0, 1]
    with pytest.raises(InputError, match="'snow' is not a class"):
        round_trip_input_format(data).read_inputs(
            write_csv(tmp_path / "c.csv", ["t", "y"], [["01/03/2024", "snow"]])
        )


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_saved_forecast_reproduces_final_metric(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("seasonfl.runner.planning.planner._needs_refit", lambda job: False)
    rng = np.random.default_rng(0)
    keys = [(site, hour) for site in "ab" for hour in range(24 * 12) if rng.random() > 0.05]
    readings = {
        keys[i]: (round(rng.normal(), 2), round(1e6 + 50 * np.sin(keys[i][1] * np.pi / 12), 2))
        for i in rng.permutation(len(keys))
    }
    source = str(write_hourly_csv(tmp_path / "t.csv", readings))
    roles = ROLES
    if kind == "arrays":
        with (tmp_path / "t.csv").open(newline="") as file:
            time, site, wind, y = np.array(list(csv.reader(file))[1:]).T
        source = tensors(wind.astype(float)[:, None], y.astype(float), time=time, client=site)
        roles = {"task": "regression", "period": "day"}
    settings = {"source": source, "horizon": "6h", "lags": 2, "calendar": ["hour"], **roles}
    experiment = Experiment(
        data=settings, training={"lr": 0.03, "batch_size": 8}, baselines=["persistence"]
    )
    results = run(experiment, tmp_path / "out", report=False)
    summary = results["main"]["summary"]
    assert summary["forward"]["mean"] < results.metrics["baselines"]["persistence"]["forward"] / 3

    model = results.model("main")
    data = load_dataset(**settings)
    predicted = dict(zip(readings, model.predict(source), strict=True))
    hours = (data.test.time - (START - datetime(1970, 1, 1)).total_seconds()) // 3600
    test_predictions = [
        predicted["ab"[c], hour] for c, hour in zip(data.test.client, hours, strict=True)
    ]
    assert np.abs(test_predictions - data.test.y).mean() == pytest.approx(
        summary["final"]["mean"], abs=0.01
    )
    with pytest.raises(InputError, match="needs the rows' times"):
        model.predict(np.zeros((3, 1)))

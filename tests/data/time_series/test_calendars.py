"""Horizons and lags on each calendar, several series in a client, and stub periods."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from support.datasets import load_dataset, round_trip_input_format

from seasonfl import InputError
from seasonfl.cli.schema_inference import guess_roles
from seasonfl.data.tabular import table_dataset
from seasonfl.data.tabular.table import from_frame
from seasonfl.data.time_series import dates
from seasonfl.settings.data import DataSettings

ROLES = {"label": "y", "time": "t", "client": "site", "task": "regression"}
BUSINESS_DAYS = pd.bdate_range("2023-11-01", "2024-02-29").drop(
    pd.to_datetime(["2023-11-23", "2023-12-25", "2023-12-26", "2024-01-01"])
)
DAYS = pd.date_range("2023-11-01", "2024-02-29")
MONTH_ENDS = pd.date_range("2019-01-01", periods=30, freq="ME")
ISO_WEEKS = [day.isocalendar()[:2] for day in pd.date_range("2020-09-07", periods=80, freq="7D")]
MMWR_WEEKS = [(2014, week) for week in range(40, 54)] + [(2015, week) for week in range(1, 30)]
FLU_WEEKS = [(year, week) for year in (2021, 2022) for week in [*range(40, 53), *range(1, 40)]]
MONTHS = [(2015 + index // 12, index % 12 + 1) for index in range(30)]


def make_frame(**times_by_site):
    """Label each row with its position in its series."""
    frames = [
        pd.DataFrame({"t": times, "site": site, "y": np.arange(len(times), dtype=float)})
        for site, times in times_by_site.items()
    ]
    return pd.concat(frames, ignore_index=True)


def join_rows(data, field):
    return np.concatenate([getattr(data.train, field), getattr(data.test, field)])


def get_steps_ahead(data):
    return (join_rows(data, "y") - join_rows(data, "present")).tolist()


def guess_settings(frame, **settings):
    return guess_roles(from_frame(frame), DataSettings(label="y", **settings))


@pytest.mark.parametrize(
    ("times", "horizon"),
    [
        (BUSINESS_DAYS, "2d"),
        (pd.bdate_range("2024-01-01", periods=60, freq="C", weekmask="Sun Mon Tue Wed Thu"), "2d"),
        (DAYS[DAYS.day_of_week != 6], "2d"),
        (pd.date_range("2019-01-01", periods=30, freq="BME"), "2mo"),
        (pd.date_range("2019-01-01", periods=30, freq="BMS"), "2mo"),
        (pd.date_range("2019-01-01", periods=30, freq="WOM-3FRI"), "2mo"),
        (pd.date_range("2019-01-01", periods=20, freq="BQE"), "2q"),
        ([day.replace(day=min(day.day, 30)) for day in MONTH_ENDS], "2mo"),
        (pd.date_range("2019-01-01", periods=30, freq="MS", tz="Europe/Berlin"), "2mo"),
        (pd.date_range("2019-01-01", periods=30, freq="28D"), "8w"),
        ([100 * year + week for year, week in ISO_WEEKS], "2w"),
        ([f"{year}-W{week:02}" for year, week in ISO_WEEKS], "2w"),
        ([100 * year + week for year, week in MMWR_WEEKS], "2w"),
        ([f"{year}/{year + 1} viikko {week}" for year, week in FLU_WEEKS], "2w"),
        ([f"{year}M{month:02}" for year, month in MONTHS], "2mo"),
        ([f"vuosi {year} kuukausi {month}" for year, month in MONTHS], "2mo"),
        ([f"{2000 + index // 4}Q{index % 4 + 1}" for index in range(20)], "6mo"),
        (DAYS.strftime("%Y%m%d").astype(int), "2d"),
        (range(1995, 2019), "2y"),
    ],
)
def test_horizon_counts_calendar_steps(times, horizon):
    for horizon_setting in (horizon, 2):
        data = load_dataset(make_frame(a=times), **ROLES, horizon=horizon_setting)
        assert get_steps_ahead(data) == [2] * (len(times) - 2)
        order = join_rows(data, "present").argsort()
        assert (np.diff(join_rows(data, "period")[order]) > 0).all()


@pytest.mark.parametrize("seed", range(10))
def test_random_gaps_do_not_lengthen_horizon(seed):
    days = DAYS[np.random.default_rng(seed).random(len(DAYS)) > 0.25]
    frame = make_frame(a=days).assign(y=(days - days[0]).days)
    assert set(get_steps_ahead(load_dataset(frame, **ROLES, horizon="1d"))) == {1}


@pytest.mark.parametrize("seed", range(5))
def test_intermittent_series_has_no_business_days(seed):
    rng = np.random.default_rng(seed)
    episodes = [
        pd.date_range(start, periods=rng.integers(4, 7), unit="s")
        for start in pd.date_range("2020-01-06", periods=4, freq="35D")
    ]
    days = episodes[0].append(episodes[1:])
    data = load_dataset(make_frame(a=days), **ROLES, horizon="1d", period="year")
    assert get_steps_ahead(data) == [1] * (len(days) - len(episodes))
    assert not any("business" in note for note in data.notes)


def test_init_ignores_row_names_with_gaps():
    frame = make_frame(a=DAYS).assign(rownames=range(7, 3 * len(DAYS) + 7, 3), x=1.5)
    assert guess_settings(frame).ignore == ["rownames"]


def test_business_days_are_inferred_per_client():
    frame = make_frame(a=BUSINESS_DAYS, b=BUSINESS_DAYS, c=DAYS).drop(index=40)
    data = load_dataset(frame, **ROLES, horizon="1d")
    # The day that only one client lacks is a gap, so the row before it has no label.
    assert get_steps_ahead(data) == [1] * (len(frame) - 3 - 1)
    assert "Mon Tue Wed Thu Fri" in data.notes[0] and "4 holidays" in data.notes[0]


def test_later_weekend_rows_do_not_affect_earlier_rows():
    later = BUSINESS_DAYS.append(pd.date_range("2024-03-01", "2024-12-31"))
    data = load_dataset(make_frame(a=later), **ROLES, horizon="1d")
    assert get_steps_ahead(data) == [1] * (len(later) - 1)


@pytest.mark.parametrize(
    ("times", "history"),
    [
        (BUSINESS_DAYS, slice(35, 40)),
        ([100 * year + week for year, week in ISO_WEEKS], slice(18, 23)),
        ([f"{year}-{year - 1999} week {week}" for year, week in FLU_WEEKS], slice(50, 55)),
    ],
)
def test_short_history_uses_training_calendar(times, history):
    frame = make_frame(a=times)
    data = load_dataset(frame, **ROLES, horizon=1, lags=3, seasonal_periods=[])
    input_format = round_trip_input_format(data)
    expected = input_format.read_inputs(frame).x[history][-1]
    # The last columns mark the missing lags and a missing label.
    assert (
        input_format.read_inputs(frame[history]).x[-1, -4:].tolist()
        == expected[-4:].tolist()
        == [0] * 4
    )


def test_date_fields_are_parsed_in_any_language():
    frame = make_frame(a=DAYS).assign(vuosi=DAYS.year, kk=DAYS.month, pv=DAYS.day).drop(columns="t")
    data = load_dataset(
        frame, **ROLES | {"time": ["vuosi", "kk", "pv"]}, horizon="1d", period="month"
    )
    assert get_steps_ahead(data) == [1] * (len(DAYS) - 1)
    assert round_trip_input_format(data).read_inputs(frame[:9]).present.tolist() == list(range(9))


def test_repeated_dst_hour_is_not_duplicate():
    hours = pd.date_range("2023-10-27", periods=96, freq="h", tz="Europe/Berlin").tz_localize(None)
    data = load_dataset(make_frame(a=hours), **ROLES, horizon="1h", period="day")
    assert len(get_steps_ahead(data)) == 95 and "daylight saving" in data.notes[0]
    with pytest.raises(InputError, match="same time.*data.series"):
        load_dataset(make_frame(a=hours.insert(12, hours[12])), **ROLES, horizon="1h", period="day")


def test_season_with_unknown_start_is_rejected():
    times = [f"{year}-{year - 1999} week {week}" for year, week in sorted(FLU_WEEKS)]
    with pytest.raises(InputError, match="season.*data.time_order"):
        load_dataset(make_frame(a=times), **ROLES, horizon=1)


def test_dropped_client_is_reported():
    data = load_dataset(make_frame(a=DAYS, weekly=DAYS[::7]), **ROLES, horizon="1d")
    assert "weekly (keeps 0 of 18)" in data.notes[0]
    frame = make_frame(a=DAYS, b=DAYS[:9]).assign(x=lambda rows: rows.y)
    frame.loc[frame.site == "b", "y"] = np.nan
    assert "Left out the clients that have no label: b" in load_dataset(frame, **ROLES).notes


@pytest.mark.parametrize("settings", [{"series": ["item"]}, {"group": "item"}])
def test_all_series_of_client_are_trained_on(settings):
    frame = pd.concat([make_frame(a=DAYS, b=DAYS).assign(item=item) for item in ("tea", "jam")])
    data = load_dataset(frame, **ROLES, horizon="1d", period="month", **settings)
    assert get_steps_ahead(data) == [1] * (len(frame) - 4)
    shares = np.bincount(2 * data.train.client + data.train.series) / (len(DAYS) - 1)
    assert shares == pytest.approx([0.8] * 4, abs=0.05)


def test_init_infers_series_columns():
    keys = [(item, size) for item in ("tea", "jam") for size in (250, 500)]
    frame = pd.concat([make_frame(a=DAYS).assign(item=item, size=size) for item, size in keys])
    frame["weather"] = np.random.default_rng(0).choice(["dry", "wet"], len(frame))
    assert guess_settings(frame, horizon="1d").series == ["item", "size"]


@pytest.mark.parametrize(
    "columns",
    [
        {"stamp": DAYS.strftime("%Y%m%d").astype(int)},
        {"epiweek": [100 * year + week for year, week in ISO_WEEKS]},
        {"TIME_PERIOD": [f"{year}M{month:02}" for year, month in MONTHS]},
        dict(zip(["MMWR_YEAR", "MMWR_WEEK"], zip(*MMWR_WEEKS, strict=True), strict=True)),
        dict(zip(["vuosi", "viikko"], zip(*ISO_WEEKS, strict=True), strict=True)),
        {"flu": [f"{y}-{y - 1999}" for y, _ in FLU_WEEKS], "week": [w for _, w in FLU_WEEKS]},
    ],
)
def test_init_infers_time_columns(columns):
    frame = pd.DataFrame(columns).assign(y=lambda rows: rows.index / 8)
    assert guess_settings(frame).time_columns == list(columns)


def test_init_parses_times_once(monkeypatch):
    calls = []
    parse_dates = dates.parse_dates
    monkeypatch.setattr(dates, "parse_dates", lambda *args: calls.append(1) or parse_dates(*args))
    sheet = from_frame(make_frame(a=DAYS.strftime("%d.%m.%Y %H:%M")))
    table_dataset.to_dataset(sheet, None, guess_roles(sheet, DataSettings(label="y", horizon="1d")))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("stub", "neighbour"),
    [(date(2023, 12, 31), "2024-01"), (date(2024, 3, 9), "2024-04"), (date(2024, 6, 1), "2024-05")],
)
def test_stub_period_is_merged_with_neighbour(stub, neighbour):
    days = pd.date_range("2024-01-01", "2024-05-31")
    frame = make_frame(a=days[days.month != 3], b=pd.to_datetime([stub]))
    data = load_dataset(frame.assign(x=frame.y), **ROLES, period="month", test_share=0.1)
    assert data.periods == ["2024-01", "2024-02", "2024-04", "2024-05"]
    assert data.notes[-1].endswith(f"{stub:%Y-%m} (1 row) into {neighbour}")
    assert len(data.train) + len(data.test) == len(frame)


def test_full_period_with_fewer_clients_is_not_stub():
    sites = {f"site{index}": DAYS[DAYS.year == 2023] for index in range(30)}
    frame = make_frame(a=DAYS, b=DAYS, **sites)
    data = load_dataset(frame.assign(x=frame.y), **ROLES, period="month")
    assert data.periods == ["2023-11", "2023-12", "2024-01", "2024-02"]

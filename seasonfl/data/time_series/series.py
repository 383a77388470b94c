"""Lookup of earlier and later rows of a time series by time, which is robust to gaps."""

import zoneinfo
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from seasonfl.data.tabular.columns import Column
from seasonfl.data.time_series.calendars import Calendar, find_extra_weeks
from seasonfl.data.time_series.dates import DAY
from seasonfl.data.time_series.timeline import Timestamps
from seasonfl.settings.durations import Duration
from seasonfl.utils.errors import InputError

_HOUR = 3600
_WEEK = 7 * DAY
_MEAN_MONTH = 30.44 * DAY
_TICKS_PER_SECOND = 1e6
MAX_STEPS = 1000
_PADDING_DAYS = 2 * MAX_STEPS
"""The number of days after the last row for which business days are listed."""

_Axis = Literal["seconds", "local"]


class _TimeIndex(NamedTuple):
    """The rows in order of series and time, for a binary search."""

    ticks: np.ndarray
    distinct_ticks: np.ndarray
    sorted_keys: np.ndarray
    order: np.ndarray


class KnownRows(NamedTuple):
    """For each row, a range of `sorted_rows` that holds its history."""

    sorted_rows: np.ndarray
    """Row indices in order of series and time, followed by -1."""
    end: np.ndarray
    row_count: np.ndarray

    def get_rows(self, age: int | np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """Return for each of `rows` the entry of its history `age` before the last, or -1."""
        return self.sorted_rows[np.where(age < self.row_count[rows], self.end[rows] - 1 - age, -1)]


@dataclass(frozen=True)
class Series:
    """An index of unordered rows. Rows with the same `series_ids` entry form one time series."""

    timestamps: Timestamps
    series_ids: np.ndarray
    client: np.ndarray
    client_names: Sequence[str]
    calendar: Calendar | None = None
    """The calendar for inexact matches. If None, only exact times match."""

    @classmethod
    def from_codes(
        cls,
        timestamps: Timestamps,
        key_codes: list[np.ndarray],
        calendar: Calendar | None = None,
        client_names: Sequence[str] = (),
    ) -> Self:
        """Build the index from `key_codes`, the integer codes of each identifying column.

        If `client_names` is given, the first column is the client.
        """
        zeros = np.zeros(len(timestamps.utc_seconds), np.int64)
        series_ids = combine_codes([zeros, *key_codes])
        if not client_names:
            return cls(timestamps, series_ids, zeros, [""], calendar)
        codes, client = np.unique(key_codes[0], return_inverse=True)
        return cls(timestamps, series_ids, client, [client_names[code] for code in codes], calendar)

    def infer_calendar(self) -> Calendar:
        calendar = Calendar()
        if self.timestamps.week_codes is not None:
            calendar = Calendar(extra_weeks=find_extra_weeks(self.timestamps.week_codes))
        elif self.timestamps.local_seconds is not None and 2 * np.sum(self._gaps < 2 * DAY) > len(
            self._gaps
        ):
            calendar = Calendar.infer_business_days(*self._observed_days, self.client_names)
        step = replace(self, calendar=calendar)._infer_step()
        return calendar.model_copy(update={"step": step})

    def check_unique_times(self, time: Column) -> None:
        """Raise if a series has two rows at one time, except where daylight saving time ends."""
        earlier, later = self._neighbours
        is_duplicate = self._gaps == 0
        if is_duplicate.any() and not self._is_repeated_hour(
            earlier[is_duplicate], later[is_duplicate]
        ):
            first = earlier[is_duplicate][0]
            second = later[is_duplicate][0]
            raise InputError(
                f"{time.locate_row(first)} and {time.locate_row(second)} have the same timestamp "
                f"(duplicates: {is_duplicate.sum():,} of {len(self.series_ids):,} rows), but a "
                "forecast needs unique timestamps in each series; name the columns that identify "
                "a series in data.series or data.client, add the time of day to data.time, or "
                "remove the duplicates"
            )

    def count_duplicate_times(self) -> int:
        return int(np.count_nonzero(self._gaps == 0))

    @property
    def clock(self) -> np.ndarray:
        """Each row's local time in seconds, or its counter value."""
        local_seconds = self.timestamps.local_seconds
        return self.timestamps.utc_seconds if local_seconds is None else local_seconds

    def find_later_rows(
        self, duration: Duration, rows: np.ndarray, multiples: np.ndarray
    ) -> np.ndarray:
        """Return for each of `rows` its series' row `multiples` times `duration` later, or -1."""
        matches = np.full(len(rows), -1)
        for candidates in self._match_rows(self.resolve_duration(duration), rows, multiples):
            direction = np.sign(self._seconds[candidates] - self._seconds[rows])
            is_match = (matches < 0) & (candidates >= 0) & (direction == np.sign(multiples))
            matches[is_match] = candidates[is_match]
        return matches

    def find_earlier_rows(self, duration: Duration) -> np.ndarray:
        """Return for each row the index of its series' row `duration` earlier, or -1."""
        row_count = len(self.series_ids)
        return self.find_later_rows(duration, np.arange(row_count), np.full(row_count, -1))

    def find_past_rows(
        self, rows: np.ndarray, times: np.ndarray, include_current: bool
    ) -> np.ndarray:
        """Return for each of `rows` its series' row within half a step of the `clock` `times`.

        The result is -1 if there is none, or if it comes after the row.
        """
        tolerance = 0.499 * self.get_step().mean_length
        matches = self._find_first("local", rows, times - tolerance, times + tolerance)
        return np.where(self._ranks[matches] < self._ranks[rows] + include_current, matches, -1)

    def shift_clock(
        self, duration: Duration, rows: np.ndarray, multiples: np.ndarray
    ) -> np.ndarray:
        """Return the `clock` of `rows` plus `multiples` times `duration`."""
        if duration.unit == "month":
            days = self._days[rows].astype("M8[D]")
            months = days.astype("M8[M]")
            target_months = months + (multiples * duration.magnitude).astype(np.int64)
            targets = get_day_of_month(target_months, (days - months).astype(np.int64))
            return self.clock[rows] + (targets - days).astype(np.int64) * DAY
        if duration.unit == "business_day":
            return self.clock[rows] + self._count_days(rows, multiples * duration.magnitude) * DAY
        return self.clock[rows] + multiples * duration.magnitude

    def find_known_rows(self, is_known: np.ndarray, include_current: bool) -> KnownRows:
        """Return for each row the rows with `is_known` in its series so far."""
        is_known = is_known[self._order]
        known_before = np.cumsum(is_known) - is_known
        series_ids = self.series_ids[self._order]
        end = known_before + (is_known & include_current)
        row_count = end - known_before[series_ids.searchsorted(series_ids)]
        return KnownRows(np.r_[self._order[is_known], -1], end[self._ranks], row_count[self._ranks])

    def forward_fill(self, values: np.ndarray, include_current: bool) -> np.ndarray:
        """Return for each row the last non-NaN entry of `values` in its series so far."""
        rows = self.find_known_rows(~np.isnan(values), include_current).get_rows(0)
        return gather_values(values.astype(np.float64), rows)

    def get_step(self) -> Duration:
        """Return the most frequent interval between consecutive rows of a series."""
        step = self.calendar.step if self.calendar else self._infer_step()
        if step is None:
            raise InputError("no series has rows at two times, so nothing can be forecast")
        return step

    def resolve_duration(self, duration: Duration) -> Duration:
        """Convert a unitless `duration` to steps, and days (not whole weeks) to business days."""
        if self.calendar is None or self.timestamps.local_seconds is None:
            return duration
        if duration.unit == "count":
            return self.get_step().multiply(int(duration.magnitude))
        is_days = duration.unit == "second" and duration.magnitude % DAY == 0
        if self.calendar.weekmasks and is_days and duration.magnitude % _WEEK:
            return Duration(duration.magnitude / DAY, "business_day")
        return duration

    def _infer_step(self) -> Duration | None:
        gaps, counts = np.unique(self._gaps[self._gaps > 0], return_counts=True)
        if not len(gaps):
            return None
        gap = float(gaps[counts.argmax()])
        if self.timestamps.local_seconds is None:
            return Duration(gap, "count")
        steps = [self.resolve_duration(Duration(gap, "second"))]
        if gap >= 28 * DAY and self.timestamps.week_codes is None:
            steps.append(Duration(round(gap / _MEAN_MONTH), "month"))
            # Rows every four weeks match by month too, so months must fit the mean interval.
            mean_gap = self._gaps[np.abs(self._gaps - gap) <= _WEEK].mean()
            return steps[0] if gap % _WEEK == 0 and abs(mean_gap - gap) < _HOUR else steps[1]
        return steps[0]

    def _is_repeated_hour(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Return True if the duplicates are pairs in an hour that some time zone repeats."""
        utc_seconds, local_seconds, _ = self.timestamps
        is_hourly = ((self._gaps > 0) & (self._gaps <= _HOUR)).any()
        if (
            local_seconds is None
            or not is_hourly
            or (local_seconds != utc_seconds).any()
            or np.isin(first, second).any()
        ):
            return False
        times: list[datetime] = np.unique(local_seconds[first]).astype("M8[s]").tolist()
        return any(
            all(zone.utcoffset(time) > zone.utcoffset(time.replace(fold=1)) for time in times)  # type: ignore[operator]
            for zone in map(zoneinfo.ZoneInfo, zoneinfo.available_timezones())
        )

    @cached_property
    def _seconds(self) -> np.ndarray:
        """Each row's time, on an axis where numbered weeks are evenly spaced."""
        if self.calendar and self.timestamps.week_codes is not None:
            return self.calendar.count_weeks(self.timestamps.week_codes) * float(_WEEK)
        return self.timestamps.utc_seconds

    @cached_property
    def _order(self) -> np.ndarray:
        return np.lexsort((_to_ticks(self._seconds), self.series_ids))

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.argsort(self._order)

    @cached_property
    def _time_indices(self) -> dict[_Axis, _TimeIndex]:
        return {}

    @cached_property
    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        earlier = self._order[:-1]
        later = self._order[1:]
        is_same_series = self.series_ids[earlier] == self.series_ids[later]
        return earlier[is_same_series], later[is_same_series]

    @cached_property
    def _gaps(self) -> np.ndarray:
        """The interval between each pair of `_neighbours`."""
        earlier, later = self._neighbours
        ticks = _to_ticks(self._seconds)
        return (ticks[later] - ticks[earlier]) / _TICKS_PER_SECOND

    @cached_property
    def _days(self) -> np.ndarray:
        assert self.timestamps.local_seconds is not None
        return (self.timestamps.local_seconds // DAY).astype(np.int64)

    @cached_property
    def _observed_days(self) -> tuple[np.ndarray, int]:
        """A (clients, days) mask of the days that have rows, and its first day."""
        has_row = np.zeros((len(self.client_names), np.ptp(self._days) + 1), bool)
        has_row[self.client, self._days - self._days.min()] = True
        return has_row, int(self._days.min())

    @cached_property
    def _business_days(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices of all clients' business days, and each row's position among them."""
        assert self.calendar is not None
        has_row, first_day = self._observed_days
        has_row = np.pad(has_row, ((0, 0), (0, _PADDING_DAYS)))
        is_open = self.calendar.find_business_days(has_row, first_day, self.client_names)
        indices = np.flatnonzero(is_open)
        row_indices = self.client * is_open.shape[1] + self._days - first_day
        return indices, indices.searchsorted(row_indices)

    def _count_days(self, rows: np.ndarray, business_day_counts: np.ndarray) -> np.ndarray:
        """Convert `business_day_counts` after `rows` to calendar days."""
        indices, positions = self._business_days
        # An offset past a client's own days leaves the range of days, so it matches no row.
        targets = positions[rows] + business_day_counts.astype(np.int64)
        is_valid = (targets >= 0) & (targets < len(indices))
        return (indices.take(targets, mode="clip") - indices[positions[rows]]) * is_valid

    def _match_rows(
        self, duration: Duration, rows: np.ndarray, multiples: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the matches of `rows` under each interpretation of the offset, strictest first."""
        utc_seconds, local_seconds, week_codes = self.timestamps
        offsets = multiples * duration.magnitude
        if local_seconds is None or week_codes is not None:
            if duration.unit != "month":
                yield self._find_exact("seconds", rows, self._seconds[rows] + offsets)
        elif duration.unit == "month":
            yield from self._match_months(rows, offsets.astype(np.int64))
        else:
            if duration.unit == "business_day":
                offsets = self._count_days(rows, offsets) * DAY
            yield self._find_exact("seconds", rows, utc_seconds[rows] + offsets)
            targets = local_seconds[rows] + offsets
            if np.ptp(local_seconds - utc_seconds):
                # Matching by the local clock covers days of 23 and 25 hours.
                yield np.where(offsets % DAY, -1, self._find_exact("local", rows, targets))
            is_weekly = self.calendar and self.calendar.step == (_WEEK, "second")
            if is_weekly and np.all(offsets % _WEEK == 0):
                yield self._find_nearest(rows, targets, DAY, min_gap=5 * DAY)

    def _match_months(self, rows: np.ndarray, month_counts: np.ndarray) -> Iterator[np.ndarray]:
        targets = self.shift_clock(Duration(1, "month"), rows, month_counts)
        yield self._find_exact("local", rows, targets)
        days = self._days[rows].astype("M8[D]")
        months = days.astype("M8[M]")
        day_counts = (get_day_of_month(months + month_counts, 30) - days).astype(np.int64)
        month_ends = self._find_exact("local", rows, self.clock[rows] + day_counts * DAY)
        yield np.where(days == get_day_of_month(months, 30), month_ends, -1)
        if self.calendar:
            yield self._find_nearest(rows, targets, _WEEK, min_gap=3 * _WEEK)

    def _find_exact(self, axis: _Axis, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._find_first(axis, rows, targets, targets)

    def _find_nearest(
        self, rows: np.ndarray, targets: np.ndarray, tolerance: float, min_gap: float
    ) -> np.ndarray:
        """Match within `tolerance` of `targets`, for dates such as a month's last business day.

        Both rows must be `min_gap` after their predecessors, so a denser series never qualifies.
        """
        is_spaced = np.ones(len(self.series_ids), bool)
        is_spaced[self._neighbours[1]] = self._gaps >= min_gap
        matches = self._find_first("local", rows, targets - tolerance, targets + tolerance)
        return np.where(is_spaced[rows] & is_spaced[matches], matches, -1)

    def _find_first(
        self, axis: _Axis, rows: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """Return the first row in the series of `rows` with a time in [`low`, `high`], or -1."""
        if axis not in self._time_indices:
            ticks = _to_ticks(self.clock if axis == "local" else self._seconds)
            distinct, ranks = np.unique(ticks, return_inverse=True)
            keys = self.series_ids * len(distinct) + ranks
            order = np.argsort(keys, kind="stable")
            self._time_indices[axis] = _TimeIndex(ticks, distinct, keys[order], order)
        ticks, distinct, keys, order = self._time_indices[axis]
        series_ids = self.series_ids[rows]
        low = _to_ticks(low)
        target_keys = series_ids * len(distinct) + distinct.searchsorted(low)
        matches = order.take(keys.searchsorted(target_keys), mode="clip")
        is_in_range = (low <= ticks[matches]) & (ticks[matches] <= _to_ticks(high))
        return np.where(is_in_range & (self.series_ids[matches] == series_ids), matches, -1)


def get_day_of_month(months: np.ndarray, day_index: np.ndarray | int) -> np.ndarray:
    """Return the day at the zero-based `day_index` of `months`, or their last day if earlier."""
    return np.minimum(months.astype("M8[D]") + day_index, (months + 1).astype("M8[D]") - 1)


def gather_values(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with NaN where `rows` is -1."""
    gathered = values[rows]
    gathered[rows < 0] = np.nan
    return gathered


def combine_codes(columns: list[np.ndarray]) -> np.ndarray:
    """Return a code for each combination of `columns`, truncated to the shortest column."""
    row_count = min(map(len, columns))
    combined = np.zeros(row_count, np.int64)
    for codes in columns:
        keys = combined * (codes.max() + 1) + codes[:row_count]
        combined = np.unique(keys, return_inverse=True)[1]
    return combined


def _to_ticks(times: np.ndarray) -> np.ndarray:
    """Convert to integer millionths, so that 0.1 + 0.2 equals 0.3."""
    return np.round(times * _TICKS_PER_SECOND)

"""The calendar of a data set's time series: its step, business days and 53-week years."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from seasonfl.settings.durations import Duration

ALL_WEEKDAYS = 0b1111111
"""A weekmask has one bit for each weekday. The lowest is Monday."""
_EPOCH_WEEKDAY = 3
_WARM_UP_DAYS = 28
_MIN_OBSERVED_WEEKS = 2
_MIN_WEEKDAY_SHARE = 0.25
_MIN_BUSINESS_WEEKDAYS = 4
_MAX_CONSECUTIVE_HOLIDAYS = 3

Weekmasks = list[tuple[int, int]]
"""A client's (first day, weekmask) pairs, with days counted from 1970."""


class Calendar(BaseModel):
    """The calendar of the training data. Saved models store it to align short histories."""

    step: Duration | None = None
    """The most frequent interval between consecutive rows of a series."""
    weekmasks: dict[str, Weekmasks] = {}
    """Weekmasks by client name. Empty if no client has a business-day calendar."""
    holidays: list[int] = []
    day_range: tuple[int, int] = (0, -1)
    """The first and last day for which `holidays` is complete."""
    extra_weeks: list[int] = []
    """The weeks numbered 0 or 53, as YYYYWW."""

    @classmethod
    def infer_business_days(cls, has_row: np.ndarray, first_day: int, names: Sequence[str]) -> Self:
        """Infer weekmasks and holidays. `has_row` is (clients, days), from `first_day`."""
        weekmasks = [_infer_weekmasks(observed, first_day) for observed in has_row]
        if all(mask == ALL_WEEKDAYS for changes in weekmasks for _, mask in changes):
            return cls()
        days = first_day + np.arange(has_row.shape[1])
        masks = np.stack([_expand_weekmasks(changes, days) for changes in weekmasks])
        return cls(
            weekmasks=dict(zip(names, weekmasks, strict=True)),
            holidays=days[_find_holidays(has_row, masks, days)].tolist(),
            day_range=(first_day, int(days[-1])),
        )

    def find_business_days(
        self, has_row: np.ndarray, first_day: int, names: Sequence[str]
    ) -> np.ndarray:
        """Return a (clients, days) mask. A day on which a client has a row is a business day."""
        days = first_day + np.arange(has_row.shape[1])
        default = [(first_day, self.get_common_weekmask())]
        masks = np.stack([_expand_weekmasks(self.weekmasks.get(n, default), days) for n in names])
        is_stored = (self.day_range[0] <= days) & (days <= self.day_range[1])
        is_holiday = np.where(
            is_stored, np.isin(days, self.holidays), _find_holidays(has_row, masks, days)
        )
        is_closed = ~_is_in_weekmask(masks, days) | (is_holiday & (masks != ALL_WEEKDAYS))
        return has_row | ~is_closed

    def get_common_weekmask(self) -> int:
        """Return the most frequent of the clients' latest weekmasks."""
        return Counter(changes[-1][1] for changes in self.weekmasks.values()).most_common(1)[0][0]

    def count_steps(self, duration: Duration) -> float:
        """Return the mean number of `step` intervals in `duration`."""
        assert self.step is not None
        step_count = duration.mean_length / self.step.mean_length
        if self.step.unit == "business_day" and duration.unit != "business_day":
            return step_count * self.get_common_weekmask().bit_count() / 7
        return step_count

    def count_weeks(self, week_codes: np.ndarray) -> np.ndarray:
        """Convert YYYYWW `week_codes` to consecutive indices.

        A year has week 53 if any row is in that week, which fits ISO, MMWR and retail calendars.
        """
        extra_weeks = np.union1d(self.extra_weeks, find_extra_weeks(week_codes))
        years, weeks = np.divmod(week_codes, 100)
        return 52 * years + np.minimum(weeks, 52) + extra_weeks.searchsorted(week_codes, "right")


def find_extra_weeks(week_codes: np.ndarray) -> list[int]:
    return np.unique(week_codes[np.isin(week_codes % 100, (0, 53))]).tolist()


def _get_weekdays(days: np.ndarray) -> np.ndarray:
    return ((days + _EPOCH_WEEKDAY) % 7).astype(np.uint8)


def _is_in_weekmask(masks: np.ndarray, days: np.ndarray) -> np.ndarray:
    return (masks >> _get_weekdays(days) & 1).astype(bool)


def _infer_weekmasks(has_row: np.ndarray, first_day: int) -> Weekmasks:
    """Infer weekmasks causally: a weekday is closed if it has rarely had a row so far.

    The first `_WARM_UP_DAYS` share one weekmask. Weekly or sparse rows are not business days.
    """
    observed = np.flatnonzero(has_row)
    days = first_day + np.arange(observed[0], observed[-1] + 1)
    by_weekday = _get_weekdays(days)[:, None] == np.arange(7)
    counts = np.cumsum(by_weekday & has_row[days - first_day, None], axis=0)
    counts[:_WARM_UP_DAYS] = counts[:_WARM_UP_DAYS][-1]
    week_counts = counts.max(1, keepdims=True)
    # A series that ends or pauses for a week gives no evidence of a closed weekday.
    gaps = np.diff(observed)
    is_skipped = np.r_[np.repeat(gaps <= 7, gaps), False] & ~has_row[days - first_day]
    skip_counts = np.cumsum(by_weekday & is_skipped[:, None], axis=0)
    skip_counts[:_WARM_UP_DAYS] = skip_counts[:_WARM_UP_DAYS][-1]
    min_counts = _MIN_WEEKDAY_SHARE * week_counts
    is_open = (counts >= min_counts) | (skip_counts < min_counts)
    is_regular = (2 * counts > week_counts).sum(1) >= _MIN_BUSINESS_WEEKDAYS
    is_regular &= week_counts[:, 0] >= _MIN_OBSERVED_WEEKS
    # Missing data can close weekdays by chance, so any pattern but one weekend needs more weeks.
    has_weekend = (is_open != np.roll(is_open, 1, axis=1)).sum(1) == 2
    is_regular &= has_weekend | (week_counts[:, 0] >= _WARM_UP_DAYS // 7)
    masks = np.where(is_regular, is_open @ (1 << np.arange(7)), ALL_WEEKDAYS)
    changes = np.flatnonzero(np.diff(masks, prepend=-1))
    return list(zip(days[changes].tolist(), masks[changes].tolist(), strict=True))


def _expand_weekmasks(changes: Weekmasks, days: np.ndarray) -> np.ndarray:
    starts, masks = np.array(changes).T
    return masks[(starts.searchsorted(days, "right") - 1).clip(0)].astype(np.uint8)


def _find_holidays(has_row: np.ndarray, masks: np.ndarray, days: np.ndarray) -> np.ndarray:
    """Mark the business weekdays on which no client with a business-day calendar has a row.

    A longer run of such days is an outage, and so is a day that only some clients lack.
    """
    is_business = masks != ALL_WEEKDAYS
    is_observed = (has_row & is_business).any(0)
    has_started = np.logical_or.accumulate(has_row, axis=1)
    is_absent = (is_business & has_started & _is_in_weekmask(masks, days)).any(0) & ~is_observed
    run = np.cumsum(is_observed)
    return is_absent & (np.bincount(run, is_absent)[run] <= _MAX_CONSECUTIVE_HOLIDAYS)

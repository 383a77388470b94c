"""Time features: the last observed label, lags, naive forecasts and calendar encodings.

No feature depends on another series, or on a later row, except for `data.future_covariates`.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from seasonfl.data.dataset import check_memory_limit, format_list
from seasonfl.data.time_series.calendars import Calendar
from seasonfl.data.time_series.dates import DAY
from seasonfl.data.time_series.history_features import (
    AVERAGE_WINDOWS,
    SEASONAL_FORECASTS,
    SEASONAL_LAG_COUNT,
    Origins,
    SeasonalFeatures,
    compute_recent_features,
    compute_seasonal_features,
    infer_seasonal_periods,
)
from seasonfl.data.time_series.series import MAX_STEPS, Series, gather_values
from seasonfl.data.time_series.series_scales import compute_series_scales
from seasonfl.settings.data import CalendarPart, DataSettings
from seasonfl.settings.durations import Duration, parse_duration, parse_horizon
from seasonfl.utils.errors import InputError

SCALE_COLUMN = 1
"""The index of the series' scale among a row's features, if `scale_window` is set."""
_SCALE_WINDOW = 28
_HOURLY_SCALE_WINDOW = 168
"""A week, so that an hourly series' scale does not change with the weekday."""
_YEAR = 365.2425 * DAY
_CALENDAR_CYCLES: dict[CalendarPart, float] = {"hour": DAY, "weekday": 7 * DAY, "season": _YEAR}
_MONTH_BY_DAY = torch.from_numpy(
    (np.arange("1970", "2370", dtype="M8[D]").astype("M8[M]").astype(int) % 12).astype(np.int8)
)
"""The month of each day in the 400 years after which the Gregorian calendar repeats."""
_DEFAULT_LAG_COUNT = 12
_DEFAULT_NUMBER_LAG_STEPS = (1, 4)
_MAX_NAIVE_CHANGE = 10.0
"""The bound on a naive forecast's change, in series scales. A larger change raises the scale."""
_STORED_SETTINGS = {
    "label",
    "time",
    "client",
    "series",
    "group",
    "period",
    "time_order",
    "date_format",
    "future_covariates",
}


class TimeFeatures(BaseModel):
    """The specification of the time features, which a saved model stores and reapplies."""

    settings: dict[str, Any]
    """The data settings for column roles and time parsing."""
    date_order: str | None
    """`Dates.parts` of the training data, or None if its times were not dates."""
    is_forecast: bool
    """Whether there is a horizon, so that a row's label is observed at the row's time."""
    label_lags: list[Duration]
    number_lags: list[Duration]
    calendar: list[CalendarPart]
    classes: list[str]
    numbers: int
    """The number of leading source features that are numeric."""
    series_calendar: Calendar | None = None
    """The calendar of the training data. Models saved without one match exact times only."""
    scale_window: int = 0
    """The number of recent labels that set a series' scale. With 0, all series share one scale."""
    training_span: tuple[float, float] | None = None
    """The first and last training time, or None if they are private."""
    horizon_step: Duration | None = None
    """A single horizon, or the interval between a range's steps. Older models do not store it."""
    steps: list[int] = [1]
    """The horizons, as multiples of `horizon_step`."""
    seasonal_periods: list[Duration] = []
    has_naive_forecasts: bool = False
    """Whether the features include naive forecasts and moving averages of a numeric label."""
    recent_lag_count: int = 0
    """The number of earlier labels that are taken in order of observation, not by time."""
    future_columns: list[int] = []
    """The indices of the source features that are also taken at the target time."""

    @classmethod
    def from_settings(
        cls,
        settings: DataSettings,
        series: Series,
        date_order: str | None,
        classes: list[str],
        numbers: int,
        future_columns: Sequence[int] = (),
    ) -> Self:
        """Create the specification. Only the calendar and time span of `series` affect it."""
        if isinstance(lags := settings.lags, list):
            label_lags = number_lags = sorted({parse_duration(lag) for lag in lags})
        else:
            step = series.get_step()
            label_lags = [step.multiply(steps) for steps in range(1, lags + 1)]
            lag_steps = {2**power for power in range(lags.bit_length())} | {lags}
            number_lags = [step.multiply(steps) for steps in sorted(lag_steps)]
        if settings.horizon and not lags:
            number_lags = [series.get_step().multiply(steps) for steps in _DEFAULT_NUMBER_LAG_STEPS]
        periods = _resolve_seasonal_periods(settings, series) if settings.is_forecast else []
        calendar = settings.calendar + [
            part
            for part, cycle in _CALENDAR_CYCLES.items()
            if date_order and any(abs(period.mean_length / cycle - 1) < 0.01 for period in periods)
        ]
        if "season" in calendar and periods and series.get_step().unit == "month":
            calendar.append("month")
        horizon_step = None
        steps = [1]
        if settings.horizon:
            horizon_step, steps = _resolve_horizon(settings.horizon, series)
        is_numeric_forecast = settings.is_forecast and not classes
        scale_window = _HOURLY_SCALE_WINDOW if "hour" in calendar else _SCALE_WINDOW
        return cls(
            settings=settings.model_dump(include=_STORED_SETTINGS),
            date_order=date_order,
            is_forecast=bool(settings.horizon),
            label_lags=label_lags,
            number_lags=number_lags,
            calendar=list(dict.fromkeys(calendar)),
            classes=classes,
            numbers=numbers,
            series_calendar=series.calendar,
            scale_window=scale_window if is_numeric_forecast else 0,
            training_span=(
                float(series.timestamps.utc_seconds.min()),
                float(series.timestamps.utc_seconds.max()),
            ),
            horizon_step=horizon_step,
            steps=steps,
            seasonal_periods=periods,
            has_naive_forecasts=is_numeric_forecast,
            recent_lag_count=_DEFAULT_LAG_COUNT if is_numeric_forecast and not lags else 0,
            future_columns=list(future_columns),
        )

    @property
    def uses_history(self) -> bool:
        return self.is_forecast or bool(self.label_lags)

    @property
    def horizon_names(self) -> list[str]:
        """The name of each step, such as "4w"."""
        horizon_step = self.horizon_step
        return [str(horizon_step.multiply(step)) for step in self.steps] if horizon_step else []

    @property
    def naive_columns(self) -> dict[str, int]:
        """The index of each naive forecast among a row's features, by name."""
        if not self.has_naive_forecasts:
            return {}
        names = [
            f"{name} {period}" for period in self.seasonal_periods for name in SEASONAL_FORECASTS
        ]
        start = SCALE_COLUMN + 2 + len(self.label_lags)
        return {name: index for index, name in enumerate(["smoothing", *names], start)}

    @property
    def lag_columns(self) -> list[int]:
        """The indices of the features that hold a numeric label's scaled lags."""
        if not self.has_naive_forecasts:
            return []
        start = SCALE_COLUMN + 2 + len(self.naive_columns) * bool(self.recent_lag_count)
        return list(range(start, start + (self.recent_lag_count or len(self.label_lags))))

    @property
    def step_column(self) -> int | None:
        """The index of the feature that holds the number of steps ahead, for a range."""
        return self.added_numeric_count - 1 if len(self.steps) > 1 else None

    @property
    def added_numeric_count(self) -> int:
        """The number of numeric features inserted before the source's features."""
        count = len(self.number_lags) * self.numbers + (len(self.steps) > 1)
        future_number_count = sum(column < self.numbers for column in self.future_columns)
        count += future_number_count * (2 + len(self.seasonal_periods))
        if self.uses_history and not self.classes:
            count += 1 + len(self.label_lags) + 2 * bool(self.scale_window)
        if self.has_naive_forecasts:
            count += len(self.naive_columns) + self.recent_lag_count + len(AVERAGE_WINDOWS)
            count += SEASONAL_LAG_COUNT * len(self.seasonal_periods)
        return count

    def describe_features(self) -> list[str]:
        """Describe each group of added features."""

        def format_durations(durations: list[Duration]) -> str:
            return format_list([str(duration) for duration in durations], 8)

        covariates = format_list(self.settings.get("future_covariates", []))
        groups = {
            "the label's latest value": self.uses_history,
            f"its {self.recent_lag_count} values before that": self.recent_lag_count,
            f"the label {format_durations(self.label_lags)} earlier": self.label_lags,
            "moving averages and naive forecasts": self.has_naive_forecasts,
            f"seasonal lags of {format_durations(self.seasonal_periods)}": self.seasonal_periods,
            f"the numbers {format_durations(self.number_lags)} earlier": (
                self.numbers and self.number_lags
            ),
            f"{covariates} at the target time": covariates,
        }
        added = [description for description, is_present in groups.items() if is_present]
        return added + [f"the {part}" for part in self.calendar]

    def add_features(
        self,
        x: Tensor,
        label: np.ndarray,
        series: Series,
        origins: Origins | None = None,
        future_values: np.ndarray | None = None,
    ) -> tuple[Tensor, np.ndarray | None]:
        """Return the features and the last observed label of `origins`, by default of every row.

        `label` is NaN where missing. `future_values` holds the `future_columns` at each target
        time. A numeric lag is encoded as the change since then, so that a missing lag equals no
        change. Label changes are divided by the series scale.
        """
        source = x.numpy()
        rows, steps = origins or self.get_default_origins(len(source))
        lag_count = 1 + len(self.label_lags) + len(self.seasonal_periods)
        width = source.shape[1] + self.added_numeric_count + lag_count * max(1, len(self.classes))
        hint = "use fewer data.lags" + " or data.steps_per_row" * (len(self.steps) > 1)
        check_memory_limit(2 * len(rows) * width * source.itemsize, hint)
        target_times = series.clock[rows]
        if self.horizon_step:
            target_times = series.shift_clock(self.horizon_step, rows, steps)
        lag_rows = {
            lag: series.find_earlier_rows(lag)[rows]
            for lag in {*self.label_lags, *(self.number_lags if self.numbers else [])}
        }
        numeric_features: list[np.ndarray] = []
        indicators: list[np.ndarray] = []
        last_values = None
        seasons = []
        if self.uses_history:
            last_values = series.forward_fill(label, include_current=self.is_forecast)[rows]
            lagged = [gather_values(label, lag_rows[lag]) for lag in self.label_lags]
            seasons = [
                compute_seasonal_features(
                    series, label, rows, target_times, period, self.is_forecast
                )
                for period in self.seasonal_periods
            ]
            seasonal = [season.forecasts[0] for season in seasons]
            if self.classes:
                class_indices = np.arange(len(self.classes))
                indicators += [
                    values[:, None] == class_indices for values in [last_values, *lagged, *seasonal]
                ]
            else:
                numeric_features += self._iterate_label_features(
                    series, label, rows, last_values, lagged, seasons, source.dtype
                )
                indicators += [np.isnan(values) for values in [*lagged, *seasonal]]
            indicators.append(np.isnan(label[rows] if self.is_forecast else last_values))
        numbers = source[:, : self.numbers]
        numeric_features += [
            numbers[rows] - gather_values(numbers, lag_rows[lag])
            for lag in self.number_lags
            if self.numbers
        ]
        if self.future_columns:
            assert future_values is not None
            covariates = source[:, self.future_columns]
            # Differences from the rows that the naive forecasts copy show a holiday that moves.
            future_values = np.stack(
                [future_values, future_values - covariates[rows]]
                + [future_values - gather_values(covariates, s.source_rows) for s in seasons],
                axis=2,
            )
            is_numeric = np.array(self.future_columns) < self.numbers
            numeric_features.append(future_values[:, is_numeric])
            indicators.append(np.nan_to_num(future_values[:, ~is_numeric]))
        if len(self.steps) > 1:
            numeric_features.append(steps)
        if self.calendar and series.timestamps.local_seconds is None:
            raise InputError("data.calendar needs times that are dates with a year")
        origin_values = source if np.array_equal(rows, np.arange(len(source))) else source[rows]
        calendar = self.encode_calendar(torch.tensor(target_times).double(), torch.float64)
        parts = [*numeric_features, origin_values, *indicators, *map(Tensor.numpy, calendar)]
        columns = [part.reshape(len(rows), part.size // len(rows)) for part in parts]
        return torch.from_numpy(np.concatenate(columns, axis=1, dtype=source.dtype)), last_values

    def get_default_origins(self, row_count: int) -> Origins:
        """Return the first step from each of `row_count` rows."""
        return Origins(np.arange(row_count), np.full(row_count, self.steps[0]))

    def check_history(self, label: np.ndarray, series: Series) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the rows that lack required history, and of those with a short window.

        Neither applies to a row that has the same history as in training.
        """
        time = series.timestamps.utc_seconds
        start, end = self.training_span or (-np.inf, np.inf)
        is_from_training = (time.min() <= start) & (time <= end)
        history = series.find_known_rows(~np.isnan(label), self.is_forecast)
        has_no_label = history.row_count == 0
        is_missing = history.row_count < (2 if self.scale_window and not self.label_lags else 1)
        is_short = history.row_count < self._full_label_count
        if period := self._get_trained_period():
            first_times = time[history.get_rows(history.row_count - 1)]
            is_short |= time - first_times < period.mean_length - series.get_step().mean_length
        has_any_lag = np.zeros(len(time), bool)
        for lag in self.label_lags:
            has_lag = ~np.isnan(gather_values(label, series.find_earlier_rows(lag)))
            has_any_lag |= has_lag
            # After a series first covers this lag, a missing value is a gap, as in training.
            is_missing |= np.isnan(
                series.forward_fill(np.where(has_lag, 1.0, np.nan), include_current=True)
            )
        is_missing |= (time > end) & ~has_any_lag & bool(self.label_lags)
        is_missing = (is_missing & ~is_from_training) | (has_no_label & self.is_forecast)
        return is_missing, is_short & ~is_missing & ~is_from_training

    def describe_history(self) -> str:
        """Describe the history that a row needs, for an error message."""
        label = repr(self.settings.get("label") or "y")
        if self.label_lags:
            return f"the values of {label} in its series back to {self.label_lags[-1]} earlier"
        return f"at least {2 if self.scale_window else 1} known values of {label} in its series"

    def describe_full_history(self) -> str:
        """Describe the history below which a prediction loses accuracy, for a warning."""
        period = self._get_trained_period()
        parts = [f"the last {self._full_label_count} labels"] * bool(self._full_label_count)
        return " and ".join(parts + [f"at least {period}"] * bool(period)) + " of each series"

    @property
    def _full_label_count(self) -> int:
        return max(self.scale_window, AVERAGE_WINDOWS[-1] * self.has_naive_forecasts)

    def _get_trained_period(self) -> Duration | None:
        """Return the longest seasonal period within the training span, if that is known."""
        start, end = self.training_span or (0, 0)
        periods = [period for period in self.seasonal_periods if period.mean_length < end - start]
        return periods[-1] if periods else None

    def _iterate_label_features(
        self,
        series: Series,
        label: np.ndarray,
        rows: np.ndarray,
        last_values: np.ndarray,
        lagged: list[np.ndarray],
        seasons: list[SeasonalFeatures],
        dtype: np.dtype,
    ) -> Iterator[np.ndarray]:
        """Yield the leading features of a numeric label, in the order of `naive_columns`."""
        yield last_values
        if not self.scale_window:
            yield from (last_values - values for values in lagged)
            return
        scales = compute_series_scales(series, label, self.scale_window, self.is_forecast)
        level, scale = (values[rows] for values in scales)
        forecasts = [values for season in seasons for values in season.forecasts]
        for values in forecasts:  # a series that is flat out of season still needs a scale
            scale = np.fmax(scale, np.abs(values - last_values) / _MAX_NAIVE_CHANGE)
        yield scale
        divisor = np.where(scale == 0, np.inf, scale)
        yield from ((last_values - values) / divisor for values in [level, *lagged])
        if self.has_naive_forecasts:
            recent = compute_recent_features(series, label, self.recent_lag_count, self.is_forecast)
            for values in chain(
                [recent.smoothed[rows], *forecasts],
                (values[rows] for values in [*recent.lags, *recent.averages]),
                *(season.lags for season in seasons),
            ):
                yield ((values - last_values) / divisor).astype(dtype)

    def encode_calendar(self, local_seconds: Tensor, angle_dtype: torch.dtype) -> list[Tensor]:
        """Return the calendar's features as (rows, width) blocks. An export traces this method."""
        seconds = local_seconds[:, None]
        days = (seconds / DAY).floor().long()
        parts = []
        for part in self.calendar:
            if part == "weekday":
                parts.append(days % 7 == torch.arange(7))
            elif part == "month":
                parts.append(_MONTH_BY_DAY[days % len(_MONTH_BY_DAY)] == torch.arange(12))
            else:
                cycles = seconds / seconds.new_tensor(_CALENDAR_CYCLES[part])
                angle = 2 * math.pi * (cycles - cycles.floor()).to(angle_dtype)
                parts += [angle.sin(), angle.cos()]
        return parts


def _resolve_seasonal_periods(settings: DataSettings, series: Series) -> list[Duration]:
    """Return `data.seasonal_periods` in ascending order, or those that suit the series' step."""
    step = series.get_step()
    if settings.seasonal_periods is None:
        return infer_seasonal_periods(step)
    periods = set()
    for value in settings.seasonal_periods:
        period = parse_duration(value)
        if period.unit == "count" and step.unit != "count":
            period = step.multiply(int(period.magnitude))
        if period.unit == "business_day" or period.mean_length < 2 * step.mean_length:
            raise InputError(
                f"data.seasonal_periods: {value!r} must span at least two steps of {step}, and "
                'business days need a unit, as in "1w"'
            )
        periods.add(period)
    return sorted(periods, key=lambda period: period.mean_length)


def _resolve_horizon(horizon: str | float, series: Series) -> tuple[Duration, list[int]]:
    """Return the `horizon_step` and the `steps` of the setting `horizon`."""
    first, last = map(series.resolve_duration, parse_horizon(horizon))
    if first == last:
        return first, [1]
    step = series.get_step()
    assert series.calendar is not None
    low, high = (round(series.calendar.count_steps(bound), 6) for bound in (first, last))
    if not 1 <= math.ceil(low) <= high <= MAX_STEPS:
        raise InputError(
            f"data.horizon = {horizon!r}: rows are most often {step} apart, and the range must "
            f"include a multiple of that and end within {MAX_STEPS:,} of them"
        )
    return step, list(range(math.ceil(low), math.floor(high) + 1))

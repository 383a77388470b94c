"""Prequential (forward) scores: each period is evaluated before any training on it."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from seasonfl.data.metrics import Metric
from seasonfl.results.estimates import (
    Estimate,
    average_non_missing,
    compute_estimate,
    compute_estimate_if_complete,
)
from seasonfl.results.fields import Count, Number, StoredRecord
from seasonfl.results.paired_intervals import estimate_paired_difference

ByPeriod = list[Number | None]
ReliabilityKey = Literal["rows", "probability_sums", "outcome_counts"]


def average_periods(
    values: ByPeriod | None, tuning_periods: int, weights: Sequence[int | None] | None = None
) -> float | None:
    """Return the mean of `values` after the first `tuning_periods`, or None if there is none."""
    values = values or []
    pairs = list(zip(values, weights or [1] * len(values), strict=False))[tuning_periods:]
    known_pairs = [(value, weight) for value, weight in pairs if value is not None and weight]
    return statistics.fmean(*zip(*known_pairs, strict=True)) if known_pairs else None


class PeriodScores(StoredRecord):
    """The scores of one run. Every list is by period, with None if no earlier training data exists.

    Fields that do not apply are None, and except for `clients` are not serialized.
    """

    scores: dict[str, ByPeriod]
    rows: list[Count] = Field(min_length=1)
    clients: dict[str, ByPeriod] | None = None
    """The main metric for each named client."""
    coverage: ByPeriod | None = None
    """The percentage of labels inside the 90% prediction interval."""
    interval_score: ByPeriod | None = None
    client_rows: dict[str, list[Count | None]] | None = None
    client_coverage: dict[str, ByPeriod] | None = None
    client_interval_score: dict[str, ByPeriod] | None = None
    step_coverage: dict[str, ByPeriod] | None = None
    class_offsets: list[list[Number] | None] | None = None
    """With a rare class: the offsets that were added to the outputs."""
    reliability: dict[ReliabilityKey, list[list[Number] | None]] | None = None
    """Sums for each bin of predicted probability."""
    step_scores: dict[str, ByPeriod] | None = None
    """The main metric for each step of a horizon range."""
    member_weights: dict[str, ByPeriod] | None = None
    """The weight of each member of an ensemble, averaged over the scored rows."""
    member_scores: dict[str, ByPeriod] | None = None
    """The main metric of each member of an ensemble."""
    sample_scores: ByPeriod | None = None
    """With many clients: the main metric on those that the `local` baseline samples."""

    def compute_mean(self, metric: Metric, tuning_periods: int = 0) -> float | None:
        """Return the mean of `metric` over the periods after the first `tuning_periods`."""
        return average_non_missing(self.scores.get(metric.name, [])[tuning_periods:])

    def compute_coverage(self, tuning_periods: int = 0) -> float | None:
        """Return the coverage of all rows of the periods after the first `tuning_periods`."""
        return average_periods(self.coverage, tuning_periods, self.rows)

    def truncate_periods(self, period_count: int) -> "PeriodScores":
        """Return a copy with only the first `period_count` periods."""
        return PeriodScores(**self._map_lists(lambda values: values[:period_count]))

    def _map_lists(self, function: Callable[[list], Any]) -> dict[str, Any]:
        """Return the fields, with `function` applied to each list over the periods."""

        def map_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: map_value(item) for key, item in value.items()}
            return None if value is None else function(value)

        return {key: map_value(getattr(self, key)) for key in PeriodScores.model_fields}

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        lengths: set[int] = set()
        self._map_lists(lambda values: lengths.add(len(values)))
        if len(lengths) > 1:
            raise ValueError(f"each list in scores and clients must have {len(self.rows)} entries")
        return self

    @model_serializer(mode="wrap")
    def _serialize_record(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = dump(self)
        return {
            key: value for key, value in values.items() if value is not None or key == "clients"
        }


class SeriesExample(StoredRecord):
    """The latest prequential forecasts of one series, with their 90% intervals."""

    client: str | None
    series: Count | None
    """The index of the series' `data.series` values."""
    is_date: bool
    time: list[Number]
    """The target times: UTC seconds if `is_date`. Months and business days count as their mean."""
    label: list[Number]
    forecast: list[Number]
    lower: list[Number]
    upper: list[Number]

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if len(set(map(len, (self.time, self.label, self.forecast, self.lower, self.upper)))) > 1:
            raise ValueError("time, label, forecast, lower and upper must have equal lengths")
        return self


class BaselineResult(StoredRecord):
    label: str
    runs: list[PeriodScores] = Field(min_length=1)
    """One run, or one run per seed for the `local` baseline."""
    arm: str | None = None
    """For `local`: the arm that was rerun without aggregation."""
    steps: Number | None = None
    sampled_clients: Count | None = None
    """For `local`: the number of clients that it trains and scores, if they are not all."""


@dataclass(frozen=True)
class ForwardScores:
    """The prequential scores of an arm or a baseline, over its seeds."""

    label: str
    runs: list[PeriodScores]
    seeds: list[int] | None
    """The seed of each run. None for a baseline that does not depend on the seed."""
    periods: list[str]
    target: list[Any]
    """The values that identify the prediction target and the evaluation rows."""
    score: Metric
    tuning_periods: int
    steps: float | None

    @cached_property
    def curves(self) -> np.ndarray:
        """The main metric by (seed, period), with NaN for a missing score."""
        missing_scores = [None] * len(self.periods)
        return np.array(
            [run.scores.get(self.score.name, missing_scores) for run in self.runs], float
        )

    @cached_property
    def evaluated_periods(self) -> list[int]:
        """The indices of the periods that have a score and were not used for tuning."""
        scored = np.flatnonzero(~np.isnan(self.curves).any(0))
        return scored[scored >= self.tuning_periods].tolist()

    @cached_property
    def mean(self) -> Estimate:
        return compute_estimate(
            [statistics.fmean(curve[self.evaluated_periods]) for curve in self.curves]
        )

    @cached_property
    def periods_worst_first(self) -> list[int]:
        """The evaluated periods, sorted from the worst mean over seeds to the best."""
        means = self.curves.mean(0)
        is_descending = not self.score.higher_is_better
        return sorted(
            self.evaluated_periods, key=lambda period: means[period], reverse=is_descending
        )

    def estimate_period_score(self, period: int) -> Estimate:
        return compute_estimate(self.curves[:, period].tolist())

    def estimate_mean(self, metric: Metric) -> Estimate | None:
        return compute_estimate_if_complete(
            run.compute_mean(metric, self.tuning_periods) for run in self.runs
        )

    def estimate_client_score(self, client: str) -> Estimate | None:
        return self._estimate_entry("clients", client)

    def estimate_client_coverage(self, client: str) -> Estimate | None:
        return self._estimate_entry("client_coverage", client, weights_field="client_rows")

    def estimate_step_score(self, step: str) -> Estimate | None:
        return self._estimate_entry("step_scores", step)

    def estimate_step_coverage(self, step: str) -> Estimate | None:
        return self._estimate_entry("step_coverage", step)

    def _estimate_entry(self, field: str, key: str, weights_field: str = "") -> Estimate | None:
        """Estimate the mean over periods of `key` in a dict field of `PeriodScores`."""

        def get_values(run: PeriodScores, name: str) -> list | None:
            return (getattr(run, name, None) or {}).get(key)

        return compute_estimate_if_complete(
            average_periods(
                get_values(run, field), self.tuning_periods, get_values(run, weights_field)
            )
            for run in self.runs
        )

    @cached_property
    def coverage(self) -> Estimate | None:
        return compute_estimate_if_complete(
            run.compute_coverage(self.tuning_periods) for run in self.runs
        )

    @cached_property
    def interval_score(self) -> Estimate | None:
        return compute_estimate_if_complete(
            average_periods(run.interval_score, self.tuning_periods) for run in self.runs
        )

    @cached_property
    def worst_period_coverage(self) -> Estimate | None:
        return min(self._estimate_periods("coverage"), key=attrgetter("mean"), default=None)

    @cached_property
    def worst_period_interval_score(self) -> Estimate | None:
        return max(self._estimate_periods("interval_score"), key=attrgetter("mean"), default=None)

    def _estimate_periods(self, field: str) -> list[Estimate]:
        """Estimate a list field of `PeriodScores` in each untuned period that has it."""
        by_seed = [(getattr(run, field) or [])[self.tuning_periods :] for run in self.runs]
        return list(filter(None, map(compute_estimate_if_complete, zip(*by_seed, strict=False))))

    def get_reliability(self) -> list[tuple[float, float, float]]:
        """Return each non-empty bin's mean probability, observed frequency and rows per seed."""
        sums = [
            [(run.reliability or {})[key][period] for key in get_args(ReliabilityKey)]
            for run in self.runs
            for period in self.evaluated_periods
            if run.reliability and run.reliability["rows"][period]
        ]
        return (
            [
                (probability_sum / row_count, outcome_count / row_count, row_count / len(self.runs))
                for row_count, probability_sum, outcome_count in np.array(sums).sum(0).T.tolist()
                if row_count
            ]
            if sums
            else []
        )

    def is_comparable(self, other: "ForwardScores") -> bool:
        """Return whether `other` was scored on the same rows."""
        return (
            self.target == other.target
            and self.periods == other.periods
            and self.evaluated_periods == other.evaluated_periods
            and self.runs[0].rows == other.runs[0].rows
        )

    def estimate_difference(self, other: "ForwardScores") -> Estimate | None:
        """Estimate the difference from `other`, paired by period and seed, or return None."""
        curves = self.curves
        other_curves = other.curves
        if self.seeds and other.seeds:
            _, indices, other_indices = np.intersect1d(self.seeds, other.seeds, return_indices=True)
            curves = curves[indices]
            other_curves = other_curves[other_indices]
        if not len(curves) or not self.is_comparable(other):
            return None
        return estimate_paired_difference((curves - other_curves)[:, self.evaluated_periods])

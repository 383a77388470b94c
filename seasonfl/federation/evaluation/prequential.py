"""The server's side of prequential evaluation, which sees only the sums of the clients' replies."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.federation.evaluation.forward import (
    CALIBRATION,
    PeriodReply,
    PeriodRequest,
    Statistics,
    has_client_scores,
)
from seasonfl.federation.evaluation.intervals import fit_intervals
from seasonfl.federation.evaluation.thresholds import OutputKind, fit_offsets
from seasonfl.federation.job import Job
from seasonfl.results.calibration import Calibration
from seasonfl.training.run_spec import RunSpec

_DISCOUNT = 0.85
"""The weight that a period keeps in the calibration for each later one."""
_MIN_MEMORY_ROWS = 300
"""Small periods are discounted less, so that the calibration rests on about this many rows."""
_WARM_UP_ROWS = 20
"""The number of a model's own errors that fully replace those from before it existed."""
_CLIENT_KEYS = ("clients", "client_rows", "client_coverage", "client_interval_score")


@dataclass
class PrequentialState:
    """One model's scores and calibration so far. Nothing in it depends on a later period."""

    periods: list[dict[str, Any]] = field(default_factory=list)
    """The record of each period, by key of `PeriodScores`."""
    train_label_count: int = 0
    calibration: Calibration = field(default_factory=Calibration)
    """The calibration for the next period, and after the last one for the saved model."""
    totals: Statistics = field(default_factory=dict)
    """The discounted sums that `calibration` is fitted to."""
    has_model_errors: bool = False

    def create_request(
        self, spec: RunSpec, period: int | None, output_kind: OutputKind = "decisions"
    ) -> PeriodRequest:
        is_scored = period is None or self.train_label_count > 0
        return PeriodRequest(period, is_scored, self.calibration, output_kind)

    def add_reply(self, spec: RunSpec, request: PeriodRequest, reply: PeriodReply) -> None:
        """Record the summed `reply` to `request`, and update the calibration."""
        self.train_label_count += int(reply.statistics["train_label_count"][0])
        if request.period is not None:
            self.periods.append(_build_period_record(spec, request, reply))
        new_sums = {
            name.removeprefix(CALIBRATION): sums
            for name, sums in reply.statistics.items()
            if name.startswith(CALIBRATION)
        }
        if new_sums and new_sums["row_count"][0]:
            self._update_calibration(spec, request, new_sums)

    def _update_calibration(
        self, spec: RunSpec, request: PeriodRequest, new_sums: Statistics
    ) -> None:
        row_count = new_sums["row_count"][0]
        discount = max(_DISCOUNT, 1 - row_count / _MIN_MEMORY_ROWS)
        if request.period is None:  # the same rows again
            discount = 0
        elif not spec.task.has_classes and request.is_scored and not self.has_model_errors:
            warm_up_count = self.totals["row_count"][0] if self.totals else 1
            discount = np.clip((_WARM_UP_ROWS - row_count) / warm_up_count, 0, 1)
            self.has_model_errors = True
            # These misses are of intervals that came from the errors being replaced.
            new_sums["hits_and_misses"] = np.zeros(2)
        self.totals = {
            name: discount * self.totals.get(name, 0.0) + sums for name, sums in new_sums.items()
        }
        if spec.task.has_classes:
            self.calibration = fit_offsets(self.totals, spec.metric, request.output_kind)
        else:
            self.calibration = fit_intervals(self.calibration, self.totals, new_sums)

    def build_record(self, job: Job) -> dict[str, Any]:
        """Return the fields of `PeriodScores`, each with a list over the periods."""
        record: dict[str, Any] = transpose_records(self.periods)
        names = job.data.clients
        for key in _CLIENT_KEYS:
            by_client = record.pop(key, None)
            if by_client and has_client_scores(len(names), len(self.periods) - 1):
                missing_values = [None] * len(self.periods)
                record[key] = {name: by_client.get(name, missing_values) for name in names}
        for key in record.keys() & {"step_scores", "step_coverage"}:
            record[key] = dict(zip(job.data.horizons, record[key].values(), strict=True))
        return record


def _build_period_record(
    spec: RunSpec, request: PeriodRequest, reply: PeriodReply
) -> dict[str, Any]:
    statistics = reply.statistics
    row_count = int(statistics["row_count"][0]) if request.is_scored else 0
    if not row_count:
        return {"scores": dict.fromkeys(spec.metrics), "rows": 0}
    record: dict[str, Any] = {"scores": score_statistics(spec, statistics), "rows": row_count}
    for client, values in reply.clients.items():
        for key, value in values.items():
            record.setdefault(key, {})[client] = value
    for key in statistics.keys() & {"coverage", "interval_score"}:
        record[key] = float(statistics[key][0] / row_count)
    if request.calibration and request.calibration.class_offsets:
        record["class_offsets"] = request.calibration.class_offsets
    if "reliability.bins" in statistics:
        keys = ("rows", "probability_sums", "outcome_counts")
        record["reliability"] = dict(
            zip(keys, statistics["reliability.bins"].tolist(), strict=True)
        )
    if "steps.scores" in statistics:
        scores = map(spec.metric.score_period_statistics, statistics["steps.scores"])
        record["step_scores"] = dict(enumerate(scores))
    if "steps.coverage" in statistics:
        record["step_coverage"] = {
            step: total / count if count else None
            for step, (total, count) in enumerate(statistics["steps.coverage"].tolist())
        }
    if "sample.scores" in statistics:
        record["sample_scores"] = spec.metric.score_period_statistics(statistics["sample.scores"])
    if "members.scores" in statistics:
        record |= _score_members(spec, statistics)
    return record


def score_statistics(spec: RunSpec, statistics: Statistics) -> dict[str, float | None]:
    """Return each metric of `spec` from the summed `statistics` of a scored period."""
    return {
        name: metric.score_period_statistics(statistics[name])
        for name, metric in spec.metrics.items()
    }


def _score_members(spec: RunSpec, statistics: Statistics) -> dict[str, Any]:
    names = create_algorithm(spec.settings, spec.method).get_member_names(spec)
    weights = statistics["members.weights"] / statistics["row_count"]
    scores = map(spec.metric.score_period_statistics, statistics["members.scores"])
    return {
        "member_weights": dict(zip(names, weights.tolist(), strict=True)),
        "member_scores": dict(zip(names, scores, strict=True)),
    }


def transpose_records(records: list[Any]) -> Any:
    """Convert a list of nested dicts to nested dicts of lists, with None for a missing value."""
    if not any(isinstance(record, dict) for record in records):
        return records
    records = [record or {} for record in records]
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: transpose_records([record.get(key) for record in records]) for key in keys}

"""The client's side of prequential evaluation: each period is scored before any training on it.

A reply holds sums, so the simulator scores all clients at once and real sites add theirs.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from seasonfl.data.agreement import count_min_examples
from seasonfl.data.dataset import Rows
from seasonfl.data.drift.selection import split_by_key
from seasonfl.data.metrics import Metric
from seasonfl.federation.evaluation.example_series import ExampleSeries
from seasonfl.federation.evaluation.intervals import (
    LEVEL,
    Arrays,
    describe_errors,
    score_intervals,
    sum_errors,
)
from seasonfl.federation.evaluation.predictor import Predictor, SplitName
from seasonfl.federation.evaluation.thresholds import OutputKind, sum_decisions, sum_reliability
from seasonfl.federation.job import Job
from seasonfl.results.calibration import Calibration, ScaleInputs
from seasonfl.training.run_spec import RunSpec

MAX_CLIENT_SCORES = 50_000
CALIBRATION = "calibration."
"""The prefix of the statistics that update the calibration."""

Statistics = Arrays
"""Arrays that add over disjoint sets of clients."""
PendingRows = Arrays
"""The columns of the scored rows that a client has not yet reported for calibration."""


class PeriodRequest(NamedTuple):
    period: int | None
    """The index of the period, or None for the held-out rows of data without forward scores."""
    is_scored: bool
    """False until some earlier period has had training labels."""
    calibration: Calibration | None
    """The intervals or offsets to score with. None asks for the scores alone."""
    output_kind: OutputKind = "decisions"


class PeriodReply(NamedTuple):
    statistics: Statistics
    """The keys and shapes depend on the spec and the request, and never on the rows."""
    clients: dict[str, dict[str, float | None]]
    """For each named client with rows, its values by key of `PeriodScores`. Empty if secure."""


class PeriodRows(NamedTuple):
    """The indices of one period's training rows and test rows."""

    train: np.ndarray
    test: np.ndarray


class PeriodScorer:
    """Answers a `PeriodRequest` from the rows of `job`: all clients', or one real site's."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def get_rows(self, period: int | None) -> PeriodRows:
        if period is None:
            return PeriodRows(np.zeros(0, int), np.arange(len(self.job.data.test)))
        train, test = self._rows_by_period
        rows = PeriodRows(train[period], test[period])
        if self.job.spec.uses_client_sample:
            is_train, is_test = self._find_sampled_rows(period, rows)
            return PeriodRows(rows.train[is_train], rows.test[is_test])
        return rows

    def predict_period(self, request: PeriodRequest, predictor: Predictor) -> np.ndarray | None:
        """Predict the training rows and then the test rows of a period, if it is scored."""
        if not request.is_scored:
            return None
        spec = self.job.spec
        if request.period is None and not spec.task.has_classes:
            return predictor.predict_round(spec.schedule.round_count)[1]  # under any input drift
        splits = self._list_splits(self.get_rows(request.period))
        return np.concatenate([predictor.predict_samples(*split) for split in splits])

    def predict_train_rows(
        self, period: int, predictor: Predictor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels and the calibrated predictions of the training rows of `period`."""
        rows = self.get_rows(period)
        predictions = predictor.predict_samples(*self._list_splits(rows)[0])
        return self.job.data.train.y[rows.train], predictor.calibration.add_offsets(predictions)

    def score_model(
        self,
        request: PeriodRequest,
        predictor: Predictor,
        pending: PendingRows,
        examples: ExampleSeries | None = None,
    ) -> PeriodReply:
        """Return `score_period` for the model of `predictor`, with the sums of any members."""
        reply = self.score_period(
            request, self.predict_period(request, predictor), pending, examples
        )
        spec = self.job.spec
        if "row_count" in reply.statistics and self.job.algorithm.get_member_names(spec):
            rows = self.get_rows(request.period)
            labels = self._get_column(rows, "y")
            results = [predictor.predict_members(*split) for split in self._list_splits(rows)]
            predictions, weights = map(np.concatenate, zip(*results, strict=True))
            add_offsets = (request.calibration or Calibration()).add_offsets
            reply.statistics["members.weights"] = weights.sum(0)
            reply.statistics["members.scores"] = np.stack(
                [
                    self._compute_statistics(spec.metric, labels, add_offsets(member_predictions))
                    for member_predictions in predictions.swapaxes(0, 1)
                ]
            )
        return reply

    def score_sample(self, request: PeriodRequest, predictor: Predictor) -> np.ndarray:
        """Return the main metric's statistics on the rows of `Job.get_client_sample`."""
        predictions = self.predict_period(request, predictor)
        assert request.period is not None and predictions is not None
        rows = self.get_rows(request.period)
        is_sampled = np.concatenate(self._find_sampled_rows(request.period, rows))
        labels = self._get_column(rows, "y")[is_sampled]
        decisions = (request.calibration or Calibration()).add_offsets(predictions[is_sampled])
        return self._compute_statistics(self.job.spec.metric, labels, decisions)

    def _find_sampled_rows(self, period: int, rows: PeriodRows) -> list[np.ndarray]:
        """Return for each split of `rows` the mask of the sampled clients' rows."""
        sample = self.job.get_client_sample(period)
        return [np.isin(clients, sample) for *_, clients in self._list_splits(rows)]

    def score_period(
        self,
        request: PeriodRequest,
        predictions: np.ndarray | None,
        pending: PendingRows,
        examples: ExampleSeries | None = None,
    ) -> PeriodReply:
        """Return the sums for `predictions` of `get_rows`, and update `pending` and `examples`.

        `predictions` is ignored unless `request.is_scored`.
        """
        rows = self.get_rows(request.period)
        predictions = predictions if request.is_scored else None
        statistics = {"train_label_count": np.array([self._count_train_labels(request.period)])}
        calibration_sums: Statistics = {}
        interval_scores: Arrays = {}
        if request.calibration and not self.job.spec.task.has_classes:
            calibration_sums, interval_scores = self._calibrate_intervals(
                request, rows, predictions, pending, examples
            )
        elif request.calibration and needs_threshold(self.job.spec, request.output_kind):
            calibration_sums = self._calibrate_threshold(request, rows, predictions, pending)
        statistics |= {CALIBRATION + name: sums for name, sums in calibration_sums.items()}
        if predictions is None or request.period is None:
            return PeriodReply(statistics, {})

        spec = self.job.spec
        labels = self._get_column(rows, "y")
        decisions = (request.calibration or Calibration()).add_offsets(predictions)
        statistics["row_count"] = np.array([len(labels)])
        for name, metric in spec.metrics.items():
            statistics[name] = self._compute_statistics(metric, labels, decisions)
        statistics |= {name: values.sum(keepdims=True) for name, values in interval_scores.items()}
        if spec.task.has_classes and request.output_kind != "decisions":
            statistics["reliability.bins"] = sum_reliability(
                labels, predictions, request.output_kind
            )
        if horizons := self.job.data.horizons:
            steps = self._get_column(rows, "horizon")
            groups = split_by_key(np.arange(len(labels)), steps, len(horizons))
            statistics["steps.scores"] = np.stack(
                [self._compute_statistics(spec.metric, labels[i], decisions[i]) for i in groups]
            )
            if interval_scores:
                coverage = interval_scores["coverage"]
                sums = [[coverage[indices].sum(), len(indices)] for indices in groups]
                statistics["steps.coverage"] = np.array(sums, float)
        clients = self._score_clients(request.period, rows, decisions, interval_scores)
        return PeriodReply(statistics, clients)

    def _calibrate_intervals(
        self,
        request: PeriodRequest,
        rows: PeriodRows,
        predictions: np.ndarray | None,
        pending: PendingRows,
        examples: ExampleSeries | None,
    ) -> tuple[Statistics, Arrays]:
        """Return the sums of the errors that may be reported, and each row's interval scores.

        Until there is a model, the errors are those of the last value or of the labels' center.
        """
        spec = self.job.spec
        data = self.job.data
        calibration = request.calibration
        assert calibration is not None
        last_round = spec.schedule.round_count
        if request.period is not None:
            last_round = spec.schedule.get_first_round(request.period) - 1
        task = spec.get_rescaling(last_round).task
        labels = self._get_column(rows, "y")
        last_values = None if data.train.present is None else self._get_column(rows, "present")
        x = torch.cat([data.train.x[rows.train], data.test.x[rows.test]])
        if predictions is None:
            predictions = task.compute_predictions(np.zeros((len(labels), 1)), last_values)
        elif pending:
            pending |= _select_rows(pending, pending["is_scored"])
        forecasts = predictions[:, 0]
        scores: Arrays = {}
        if request.is_scored and request.period is not None and calibration.has_intervals:
            lower, upper = calibration.compute_bounds(forecasts, x, last_values, task, LEVEL)
            scores = score_intervals(labels, lower, upper)
            if examples and last_values is not None and len(labels):
                columns = {"label": labels, "forecast": forecasts, "lower": lower, "upper": upper}
                self._add_examples(examples, rows, columns)
        inputs = ScaleInputs.from_rows(forecasts, x, last_values, task)
        columns = describe_errors(labels - forecasts, inputs, scores.get("coverage"))
        return sum_errors(self._release_rows(request, rows, columns, pending), calibration), scores

    def _calibrate_threshold(
        self,
        request: PeriodRequest,
        rows: PeriodRows,
        predictions: np.ndarray | None,
        pending: PendingRows,
    ) -> Statistics:
        assert request.calibration is not None
        labels = self._get_column(rows, "y")
        if predictions is None:
            predictions = np.full((len(labels), self.job.spec.task.output_size), np.nan)
        columns = {"labels": labels, "outputs": predictions}
        released_rows = self._release_rows(request, rows, columns, pending)
        return sum_decisions(released_rows, request.calibration, request.output_kind)

    def _release_rows(
        self, request: PeriodRequest, rows: PeriodRows, columns: Arrays, pending: PendingRows
    ) -> Arrays:
        """Add `columns` to `pending`, and remove and return the rows that may be reported.

        A row waits until its label is known, and until its client has enough such rows.
        """
        job = self.job
        clients = np.concatenate([clients for *_, clients in self._list_splits(rows)])
        label_periods = np.zeros(len(clients), int)
        if request.period is None:
            pending = {}
        else:
            label_periods = self._get_column(rows, "training_period")
        columns = columns | {
            "client": clients,
            "label_period": label_periods,
            "is_scored": np.full(len(clients), request.is_scored),
        }
        if pending:
            columns = {name: np.concatenate([pending[name], columns[name]]) for name in columns}
        is_known = columns["label_period"] <= (request.period or 0)
        known_counts = np.bincount(columns["client"], is_known)[columns["client"]]
        min_count = count_min_examples(job.data, job.spec.settings.data)
        is_released = is_known & (known_counts >= min_count)
        pending |= _select_rows(columns, ~is_released)
        return _select_rows(columns, is_released)

    def _add_examples(self, examples: ExampleSeries, rows: PeriodRows, columns: Arrays) -> None:
        train = self.job.data.train
        row_count = len(columns["label"])

        def get_codes(name: str, default: int) -> np.ndarray:
            is_absent = getattr(train, name) is None
            return np.full(row_count, default) if is_absent else self._get_column(rows, name)

        keys = np.stack([get_codes(name, -1) for name in ("client", "series", "group")], 1)
        times = self._get_column(rows, "period" if train.time is None else "time")
        examples.add_period(
            self.job.data, keys, columns | {"time": times, "step": get_codes("horizon", 0)}
        )

    def _compute_statistics(
        self, metric: Metric, labels: np.ndarray, predictions: np.ndarray
    ) -> np.ndarray:
        if metric.needs_centering:
            center = self.job.spec.task.compute_predictions(np.zeros((1, 1)), None).item()
            return metric.compute_period_statistics(labels - center, predictions - center)
        return metric.compute_period_statistics(labels, predictions)

    def _score_clients(
        self, period: int, rows: PeriodRows, decisions: np.ndarray, interval_scores: Arrays
    ) -> dict[str, dict[str, float | None]]:
        data = self.job.data
        client_count = len(data.clients)
        if data.train.client is None or not has_client_scores(client_count, period):
            return {}
        unnamed = np.full(len(rows.test), client_count)
        test_clients = unnamed if data.test.client is None else data.test.client[rows.test]
        clients = np.concatenate([data.train.client[rows.train], test_clients])
        labels = self._get_column(rows, "y")
        row_counts = np.bincount(clients, minlength=client_count)[:client_count]
        metric = self.job.spec.metric
        columns = {"clients": metric.compute_group_scores(clients, client_count, labels, decisions)}
        for name, values in interval_scores.items():
            sums = np.bincount(clients, values, client_count)[:client_count]
            columns[f"client_{name}"] = (sums / row_counts.clip(min=1)).tolist()
            columns["client_rows"] = row_counts.tolist()
        return {
            data.clients[client]: {key: values[client] for key, values in columns.items()}
            for client in np.flatnonzero(row_counts).tolist()
        }

    def _get_column(self, rows: PeriodRows, name: str) -> np.ndarray:
        """Return the field `name` of the training rows and then of the test rows."""
        data = self.job.data
        train_values = getattr(data.train, name)[rows.train]
        if not len(rows.test):
            return np.asarray(train_values)
        return np.concatenate([train_values, getattr(data.test, name)[rows.test]])

    def _list_splits(self, rows: PeriodRows) -> list[tuple[SplitName, np.ndarray, np.ndarray]]:
        """Return the name, the row indices and their clients for each split."""
        return [
            ("train", rows.train, self._train_clients[rows.train]),
            ("test", rows.test, self.job.test_clients[rows.test]),
        ]

    def _count_train_labels(self, period: int | None) -> int:
        training_period = self.job.data.train.training_period
        return 0 if training_period is None else int((training_period == period).sum())

    @cached_property
    def _rows_by_period(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        data = self.job.data
        period_count = len(data.periods)
        return _group_by_period(data.train, period_count), _group_by_period(data.test, period_count)

    @cached_property
    def _train_clients(self) -> np.ndarray:
        train = self.job.data.train
        round_robin = np.arange(len(train)) % self.job.split.client_count
        clients = round_robin if train.client is None else train.client.copy()
        for phase_partition in self.job.split.partitions:
            clients[phase_partition.rows % len(train)] = phase_partition.client_indices
        return clients


def has_forward_scores(job: Job) -> bool:
    """Return whether prequential evaluation applies to `job` and privacy allows it."""
    spec = job.spec
    is_chronological = not spec.control.mixes_phases and len(spec.schedule.phases) > 1
    has_periods = job.data.train.period is not None
    return is_chronological and has_periods and spec.privacy.is_publishable("forward")


def has_client_scores(client_count: int, period: int) -> bool:
    """Return whether the scores by client up to `period` are few enough to record."""
    return client_count * (period + 1) <= MAX_CLIENT_SCORES


def needs_threshold(spec: RunSpec, output_kind: OutputKind) -> bool:
    """Return whether the model gets decision offsets if a class is rare."""
    has_scores = spec.task.has_classes and output_kind != "decisions"
    return has_scores and spec.metric.threshold_objective is not None


def _select_rows(columns: Arrays, mask: np.ndarray) -> Arrays:
    return {name: values[mask] for name, values in columns.items()}


def _group_by_period(rows: Rows, period_count: int) -> list[np.ndarray]:
    if rows.period is None:  # a separate test set without timestamps
        return [np.zeros(0, int)] * period_count
    return split_by_key(np.arange(len(rows)), rows.period, period_count)

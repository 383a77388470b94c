"""Digests of all that a run depends on up to each period, which later rows do not change."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from seasonfl.data.dataset import Dataset, Rows
from seasonfl.data.drift.selection import split_by_key
from seasonfl.federation.evaluation.forward import MAX_CLIENT_SCORES
from seasonfl.federation.job import Job
from seasonfl.runner.planning.cache_key import compute_settings_digest
from seasonfl.settings.schema import Settings
from seasonfl.utils.files import compute_digest


class PeriodDigests(NamedTuple):
    """Hash chains with one entry for each period. Entry p covers the periods up to p."""

    training: list[str]
    """The inputs of the server's and the clients' state."""
    evaluation: list[str]
    """The inputs of the scores, which include those of `training`."""


_row_digest_cache: dict[str, PeriodDigests] = {}


def compute_period_digests(job: Job) -> PeriodDigests:
    """Compute the digests of `job`, whose stages must be its table's periods in order."""
    spec = job.spec
    period_count = len(spec.schedule.order)
    rows = compute_row_digests(job.data)
    training = chain_digests(
        _digest_initial_state(job),
        ((rows.training[period], *_describe_period(job, period)) for period in range(period_count)),
    )
    whole_run = None if has_stable_scores(job) else [job.data.digest, period_count]
    scored = chain_digests(whole_run, zip(rows.evaluation, _digest_assignments(job), strict=False))
    # A learning curve shows the score on the next period.
    next_scored = [*scored[1:period_count], scored[period_count - 1] + "last"]
    return PeriodDigests(training, list(map(compute_digest, training, next_scored)))


def has_stable_scores(job: Job) -> bool:
    """Return whether a round's scores are independent of the periods after the next.

    A test set is scored whole, and the limit on the clients' scores counts all periods.
    """
    client_score_count = job.split.client_count * len(job.spec.schedule.order)
    return not len(job.data.test) and client_score_count <= MAX_CLIENT_SCORES


def compute_row_digests(data: Dataset) -> PeriodDigests:
    """Compute the chains over the rows that are trained on, and scored, up to each period."""
    if data.digest not in _row_digest_cache:
        _row_digest_cache[data.digest] = _digest_rows(data)
    return _row_digest_cache[data.digest]


def get_fixed_settings(job: Job) -> Settings:
    """Return the settings of `job` without those that list the data's periods and clients."""
    settings = job.spec.settings.model_copy(update={"phases": None})
    return settings.replace_values("federation", clients=1) if job.data.clients else settings


def chain_digests(initial: Any, periods: Iterable[Iterable[Any]]) -> list[str]:
    """Return the digest of `initial` and of the parts of `periods` up to each period."""
    digests = (compute_digest(*parts) for parts in periods)
    return list(accumulate(digests, compute_digest, initial=compute_digest(initial)))[1:]


def _digest_rows(data: Dataset) -> PeriodDigests:
    size = len(data.periods) + 1
    trained: list[list[str]] = [[] for _ in range(size)]
    scored: list[list[str]] = [[] for _ in range(size)]
    for period, training_period, ids in _group_rows(data.train, size):
        digest = _digest_group(data, data.train, ids) + compute_digest(ids.data)
        trained[training_period].append(digest)
        scored[period].append(digest)
    for period, _, ids in _group_rows(data.test, size):
        scored[period].append(_digest_group(data, data.test, ids))
    names = [data.classes, data.horizons, list(data.columns.items())]
    layout = [data.input_shape, data.task, data.numeric_count, names]
    return PeriodDigests(
        chain_digests(layout, zip(data.periods, trained, strict=False)),
        chain_digests(layout, zip(data.periods, scored, strict=False)),
    )


def _group_rows(rows: Rows, size: int) -> list[tuple[int, int, np.ndarray]]:
    """Group the indices of `rows` by period and training period, which are below `size`."""
    if rows.period is None or rows.training_period is None:
        return []
    keys, codes = np.unique(rows.period * size + rows.training_period, return_inverse=True)
    groups = split_by_key(np.arange(len(rows)), codes, len(keys))
    return list(zip((keys // size).tolist(), (keys % size).tolist(), groups, strict=False))


def _digest_group(data: Dataset, rows: Rows, ids: np.ndarray) -> str:
    group = rows.select_rows(ids)
    clients = [] if group.client is None else np.unique(group.client).tolist()
    arrays = (None if x is None else np.ascontiguousarray(x).data for x in vars(group).values())
    return compute_digest([data.clients[index : index + 1] for index in clients], *arrays)


def _digest_initial_state(job: Job) -> str:
    spec = job.spec
    is_scaled = np.greater(spec.scaling.std or [], 0)
    # A column's initial weights depend on the round in which it begins to vary.
    first_rounds: dict[int, int] = {}
    for step in spec.rescalings if job.algorithm.traits.has_network else ():
        for column in np.flatnonzero(np.greater(step.scaling.std or [], 0) > is_scaled).tolist():
            first_rounds.setdefault(column, step.round)
    # The noise is calibrated to the whole run and to all its clients.
    noise = None
    if spec.settings.privacy.enabled:
        noise = [getattr(spec.privacy, "noise_multiplier", None), job.split.client_count]
    settings_digest = compute_settings_digest(spec, get_fixed_settings(job))
    sampling = [job.has_client_sample, spec.uses_client_sample]
    return compute_digest(settings_digest, spec.seed, first_rounds, noise, sampling)


def _describe_period(job: Job, period: int) -> list[Any]:
    """List what training reads in `period`, apart from the rows' values."""
    spec = job.spec
    rounds = range(spec.schedule.get_first_round(period), spec.schedule.ends[period] + 1)
    partition = job.split.partitions[period]
    return [
        partition.rows.data,
        partition.client_indices.data,
        job.count_joined_clients(rounds[0]),
        [spec.get_learning_rate(number) for number in rounds],
        repr(spec.get_rescaling(rounds[-1])),
        # An unscored run may skip a fit that a later one replaces.
        not job.is_scored and rounds[-1] == spec.schedule.round_count,
    ]


def _digest_assignments(job: Job) -> list[list[str]]:
    """Digest by period the client that scores each row, if the data does not name it."""
    train = job.data.train
    if train.client is not None or train.period is None:
        return [[] for _ in job.data.periods]
    clients = np.full(len(train), -1)
    for partition in job.split.partitions:
        clients[partition.rows] = partition.client_indices
    by_period = split_by_key(clients, train.period, len(job.data.periods))
    return [[compute_digest(part.data)] for part in by_period]

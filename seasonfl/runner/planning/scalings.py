"""The scaling of each stage, estimated from sums over the training rows up to that stage.

All stages share each exchange, so their number does not grow with the number of periods.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import torch

from seasonfl.data import moments
from seasonfl.data.agreement import MIN_ROWS, count_min_examples, get_peers
from seasonfl.data.dataset import Dataset, Rows
from seasonfl.data.drift import keyed_random
from seasonfl.data.drift.selection import split_by_key
from seasonfl.data.drift.split import Split
from seasonfl.data.scaling import Scaling
from seasonfl.data.tasks import Task, get_task_class
from seasonfl.data.tasks.regression import Regression
from seasonfl.settings.data import DataSettings
from seasonfl.training.run_spec import Rescaling, RunSpec
from seasonfl.utils.files import compute_digest
from seasonfl.utils.lru_cache import LRUCache
from seasonfl.utils.randomness import create_generator

_MAX_ERROR = 3.0
"""A scale changes when it is off by this factor, or its center by this many spreads."""
_MAX_SLOPE = 4.0
_MIN_GROWTH = 1.2
"""Columns that have a scale are estimated again when the row count has grown by this factor."""
_SAMPLE_SIZE = 4096
_MIN_SAMPLED_GROUPS = 5
_MAX_MASKED_CLIENTS = 20
"""In a stage with more clients, the simulator pools their rows and does not mask them."""
_POOLED = -1
_DECILE_LEVELS = np.arange(1, 10) / 10

Blocks = dict[int, np.ndarray]
"""One stage's new rows by client, or under the key `_POOLED`."""

_STEP_CACHE: LRUCache[str, list[Rescaling]] = LRUCache()
"""The arms and seeds of time-stamped data have the same rows in each stage."""


def estimate_task(data: Dataset, settings: DataSettings) -> Task:
    """Create the task of named clients. A regression's deciles come from sums."""
    train = data.train
    if data.task != Regression.name:
        return get_task_class(data.task).from_data(data, train)
    peers = get_peers()
    names = data.periods or [""]
    period = np.zeros(len(train), int) if train.training_period is None else train.training_period
    rows_by_period = split_by_key(np.arange(len(train)), period, len(names))[: len(names)]
    min_rows = count_min_examples(data, settings)
    blocks = list(_iterate_blocks(rows_by_period, train.client, min_rows))
    totals = peers.sum_by_phase("labels", names, lambda index: _count_rows(blocks[index]))
    first = int(np.argmax(np.ravel(totals) > 0))
    labels = train.y[:, None].astype(np.float64)
    parts = [_mask_block(labels[rows], client, min_rows) for client, rows in blocks[first].items()]
    values = np.concatenate([labels[:0], *parts])

    def sum_over_clients(pass_numbers: count, function: Callable, bounds: np.ndarray) -> np.ndarray:
        name = f"deciles {next(pass_numbers)}"
        return get_peers().sum_by_phase(name, [names[first]], lambda _: function(values, bounds))[0]

    deciles = peers.run_step(
        lambda: moments.estimate_quantiles(partial(sum_over_clients, count()), _DECILE_LEVELS)
    )
    task = Regression.from_data(data, Rows(torch.zeros(len(deciles), 0), deciles))
    return replace(task, deciles=deciles.tolist())


def add_scalings(spec: RunSpec, data: Dataset, split: Split, scope: str = "") -> RunSpec:
    """Return `spec` with its initial scaling and task, and with their later changes.

    `scope` prefixes the phases' names in sums, if a run assigns other rows to the same phases.
    """
    if not data.is_table:
        return spec
    width = data.input_shape[0]
    if not spec.privacy.pools_rows:  # statistics of clients' rows would bypass the accountant
        return replace(spec, scaling=_estimate_public_scaling(data))
    order = spec.schedule.order
    # Stages that repeat a phase have no new rows.
    stage_rows = [
        np.sort(split.partitions[phase].rows % max(len(data.train), 1))
        for stage, phase in enumerate(order[: len(set(order))])
        if not stage or spec.control.should_train(stage)
    ]

    def estimate_steps() -> list[Rescaling]:
        sums = _StageSums(spec, data, stage_rows, scope)
        return get_peers().run_step(lambda: _estimate_steps(spec, sums, width))

    if get_peers().has_all_rows:
        arrays = (rows.data for rows in stage_rows)
        key = compute_digest(data.digest, repr(spec.task), spec.schedule.ends, *arrays)
        steps = _STEP_CACHE.get_or_create(key, estimate_steps)
    else:
        steps = estimate_steps()
    return replace(spec, scaling=steps[0].scaling, task=steps[0].task, rescalings=tuple(steps[1:]))


def _estimate_public_scaling(data: Dataset) -> Scaling:
    """Standardize the numeric inputs by the public test set's earliest period."""
    test = data.test
    values = test.x.numpy()[:, : data.numeric_count].astype(np.float64)
    if test.period is not None:
        values = values[test.period == test.period.min()]
    estimate = moments.estimate_moments(
        lambda function, *arguments: function(values, *arguments), values.shape[1]
    )
    padding = (0, data.input_shape[0] - values.shape[1])
    spread = np.pad(estimate.standard_deviation, padding)
    return Scaling(np.pad(estimate.center, padding).tolist(), np.where(spread, spread, 1).tolist())


def _estimate_steps(spec: RunSpec, sums: "_StageSums", width: int) -> list[Rescaling]:
    """Return the initial scaling and task, and each later change."""
    input_count = sums.numeric_count
    estimates = sums.estimate_moments()
    is_seen = sums.find_seen_indicators()
    has_negative_labels = sums.find_negative_labels()
    center = np.zeros(sums.column_count)
    spread = np.zeros(sums.column_count)
    scaling = Scaling([0.0] * width, [0.0] * width)
    task = spec.task
    steps: dict[int, Rescaling] = {}
    previous_scalings = {}
    for stage in range(min(estimates, default=len(is_seen)), len(is_seen)):
        if stage in estimates:
            center, spread = _update_scales(center, spread, estimates[stage], input_count)
        new_scaling = Scaling(
            np.r_[center[:input_count], np.zeros(width - input_count)].tolist(),
            np.r_[spread[:input_count], is_seen[stage]].tolist(),
        )
        new_task = task
        if isinstance(task, Regression) and sums.column_count > input_count:
            new_task = task.replace_scale(
                center[input_count:], spread[input_count:], not has_negative_labels[stage]
            )
        if not steps or (new_scaling, new_task) != (scaling, task):
            first_round = spec.schedule.get_first_round(stage)
            steps[stage] = Rescaling(
                first_round, new_scaling, new_task, [1.0] * width, [0.0] * width
            )
            previous_scalings[stage] = scaling
        scaling = new_scaling
        task = new_task
    if not steps:
        return [Rescaling(1, scaling, task, [], [])]
    first_step = steps.pop(min(steps))
    return [first_step, *sums.fit_input_maps(steps, previous_scalings)]


def _update_scales(
    center: np.ndarray, spread: np.ndarray, estimate: moments.Moments, input_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Replace each scale that is missing (a `spread` of 0), or off by more than `_MAX_ERROR`."""
    is_label = np.arange(len(center)) >= input_count
    new_spread = np.where(is_label, estimate.absolute_deviation, estimate.standard_deviation)
    is_outdated = np.maximum(new_spread, spread) > _MAX_ERROR * np.minimum(new_spread, spread)
    is_outdated |= np.abs(estimate.center - center) > _MAX_ERROR * new_spread
    should_update = (spread == 0) | (is_outdated & (new_spread > 0))
    should_update &= is_label | (estimate.value_count >= MIN_ROWS)
    new_center = np.where(should_update, estimate.center, center)
    return new_center, np.where(should_update, new_spread, spread)


class _StageSums:
    """Sums over all sites, by stage. The columns are the numeric inputs, then the label's."""

    def __init__(
        self, spec: RunSpec, data: Dataset, stage_rows: list[np.ndarray], scope: str
    ) -> None:
        train = data.train
        phases = spec.schedule.order[: len(stage_rows)]
        self._data = data
        self._names = [scope + spec.schedule.phases[phase].name for phase in phases]
        self._min_rows = count_min_examples(data, spec.settings.data)
        self._blocks = list(_iterate_blocks(stage_rows, train.client, self._min_rows))
        self.numeric_count = train.x.shape[1] if data.numeric_count is None else data.numeric_count
        self._inputs = train.x.numpy()[:, : self.numeric_count]
        self._labels = np.zeros((len(train), 0))
        if isinstance(spec.task, Regression) and (data.periods or data.clients):
            self._labels = spec.task.get_scale_columns(train)
        self.column_count = self.numeric_count + self._labels.shape[1]
        row_counts = self._sum_stages("rows", lambda stage: _count_rows(self._blocks[stage]))
        self._row_totals = np.cumsum(row_counts)
        self._rates = _SAMPLE_SIZE / np.maximum(self._row_totals, 1)
        self._draw_samples()

    def estimate_moments(self) -> dict[int, moments.Moments]:
        """Return the moments of the rows so far, for each stage that may change a scale."""
        stages = self._select_stages()
        if not stages:
            return {}
        pass_numbers = count()
        sample_rows = {stage: self._select_sample(stage, stage) for stage in stages}

        def sum_over_clients(function: Callable, *arguments: np.ndarray) -> np.ndarray:
            def compute_sum(stage: int) -> np.ndarray:
                stage_arguments = (argument[stages.index(stage)] for argument in arguments)
                return function(self._values[sample_rows[stage]], *stage_arguments)

            totals = self._sum_stages(f"moments {next(pass_numbers)}", compute_sum, stages)
            return np.stack(totals, axis=1)

        estimate = moments.estimate_moments(sum_over_clients, (len(stages), self.column_count))
        return dict(
            zip(stages, map(moments.Moments._make, zip(*estimate, strict=True)), strict=True)
        )

    def find_seen_indicators(self) -> np.ndarray:
        """Return a (stages, columns) mask of the inputs after the numeric ones that are in use."""
        data = self._data
        layout = compute_digest(list(data.columns.items()), data.classes)[:8]
        return self._find_frequent(
            f"categories {layout}", data.train.x.numpy()[:, self.numeric_count :]
        )

    def find_negative_labels(self) -> np.ndarray:
        """Return for each stage whether negative labels have occurred."""
        if not self._labels.shape[1]:
            return np.zeros(len(self._names), bool)
        return self._find_frequent("negative labels", self._labels[:, :1] < 0)[:, 0]

    def fit_input_maps(
        self, steps: dict[int, Rescaling], previous_scalings: dict[int, Scaling]
    ) -> tuple[Rescaling, ...]:
        """Return `steps` with the affine maps from their inputs to those of `previous_scalings`."""
        input_count = self.numeric_count
        parameters = {
            stage: [
                np.array([scaling.mean, scaling.std])[:, :input_count]
                for scaling in (step.scaling, previous_scalings[stage])
            ]
            for stage, step in steps.items()
        }

        def sum_terms(stage: int) -> np.ndarray:
            x = torch.from_numpy(self._values[self._select_sample(stage - 1, stage), :input_count])
            new, old = (Scaling(*pair.tolist())(x).double().numpy() for pair in parameters[stage])
            return moments.sum_affine_terms(new, old)

        stages = [stage for stage in steps if np.not_equal(*parameters[stage]).any()]
        steps = dict(steps)
        for stage, totals in zip(stages, self._sum_stages("map", sum_terms, stages), strict=True):
            step = steps[stage]
            slope, intercept = moments.fit_affine_map(totals, _MAX_SLOPE)
            is_unchanged = np.equal(*parameters[stage]).all(0)
            steps[stage] = replace(
                step,
                slope=np.where(is_unchanged, 1, slope).tolist() + step.slope[input_count:],
                intercept=np.where(is_unchanged, 0, intercept).tolist()
                + step.intercept[input_count:],
            )
        return tuple(steps.values())

    def _sum_stages(
        self, name: str, compute: Callable[[int], np.ndarray], stages: list[int] | None = None
    ) -> list[np.ndarray]:
        selected = list(range(len(self._names))) if stages is None else stages
        names = [self._names[stage] for stage in selected]
        return get_peers().sum_by_phase(name, names, lambda index: compute(selected[index]))

    def _draw_samples(self) -> None:
        """Sample and mask each block once. A later stage thins the sample by each row's draw."""
        keys = keyed_random.compute_row_keys(self._data)
        draws = keyed_random.draw_uniform(create_generator(0, "scaling"), len(self._inputs), keys)
        values = [np.zeros((0, self.column_count))]
        sample_draws = [np.zeros(0)]
        self._starts = [0]
        for blocks, rate in zip(self._blocks, self._rates, strict=True):
            size = 0
            for client, rows in blocks.items():
                sample, sample_draw = self._sample_block(rows[np.argsort(draws[rows])], draws, rate)
                values.append(_mask_block(sample, client, self._min_rows))
                sample_draws.append(sample_draw)
                size += len(sample)
            self._starts.append(self._starts[-1] + size)
        self._values = np.concatenate(values)
        self._draws = np.concatenate(sample_draws)

    def _sample_block(
        self, rows: np.ndarray, draws: np.ndarray, rate: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the draws of a sample of `rows`, which are in order of `draws`."""
        row_draws = draws[rows]
        size = max(int(row_draws.searchsorted(rate)), _MIN_SAMPLED_GROUPS * self._min_rows)
        values = np.concatenate([self._inputs[rows], self._labels[rows]], axis=1)
        is_sampled = np.arange(len(rows)) < size
        # A column may vary in too few rows for the sample.
        low = np.fmin.reduce(values[:size])
        constant = np.flatnonzero(~(np.fmax.reduce(values[:size]) > low))
        differs = ~np.isnan(values[:, constant]) & (values[:, constant] != low[constant])
        is_added = (differs & (differs.cumsum(0) <= self._min_rows)).any(1)
        row_draws[is_added] *= min(rate, 1)
        is_sampled |= is_added
        return values[is_sampled], row_draws[is_sampled]

    def _select_sample(self, last_stage: int, rate_stage: int) -> np.ndarray:
        """Return the indices into `_values` of a uniform sample of the rows up to `last_stage`."""
        return np.flatnonzero(self._draws[: self._starts[last_stage + 1]] < self._rates[rate_stage])

    def _select_stages(self) -> list[int]:
        """Return the stages in which the rows have grown, or a column first occurs or varies."""

        def summarize_stage(stage: int) -> np.ndarray:
            rows = slice(self._starts[stage], self._starts[stage + 1])
            values = self._values[rows][self._draws[rows] < self._rates[stage]]
            low = np.fmin.reduce(values, initial=np.nan)
            varies = np.fmax.reduce(values, initial=np.nan) - low > 1e-10 * np.abs(low)
            return np.stack([(~np.isnan(values)).sum(0), np.nansum(values, 0), varies])

        stages = []
        estimated_row_count = 0
        first_mean = np.full(self.column_count, np.nan)
        has_varied = np.zeros(self.column_count, bool)
        for stage, summary in enumerate(self._sum_stages("variation", summarize_stage)):
            value_count, total, varying_count = summary
            mean = total / np.where(value_count > 0, value_count, np.nan)
            varies = (varying_count > 0) | (np.abs(mean - first_mean) > 1e-10 * np.abs(first_mean))
            is_new = (varies & ~has_varied) | (np.isnan(first_mean) & (value_count > 0))
            if is_new.any() or self._row_totals[stage] > _MIN_GROWTH * estimated_row_count:
                stages.append(stage)
                estimated_row_count = self._row_totals[stage]
            has_varied |= varies
            first_mean = np.where(np.isnan(first_mean), mean, first_mean)
        return stages

    def _find_frequent(self, name: str, values: np.ndarray) -> np.ndarray:
        """Mark, by stage, the columns of `values` that some client has had `MIN_ROWS` times."""
        counts: dict[int, np.ndarray] = {}
        is_frequent = np.zeros((len(self._blocks), values.shape[1]), np.int64)
        for stage, blocks in enumerate(self._blocks):
            for client, rows in blocks.items():
                counts[client] = counts.get(client, 0) + np.count_nonzero(values[rows], axis=0)
                is_frequent[stage] |= counts[client] >= (1 if client == _POOLED else self._min_rows)
        if not values.shape[1]:
            return is_frequent
        return np.logical_or.accumulate(self._sum_stages(name, is_frequent.__getitem__))


def _iterate_blocks(
    stage_rows: Iterable[np.ndarray], client: np.ndarray | None, min_rows: int
) -> Iterator[Blocks]:
    """Yield each stage's new rows. A block of under `min_rows` rows waits for a later stage."""
    pending = np.zeros(0, int)
    is_known = np.zeros(0, bool)
    has_started = not get_peers().has_all_rows
    for rows in stage_rows:
        is_known = np.pad(is_known, (0, max(0, rows.max(initial=0) + 1 - len(is_known))))
        rows = np.sort(rows[~is_known[rows]])
        pending = np.concatenate([pending, rows[np.diff(rows, prepend=-1) > 0]])
        is_known[rows] = True
        clients = (
            np.zeros(0, int) if client is None else np.flatnonzero(np.bincount(client[pending]))
        )
        blocks = {_POOLED: pending}
        if client is not None and len(clients) <= _MAX_MASKED_CLIENTS:
            blocks = {int(code): pending[client[pending] == code] for code in clients}
        blocks = {code: rows for code, rows in blocks.items() if len(rows) >= min_rows}
        if len(pending) and not (blocks or has_started):  # no real site could start with so few
            blocks = {_POOLED: pending}
        has_started |= bool(blocks)
        pending = pending[~np.isin(pending, np.concatenate([pending[:0], *blocks.values()]))]
        yield blocks


def _mask_block(values: np.ndarray, client: int, min_rows: int) -> np.ndarray:
    values = values.astype(np.float64)
    return values if client == _POOLED else moments.mask_values(values, min_rows)


def _count_rows(blocks: Blocks) -> np.ndarray:
    return np.array([sum(map(len, blocks.values()))])

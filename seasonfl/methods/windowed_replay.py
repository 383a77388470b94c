"""Replay of a window of recent periods, chosen by its estimated error on the current period.

Each client chooses in each round, from its rows and the global model, and keeps no state.
"""

import math
from itertools import permutations
from typing import NamedTuple

import numpy as np

from seasonfl.methods import Method, ReplayContext
from seasonfl.settings.fields import NonNegative

_MIN_CURRENT_ROWS = 4
_MAX_CURRENT_ROWS = 512
_MAX_OLD_ROWS = 1024
_MAX_INPUT_WIDTH = 64
_RANDOM_FEATURE_COUNT = 32
_WINDOWS = (0, 1, 2, 4, 8, 16)
"""The candidate window lengths, in periods. The whole buffer is a further candidate."""
_PERMUTATION_COUNT = 16
_MIN_Z_SCORE = 3.0
_MIN_DISTANCE_RATIO = 0.85


class WindowedReplay(Method):
    name = "windowed-replay"
    citation = (
        "Choosing a window by its estimated error: Klinkenberg and Joachims 2000. Detecting "
        "Concept Drift with Support Vector Machines."
    )
    buffer = "required"

    caution: NonNegative = 1.0
    margin: NonNegative = 0.05

    def replays(self, context: ReplayContext) -> np.ndarray:
        ages = context.ages[context.new :]
        max_age = int(context.ages.max())
        if not max_age or context.new < _MIN_CURRENT_ROWS:
            return ages == 0
        sample = _draw_subsample(context)
        window = self._select_window(sample, max_age, context)
        if window < max_age and _has_discontinuous_inputs(sample, context.rng):
            window = max_age
        return ages <= window

    def _select_window(self, sample: "Subsample", max_age: int, context: ReplayContext) -> int:
        """Return the longest window whose upper error bound is within `margin` of the lowest."""
        windows = [window for window in _WINDOWS if window < max_age] + [max_age]
        deviations = _cross_validate_windows(sample, windows, context.rng)
        errors = (deviations**2 if context.task.has_classes else abs(deviations)).sum(2)
        excess_errors = errors - errors[0]
        upper_bounds = excess_errors.mean(1) + self.caution * excess_errors.std(1) / math.sqrt(
            sample.current_count
        )
        is_acceptable = upper_bounds <= upper_bounds.min() + self.margin * errors[0].mean()
        return windows[np.flatnonzero(is_acceptable).max(initial=0)]


class Subsample(NamedTuple):
    """A subsample of `current_count` current rows, followed by older buffered rows."""

    current_count: int
    ages: np.ndarray
    x: np.ndarray
    """The flattened, centred inputs, scaled to a mean squared norm of 1."""
    residuals: np.ndarray
    """The targets minus the global model's predictions."""
    old_weight: float
    """The weight of an old row, which restores the training ratio of old to current rows."""


def _draw_subsample(context: ReplayContext) -> Subsample:
    current_indices = context.rng.permutation(context.new)[:_MAX_CURRENT_ROWS]
    if context.times is not None:  # split the folds by time, since rows are autocorrelated
        current_indices = current_indices[np.argsort(context.times[current_indices], kind="stable")]
    all_old_indices = np.flatnonzero(context.ages)
    old_indices = context.rng.permutation(all_old_indices)[:_MAX_OLD_ROWS]
    indices = np.concatenate([current_indices, old_indices])
    inputs, targets = context.rows(indices)

    outputs = context.scores(inputs)
    y = targets.numpy(force=True)
    if context.task.has_classes:
        residuals = -outputs.softmax(1).numpy(force=True)
        residuals[np.arange(len(y)), y] += 1
    else:
        residuals = y[:, None] - outputs.numpy(force=True)
    # The rest is in NumPy, whose calls cost less on the few rows of a small client.
    x = inputs.numpy(force=True)
    if x.ndim == 2 and (is_used := x.any(0)).any():
        # Categories of later periods are zero columns, and must not change the random draws.
        x = x[:, is_used]
    x = x.reshape(len(x), -1).astype(np.float64)
    if x.shape[1] > _MAX_INPUT_WIDTH:
        x = x @ context.rng.normal(size=(x.shape[1], _MAX_INPUT_WIDTH))
    x -= x.mean(0)
    x /= math.sqrt(np.vdot(x, x) / len(x)) + 1e-9
    old_weight = (len(all_old_indices) / len(old_indices)) / (context.new / len(current_indices))
    return Subsample(
        len(current_indices), context.ages[indices], x, residuals.astype(np.float64), old_weight
    )


def _cross_validate_windows(
    sample: Subsample, windows: list[int], rng: np.random.Generator
) -> np.ndarray:
    """Return the two-fold validation errors of a proxy model, by window, current row and output.

    The proxy is a ridge regression on the residuals. It is fitted to the window's rows and one half
    of the current rows, and validated on the other half.
    """
    x = sample.x
    projected = x @ rng.normal(size=(x.shape[1], _RANDOM_FEATURE_COUNT))
    projected += rng.normal(size=_RANDOM_FEATURE_COUNT) / 2
    relu_features = np.maximum(projected, 0) * math.sqrt(2 / _RANDOM_FEATURE_COUNT)
    columns = np.concatenate([np.ones((len(x), 1)), x, relu_features, sample.residuals], 1)
    width = columns.shape[1] - sample.residuals.shape[1]
    current = columns[: sample.current_count]
    old = columns[sample.current_count :]
    first_window = np.searchsorted(windows, sample.ages[sample.current_count :])
    sums = np.eye(width, columns.shape[1])
    sums[0, 0] = 0  # the intercept is not penalized
    replay_sums = np.empty((len(windows), *sums.shape))
    for index in range(len(windows)):
        rows = old[first_window == index]
        sums += sample.old_weight * rows[:, :width].T @ rows
        replay_sums[index] = sums
    middle = (len(current) + 1) // 2
    deviations = []
    for train_fold, validation_fold in permutations([current[:middle], current[middle:]]):
        sums = replay_sums + train_fold[:, :width].T @ train_fold
        correction = np.linalg.solve(sums[..., :width], sums[..., width:])
        deviations.append(validation_fold[:, :width] @ correction - validation_fold[:, width:])
    return np.concatenate(deviations, 1)


def _has_discontinuous_inputs(sample: Subsample, rng: np.random.Generator) -> bool:
    """Return whether the mean input shifts between periods without temporal continuity.

    The previous period then predicts the next mean hardly better than all earlier periods do, so
    recency is no guide to the next period.
    """
    oldest_first = np.argsort(-sample.ages, kind="stable")
    counts = np.unique(-sample.ages, return_counts=True)[1]
    # Permuting rows between periods gives the null distribution of the distances.
    orders = np.tile(oldest_first, (1 + _PERMUTATION_COUNT, 1))
    rng.permuted(orders[1:], axis=1, out=orders[1:])
    starts = counts.cumsum() - counts
    sums = np.stack([np.add.reduceat(sample.x.take(order, 0), starts) for order in orders])
    means = sums / counts[:, None]
    running_means = sums.cumsum(1) / counts.cumsum()[:, None]
    weights = 1 / (1 / counts[1:] + 1 / counts[:-1])

    def compute_excess_distance(forecasts: np.ndarray) -> tuple[float, float]:
        """Return the squared error above the permutation null, and the null's deviation."""
        distances = np.square(means[:, 1:] - forecasts[:, :-1]).sum(2) @ weights
        return distances[0] - distances[1:].mean(), distances[1:].std()

    previous_distance, null_deviation = compute_excess_distance(means)
    cumulative_distance, _ = compute_excess_distance(running_means)
    return previous_distance > max(
        _MIN_Z_SCORE * null_deviation, _MIN_DISTANCE_RATIO * cumulative_distance
    )

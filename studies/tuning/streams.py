"""Synthetic time-stamped tables, each with a known kind of drift."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Labeller = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]
"""A function that returns the labels of one period's inputs. It may modify the inputs in place."""


@dataclass(frozen=True)
class Stream:
    labeller: Labeller
    periods: int = 12
    rows: int = 400
    """The number of rows in each period."""
    features: int = 6
    client_sizes: tuple[float, ...] = (1, 1, 1, 1)

    def to_csv(self) -> str:
        rng = np.random.default_rng(0)
        shares = np.divide(self.client_sizes, sum(self.client_sizes))
        lines = [",".join([*(f"x{i}" for i in range(self.features)), "label", "time", "client"])]
        for period in range(self.periods):
            x = rng.normal(size=(self.rows, self.features))
            labels = self.labeller(x, period, rng)
            clients = rng.choice(len(shares), self.rows, p=shares)
            for row, label, client in zip(x.round(3), labels, clients, strict=True):
                lines.append(",".join(map(str, [*row, label, period + 1, f"site {client}"])))
        return "\n".join(lines)


def make_flipping_labeller(interval: int) -> Labeller:
    """Create a labeller whose binary labels are inverted after each `interval` periods."""

    def generate_labels(x: np.ndarray, period: int, rng: np.random.Generator) -> np.ndarray:
        flipped = (period // interval % 2 == 1) ^ (rng.random(len(x)) < 0.05)
        return ((x[:, 1] < np.sin(2 * x[:, 0])) ^ flipped).astype(int)

    return generate_labels


def make_rotating_labeller(angle: float) -> Labeller:
    """Create a labeller whose decision boundary rotates by `angle` radians per period."""

    def generate_labels(x: np.ndarray, period: int, rng: np.random.Generator) -> np.ndarray:
        return (
            _project_on_direction(x, angle * period) + x[:, 2] / 2 > rng.normal(0, 0.3, len(x))
        ).astype(int)

    return generate_labels


def make_prior_shift_labeller(
    get_weights: Callable[[int, np.random.Generator], np.ndarray], distance: float
) -> Labeller:
    """Create a labeller with fixed Gaussian classes whose priors follow `get_weights`."""

    def generate_labels(x: np.ndarray, period: int, rng: np.random.Generator) -> np.ndarray:
        class_weights = get_weights(period, rng)
        y = rng.choice(len(class_weights), len(x), p=class_weights / class_weights.sum())
        x[np.arange(len(x)), y] += distance
        return y

    return generate_labels


def _project_on_direction(x: np.ndarray, angle: float) -> np.ndarray:
    return x[:, 0] * np.cos(angle) + x[:, 1] * np.sin(angle)


def _generate_stationary_labels(x: np.ndarray, period: int, rng: np.random.Generator) -> np.ndarray:
    return (x[:, 0] * x[:, 1] + x[:, 2] > rng.normal(0, 0.5, len(x))).astype(int)


def _generate_rotating_targets(x: np.ndarray, period: int, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(3 * _project_on_direction(x, 0.2 * period) + x[:, 2] ** 2).round(3)


def _generate_jumping_targets(x: np.ndarray, period: int, rng: np.random.Generator) -> np.ndarray:
    return rng.normal((2 if period < 5 else -2) * x[:, 0] + x[:, 1] + period / 2).round(3)


def _get_seasonal_weights(period: int, rng: np.random.Generator) -> np.ndarray:
    return np.exp(1.5 * np.cos(2 * np.pi * (period / 8 + np.arange(4) / 4))) * [8, 4, 2, 1]


def _get_alternating_weights(period: int, rng: np.random.Generator) -> np.ndarray:
    return np.where(np.arange(6) // 2 == period % 3, 1, 0.04)


def _draw_random_weights(period: int, rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet([0.5] * 4)


STREAMS = {
    "no drift": Stream(_generate_stationary_labels, rows=200, features=10),
    "labels flip": Stream(make_flipping_labeller(6), rows=500, features=4),
    "labels flip, 360 rows": Stream(make_flipping_labeller(3), 6, 60, 3, client_sizes=(1, 1)),
    "boundary turns slowly": Stream(make_rotating_labeller(0.06), 20, 300, 8),
    "boundary turns, unequal clients": Stream(
        make_rotating_labeller(0.25), 12, 500, 8, (100, 17, 3, 1)
    ),
    "boundary turns, 400 rows": Stream(
        make_rotating_labeller(0.3), 8, 50, 4, client_sizes=(1, 1, 1)
    ),
    "uneven seasonal classes": Stream(
        make_prior_shift_labeller(_get_seasonal_weights, 1.5), periods=16, rows=300
    ),
    "classes take turns": Stream(
        make_prior_shift_labeller(_get_alternating_weights, 2.5), features=8
    ),
    "random class shares": Stream(
        make_prior_shift_labeller(_draw_random_weights, 2), periods=14, rows=300
    ),
    "regression, gradual drift": Stream(_generate_rotating_targets),
    "regression, abrupt drift": Stream(_generate_jumping_targets, 10, 80, 4, client_sizes=(3, 1)),
}

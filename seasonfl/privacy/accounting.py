"""Privacy accounting for compositions of Poisson-subsampled Gaussian mechanisms.

The privacy loss distribution (PLD) is tighter, and Rényi divergences are faster. Both give upper
bounds on ε.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from seasonfl.privacy.privacy_loss import (
    RENYI_ORDERS,
    compute_distribution_epsilon,
    compute_renyi_divergences,
)
from seasonfl.utils.errors import InputError

_PLD_ROUND_COUNT = 6
_PLD_RANGE = 0.02, 100
"""The range of ε outside which only the Rényi bound is computed."""
_MAX_NOISE_MULTIPLIER = 1e6


class SubsampledGaussian(NamedTuple):
    """`release_count` noised sums, each sampling a client or a row with probability `rate`."""

    rate: float
    release_count: int
    scale: float = 1.0
    """The noise multiplier of these releases, relative to the run's."""


Composition = tuple[SubsampledGaussian, ...]


@cache
def compute_epsilon(noise_multiplier: float, composition: Composition, delta: float) -> float:
    """Return an upper bound on the ε of `composition`."""
    order_epsilons = _compute_order_epsilons(noise_multiplier, composition, delta)
    renyi_epsilon = float(order_epsilons.min())
    if not _PLD_RANGE[0] < renyi_epsilon < _PLD_RANGE[1]:
        return renyi_epsilon
    releases = [
        (noise_multiplier * scale, rate, count) for rate, count, scale in composition if count
    ]
    order = RENYI_ORDERS[order_epsilons.argmin()]
    epsilon = compute_distribution_epsilon(releases, delta, order, renyi_epsilon)
    # The margin exceeds any rounding error, and is about the error bound of Opacus's accountant.
    return min(renyi_epsilon, epsilon + max(1e-3, renyi_epsilon / 450))


def compute_round_epsilons(
    noise_multiplier: float, round_compositions: list[Composition], delta: float
) -> list[float]:
    """Return an upper bound on ε after each round, tight in the last round and a few others.

    The bound of a round also holds for all earlier rounds.
    """
    epsilons = [
        _compute_renyi_epsilon(noise_multiplier, composition, delta)
        for composition in round_compositions
    ]
    for round_number in (
        np.ceil(np.linspace(0, len(epsilons), _PLD_ROUND_COUNT + 1)[1:]).astype(int).tolist()
    ):
        epsilons[round_number - 1] = compute_epsilon(
            noise_multiplier, round_compositions[round_number - 1], delta
        )
    return np.minimum.accumulate(epsilons[::-1])[::-1].tolist()


@cache
def find_noise_multiplier(target: float, composition: Composition, delta: float) -> float:
    """Return a noise multiplier whose ε is at most `target`, and within 0.2% of it."""
    if _compute_renyi_epsilon(_MAX_NOISE_MULTIPLIER, composition, delta) > target:
        raise InputError(
            f"privacy.epsilon = {target} is too small to reach at privacy.delta = {delta}"
        )
    search_target = 0.999 * target
    noise = 2.0
    slope = -1.5
    epsilon = compute_epsilon(noise, composition, delta)
    epsilon_by_noise = {noise: epsilon}
    while abs(epsilon / search_target - 1) > 0.001 and len(epsilon_by_noise) < 30:
        # The secant method, on logarithms, where the curve is nearly straight.
        step = np.clip(np.log(search_target / max(epsilon, 1e-9)) / slope, -1, 2)
        previous_epsilon = epsilon
        noise = float(noise * np.exp(step))
        epsilon = compute_epsilon(noise, composition, delta)
        epsilon_by_noise[noise] = epsilon
        slope = min(np.log(max(epsilon, 1e-9) / max(previous_epsilon, 1e-9)) / step, -0.1)
    return min(
        (noise for noise in epsilon_by_noise if epsilon_by_noise[noise] <= target),
        default=_MAX_NOISE_MULTIPLIER,
    )


def _compute_renyi_epsilon(
    noise_multiplier: float, composition: Composition, delta: float
) -> float:
    return float(_compute_order_epsilons(noise_multiplier, composition, delta).min())


def _compute_order_epsilons(
    noise_multiplier: float, composition: Composition, delta: float
) -> np.ndarray:
    """Return the bound on ε at each of `RENYI_ORDERS` (Balle et al. 2020, theorem 21)."""
    divergences = sum(
        count * compute_renyi_divergences(noise_multiplier * scale, rate)
        for rate, count, scale in composition
        if count
    )
    offsets = np.log1p(-1 / RENYI_ORDERS) - np.log(delta * RENYI_ORDERS) / (RENYI_ORDERS - 1)
    return (divergences + offsets).clip(min=0)

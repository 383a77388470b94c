"""The privacy loss of Poisson-subsampled Gaussian mechanisms: its moments and its distribution.

With sensitivity 1, a release is N(0, σ²) without the protected unit, and the mixture
(1 - rate) N(0, σ²) + rate N(1, σ²) with it. The loss is the logarithm of their density ratio.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

RENYI_ORDERS = np.array([1 + i / 10 for i in range(1, 100)] + [*range(12, 64), 128, 256, 512])
_TRUNCATION_SHARE = 1e-4
"""The share of δ that covers the losses above the grid."""
_GRID_RESOLUTION = 150
"""The grid points per unit of the Rényi bound on ε, for one release."""
_GRID_SIZE_RANGE = 2**13, 2**20


@cache
def compute_renyi_divergences(noise: float, rate: float) -> np.ndarray:
    """Bound one release's divergence at `RENYI_ORDERS` (Mironov, Talwar and Zhang 2019, 3.3)."""
    from scipy.special import binom, log_ndtr, logsumexp

    if rate == 1:
        return RENYI_ORDERS / (2 * noise**2)
    orders = RENYI_ORDERS[:, None]
    indices = np.arange(RENYI_ORDERS[-1] + 2)
    coefficients = binom(orders, indices)
    # The series alternates and decreases, so it is an upper bound if it ends on a positive term.
    coefficients[:, -1] = coefficients[:, -1].clip(min=0)
    # The mixture is expanded in powers of its smaller component, which changes at `crossing`.
    crossing = noise**2 * math.log(1 / rate - 1) + 0.5
    log_terms = [
        powers * math.log(rate)
        + (orders - powers) * math.log1p(-rate)
        + powers * (powers - 1) / (2 * noise**2)
        + log_ndtr(side * (crossing - powers) / noise)
        for side, powers in ((1, indices), (-1, orders - indices))
    ]
    log_moments = logsumexp(np.logaddexp(*log_terms), axis=1, b=coefficients)
    return log_moments.clip(min=0) / (RENYI_ORDERS - 1)


def compute_distribution_epsilon(
    releases: Sequence[tuple[float, float, int]], delta: float, order: float, renyi_epsilon: float
) -> float:
    """Bound ε by convolving the loss distributions of `releases`, each (σ, rate, count).

    `renyi_epsilon` is the Rényi bound, attained at `order`. They affect only the tightness.
    """
    release_count = sum(count for _, _, count in releases)
    tilt = 0.7 * (order - 1)  # at a low rate, the moments explode just above `order`
    max_loss = (
        renyi_epsilon + (math.log(release_count / _TRUNCATION_SHARE) - math.log(delta)) / tilt
    )
    point_count = 2 * max_loss / renyi_epsilon * _GRID_RESOLUTION * math.sqrt(release_count)
    size = 2 ** round(math.log2(np.clip(point_count, *_GRID_SIZE_RANGE)))
    losses = np.linspace(-max_loss, max_loss, size, endpoint=False)
    with np.errstate(divide="ignore"):
        return max(_compose_releases(releases, delta, losses, tilt, sign) for sign in (1, -1))


def _compose_releases(
    releases: Sequence[tuple[float, float, int]],
    delta: float,
    losses: np.ndarray,
    tilt: float,
    sign: int,
) -> float:
    """Bound ε for the removal of a unit if `sign` is 1, and for its addition if it is -1."""
    spectrum = np.ones(len(losses) // 2 + 1, complex)
    log_moment = 0.0
    rounding_error = 0.0
    for noise, rate, count in releases:
        masses, infinite_mass = _discretize_loss(noise, rate, losses, sign)
        delta -= count * infinite_mass
        # Exponential tilting moves the bulk to ε, so rounding errors scale with δ.
        log_masses = np.log(masses) + tilt * losses
        tilted = np.exp(log_masses - log_masses.max())
        log_moment += count * (log_masses.max() + math.log(tilted.sum()))
        spectrum *= np.fft.rfft(np.fft.ifftshift(tilted / tilted.sum())) ** count
        rounding_error += count * float(np.finfo(float).eps)
    # The convolution is circular. Chernoff's bound covers the mass that leaves the grid's top.
    delta -= np.exp(log_moment - tilt * losses[-1])
    losses = losses[len(losses) // 2 :]
    tilted = np.fft.irfft(spectrum)[: len(losses)].clip(min=0) + rounding_error
    masses = np.exp(np.log(tilted) + log_moment - tilt * losses)
    # δ(ε) = tail - exp(ε) * other_tail, with both sums over the losses above ε.
    tail = masses[::-1].cumsum()[::-1]
    other_tail = (masses * np.exp(-losses))[::-1].cumsum()[::-1]
    is_within_delta = tail - np.exp(losses) * other_tail <= delta
    index = 1 + np.flatnonzero(~is_within_delta).max(initial=-1)
    if index in (0, len(losses)):
        return math.inf if index else 0.0
    return float(min(losses[index], np.log((tail[index] - delta) / other_tail[index])))


def _discretize_loss(
    noise: float, rate: float, losses: np.ndarray, sign: int
) -> tuple[np.ndarray, float]:
    """Return the masses at `losses` and at infinity of a pessimistic discretization.

    Each interval's mass is split between its ends so that it is preserved under both
    distributions. The release is then a post-processing of the result (Doroshenko et al. 2022).
    """
    from scipy.special import ndtr

    sampled_share = (1 - (1 - rate) * np.exp(-sign * losses)).clip(min=0)
    thresholds = noise**2 * (sign * losses + np.log(sampled_share / rate)) + 0.5
    without_unit = ndtr(-sign * thresholds / noise)
    with_unit = (1 - rate) * without_unit + rate * ndtr(sign * (1 - thresholds) / noise)
    survival, other_survival = (with_unit, without_unit)[::sign]
    intervals = (-np.diff(survival)).clip(min=0)
    excess = intervals + np.diff(other_survival) * np.exp(losses[:-1])
    upper = (excess / -math.expm1(losses[0] - losses[1])).clip(0, intervals)
    masses = np.append(1 - survival[0], upper) + np.append(intervals - upper, 0)
    return masses, float(survival[-1])

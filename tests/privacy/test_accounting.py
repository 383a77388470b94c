"""The privacy accountant, checked against reference values and the analytic Gaussian bound."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm
from support.commands import ROOT

from seasonfl.privacy.accounting import (
    SubsampledGaussian,
    compute_epsilon,
    compute_round_epsilons,
    find_noise_multiplier,
)
from seasonfl.privacy.privacy_loss import RENYI_ORDERS, compute_renyi_divergences


def test_accountant_matches_reference_values():
    assert compute_epsilon(1.5, (SubsampledGaussian(0.04, 2249),), 1e-5) == pytest.approx(
        6.777, abs=0.01
    )
    assert find_noise_multiplier(4, (SubsampledGaussian(0.1, 100),), 1e-5) == pytest.approx(
        1.389, abs=0.003
    )


def test_documented_group_privacy_matches_accountant():
    one_release = (SubsampledGaussian(1.0, 1),)
    group_epsilon = compute_epsilon(
        find_noise_multiplier(3, one_release, 1e-5) / 10, one_release, 1e-5
    )
    text = (ROOT / "docs" / "privacy.md").read_text(encoding="utf-8")
    assert f"ε = {group_epsilon:.1f} for 10 rows" in text


def compute_exact_epsilon(noise, round_count, delta):
    """Compute the exact ε of composed Gaussian mechanisms (Balle and Wang 2018)."""
    mu = round_count**0.5 / noise
    return brentq(
        lambda e: norm.cdf(mu / 2 - e / mu) - np.exp(e + norm.logcdf(-mu / 2 - e / mu)) - delta,
        0,
        200,
    )


def test_round_epsilons_bound_analytic_gaussian_tightly():
    epsilons = np.array(
        compute_round_epsilons(1.0, [(SubsampledGaussian(1.0, n),) for n in range(1, 26)], 1e-5)
    )
    exact = np.array(
        [compute_exact_epsilon(1.0, round_count, 1e-5) for round_count in range(1, 26)]
    )
    assert (exact <= epsilons).all() and (epsilons < 1.1 * exact).all()
    assert 33.1 <= epsilons[-1] < 33.25


@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-10, 1e-16])
@pytest.mark.parametrize(("noise", "count"), [(0.15, 1), (20, 1), (3, 40), (100, 3000)])
def test_epsilon_bounds_analytic_gaussian_tightly(noise, count, delta):
    exact = compute_exact_epsilon(noise, count, delta)
    epsilon = compute_epsilon(noise, (SubsampledGaussian(1.0, count),), delta)
    assert exact < epsilon < 1.004 * exact + 0.0011


def test_epsilon_bounds_one_subsampled_release_tightly():
    rng = np.random.default_rng(0)
    for _ in range(10):
        noise, rate, delta = 10 ** rng.uniform([-0.5, -1.5, -12], [0.3, 0, -3])
        # Subsampling maps (ε, δ) to (log(1 + rate (exp(ε) - 1)), rate δ), which is tight.
        exact = np.log1p(rate * np.expm1(compute_exact_epsilon(noise, 1, delta / rate)))
        epsilon = compute_epsilon(noise, (SubsampledGaussian(rate, 1),), delta)
        assert exact < epsilon < 1.004 * exact + 0.003


@pytest.mark.parametrize("delta", [1e-300, 1e-5, 0.99])
@pytest.mark.parametrize("rate", [1e-9, 1 - 1e-12])
def test_epsilon_is_finite_for_extreme_parameters(rate, delta):
    composition = (SubsampledGaussian(rate, 10),)
    epsilons = [compute_epsilon(noise, composition, delta) for noise in (1e-3, 0.3, 1e6)]
    assert np.isfinite(epsilons).all() and epsilons[0] > max(epsilons[1:]) and min(epsilons) >= 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(2, 8))
def test_accountant_matches_opacus(seed):
    accountants = pytest.importorskip("opacus.accountants")
    rng = np.random.default_rng(seed)
    rate, count, delta = 10 ** rng.uniform([-4, 0, -10], [0, 3.7, -3])
    count = int(count)
    noise = max(10 ** rng.uniform(-0.35, 0), rate * count**0.5 * 10 ** rng.uniform(-0.7, 1))
    expected_divergences = accountants.analysis.rdp.compute_rdp(
        q=rate, noise_multiplier=noise, steps=1, orders=RENYI_ORDERS.tolist()
    )
    divergences = compute_renyi_divergences(noise, rate)
    assert divergences == pytest.approx(expected_divergences, rel=1e-4, abs=1e-10)

    composition = SubsampledGaussian(rate, count), SubsampledGaussian(1.0, 3, 20.0)
    epsilon = compute_epsilon(noise, composition, delta)
    accountant = accountants.PRVAccountant()
    accountant.history = [(noise, rate, count), (20 * noise, 1.0, 3)]
    error = max(0.002, epsilon / 500)
    estimate = accountant.get_epsilon(delta, eps_error=error) - error
    assert estimate < epsilon < 1.005 * estimate + 0.005

"""The parts common to client-level and example-level DP: calibration, randomness and checks."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from seasonfl.data.drift.schedule import Schedule
from seasonfl.models import list_batch_norms
from seasonfl.privacy import ArmComponents, Population, Privacy, accounting
from seasonfl.privacy.accounting import Composition
from seasonfl.privacy.public_keys import PUBLIC_KEYS
from seasonfl.settings.schema import Settings
from seasonfl.utils.errors import InputError

ACCOUNTING_CITATION = (
    "Accounting: Doroshenko et al. 2022. Connect the Dots: Tighter Discrete Approximations of "
    "Privacy Loss Distributions; Mironov, Talwar and Zhang 2019. Rényi Differential Privacy of "
    "the Sampled Gaussian Mechanism."
)


@dataclass(frozen=True)
class DifferentialPrivacy(Privacy):
    pools_rows = False

    settings: Settings
    client_count: int = 0
    round_compositions: tuple[Composition, ...] = ()
    """The composition of all releases up to each round."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings)

    def list_compositions(self, schedule: Schedule, population: Population) -> list[Composition]:
        """Return the composition of all releases up to each round of `schedule`."""
        raise NotImplementedError

    def calibrate_noise(self, schedule: Schedule, population: Population) -> Self:
        round_compositions = tuple(self.list_compositions(schedule, population))
        budget = self.settings.privacy
        noise_multiplier = budget.noise_multiplier
        if budget.epsilon is not None:
            noise_multiplier = accounting.find_noise_multiplier(
                budget.epsilon, round_compositions[-1], budget.delta
            )
        settings = self.settings.replace_values("privacy", noise_multiplier=noise_multiplier)
        return replace(
            self,
            settings=settings,
            client_count=population.client_count,
            round_compositions=round_compositions,
        )

    @property
    def noise_multiplier(self) -> float:
        if (noise_multiplier := self.settings.privacy.noise_multiplier) is None:
            raise ValueError("privacy has not been calibrated, so it would add no noise")
        return noise_multiplier

    def create_secret_generator(self, seed: int, purpose: str, *keys: int) -> np.random.Generator:
        """Return a generator seeded with OS entropy, since reproducible noise gives no privacy."""
        if self.settings.privacy.seeded:
            return super().create_secret_generator(seed, purpose, *keys)
        return np.random.default_rng()

    def is_publishable(self, name: str) -> bool:
        return self.settings.privacy.seeded or name in PUBLIC_KEYS

    def compute_spent_budget(self, noised_rounds: list[int]) -> dict[str, Any]:
        budget = self.settings.privacy
        round_compositions = list(self.round_compositions[: noised_rounds[-1]])
        epsilons = accounting.compute_round_epsilons(
            self.noise_multiplier, round_compositions, budget.delta
        )
        return {
            "epsilon": [epsilons[count - 1] for count in noised_rounds],
            "noise_multiplier": self.noise_multiplier,
            "privacy": "simulation" if budget.seeded else "private",
        }


def list_common_leaks(arm: ArmComponents) -> dict[str, bool]:
    """Map each unaccounted release, under either privacy unit, to whether `arm` has it."""
    settings = arm.settings
    data = arm.data
    model = arm.model
    is_secret = not settings.privacy.seeded
    return {
        "drift test results would leak; set detection.enabled = false": settings.detection.enabled,
        "batch-norm statistics would leak; use a model without them": bool(list_batch_norms(model)),
        "scores on rows held out from the clients would leak; give a public data.test": (
            is_secret and data.held_out
        ),
    } | {f"all clients' rows would decide {choice}": is_secret for choice in data.pooled_choices}


def reject_leaks(leaks: dict[str, bool]) -> None:
    for reason, is_present in leaks.items():
        if is_present:
            raise InputError(f"privacy does not cover this: {reason}")

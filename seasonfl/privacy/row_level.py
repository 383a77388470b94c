"""Example-level DP: each client adds noise, so the server need not be trusted.

This module accounts for the releases of DP-SGD and of the ridge algorithm.
"""

import math

import numpy as np
import torch
from torch import Tensor

from seasonfl.data.drift.schedule import Schedule
from seasonfl.privacy import ArmComponents, Population, gradients, participation
from seasonfl.privacy.accounting import Composition, SubsampledGaussian
from seasonfl.privacy.budget import (
    ACCOUNTING_CITATION,
    DifferentialPrivacy,
    list_common_leaks,
    reject_leaks,
)
from seasonfl.settings.schema import Settings

_CLOSED_FORM = "closed-form"
_SUPPORTED_METHODS = (_CLOSED_FORM, "fedavg", "replay", "balanced-replay")
_SUPPORTED_CONTROLS = ("none", "frozen", "centralized")
_COUNT_BUDGET_SHARE = 0.05
"""The approximate privacy cost of DP-SGD's row counts, relative to that of its gradients."""


class RowLevel(DifferentialPrivacy):
    name = "row"
    citation = (
        "Abadi et al. 2016. Deep Learning with Differential Privacy. Dwork et al. 2014. Analyze "
        "Gauss: Optimal Bounds for Privacy-preserving Principal Component Analysis. "
        + ACCOUNTING_CITATION
    )

    @property
    def is_closed_form(self) -> bool:
        return self.settings.method.name == _CLOSED_FORM

    @property
    def step_count(self) -> int:
        """The number of steps per round, which must not depend on the number of rows."""
        return round(self.settings.training.epochs / self.settings.privacy.sample_rate)

    @property
    def sample_rates(self) -> tuple[float, float]:
        """The Poisson sampling rates of current rows and of buffered rows."""
        rate = self.settings.privacy.sample_rate
        return rate, min(1.0, rate * self.settings.buffer.ratio)

    @property
    def count_noise_scale(self) -> float:
        """The noise on the expected batch's row counts, relative to the noise multiplier."""
        return 1 / math.sqrt(_COUNT_BUDGET_SHARE * self.step_count)

    def adjust_settings(self, settings: Settings) -> Settings:
        if self.is_closed_form:
            return settings
        # Weight by noisy counts, which downweights a client that has no rows and sends only noise.
        return settings.apply_defaults("server", weighting="samples")

    def check_arm(self, arm: ArmComponents) -> None:
        settings = arm.settings
        control = arm.control
        name = settings.method.model_dump(mode="json")["name"]
        buffer = settings.buffer
        supported_methods = ", ".join(_SUPPORTED_METHODS)
        leaks = {
            f"method {name} is not supported at example level; use one of {supported_methods}": (
                settings.method.name not in _SUPPORTED_METHODS
            ),
            f"the {control.name} control is not supported at example level": (
                control.name not in _SUPPORTED_CONTROLS
            ),
            "the accountant assumes the listed order of the phases; remove drift.client_orders": (
                settings.drift.client_orders
            ),
            "data.horizon and data.lags put a row in several examples": settings.data.is_forecast,
            "in a fixed-size buffer one row evicts another; set buffer.share instead": (
                buffer.has_capacity and not buffer.share
            ),
            'under this policy rows compete for the buffer; use buffer.policy = "reservoir"': (
                buffer.has_capacity and buffer.policy != "reservoir"
            ),
            "a batch of a fixed size would reveal the row count; instead of "
            "training.batch_size, set privacy.sample_rate": (
                "batch_size" in settings.training.model_fields_set
            ),
        }
        reject_leaks(leaks | list_common_leaks(arm))
        if arm.data.clients and not settings.privacy.seeded:
            reject_leaks(_list_row_dependencies(settings))
        if not self.is_closed_form:
            gradients.check_model(arm.model, torch.zeros(2, *arm.input_shape))

    def list_compositions(self, schedule: Schedule, population: Population) -> list[Composition]:
        if self.is_closed_form:
            release_counts = participation.count_statistics_releases(schedule, population)
            return [(SubsampledGaussian(1.0, count),) for count in release_counts.tolist()]
        current_rounds, held_rounds = participation.count_held_rounds(schedule, population)
        rate, replay_rate = self.sample_rates
        if not self.settings.buffer.has_capacity:
            held_rounds = current_rounds
        elif replay_rate >= rate:  # the worst case is then a row that is always replayed
            current_rounds = np.zeros_like(current_rounds)
        pairs = zip(current_rounds.tolist(), (held_rounds - current_rounds).tolist(), strict=True)
        return [
            (
                *self._compose_rounds(rate, current_count),
                *self._compose_rounds(replay_rate, replay_count),
            )
            for current_count, replay_count in pairs
        ]

    def _compose_rounds(self, rate: float, round_count: int) -> Composition:
        """Compose `round_count` rounds, each with its steps and a count of sensitivity `rate`."""
        return SubsampledGaussian(rate, round_count * self.step_count), SubsampledGaussian(
            1.0, round_count, self.count_noise_scale / rate
        )

    def add_noise(self, total: Tensor, sensitivity: float, rng: np.random.Generator) -> Tensor:
        """Add Gaussian noise to `total`, whose L2 sensitivity is `sensitivity`."""
        noise = rng.normal(0, self.noise_multiplier * sensitivity, tuple(total.shape))
        return (total.double() + torch.as_tensor(noise, device=total.device)).to(total.dtype)

    def is_publishable(self, name: str) -> bool:
        """Also allow storing client state, without which a resumed client would repeat releases."""
        return name == "client state" or super().is_publishable(name)


def _list_row_dependencies(settings: Settings) -> dict[str, bool]:
    """Map the settings that depend on a row's index, which other rows shift, to their use."""
    phases = settings.phases or []
    drift = settings.drift
    usage = {
        "a phase's samples or fraction (list [[phases]] without them)": any(
            phase.has_explicit_size for phase in phases
        ),
        "a phase's shares": any(phase.shares for phase in phases),
        "a phase's noise": any(
            phase.noise or any(group.noise for group in phase.groups) for phase in phases
        ),
        "federation.max_samples": settings.federation.max_samples is not None,
        "drift.transition": drift.transition > 0,
        "drift.fresh": drift.fresh,
    }
    return {
        f"one row would change how others are used, under {key}": is_used
        for key, is_used in usage.items()
    }

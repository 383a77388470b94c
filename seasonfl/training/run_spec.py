"""The resolved settings and components of one run. A spec contains no rows of any client."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from seasonfl.data.dataset import FeatureRows, Rows
from seasonfl.data.drift.samples import Samples
from seasonfl.data.drift.schedule import Schedule
from seasonfl.data.metrics import Metric
from seasonfl.data.scaling import Scaling
from seasonfl.data.tasks import Task
from seasonfl.features.spec import ExtractorSpec
from seasonfl.methods import Method
from seasonfl.methods.aggregations import Aggregation
from seasonfl.methods.algorithm import list_client_tasks
from seasonfl.methods.buffers import BufferPolicy
from seasonfl.methods.controls import Control
from seasonfl.methods.growth import grow_model
from seasonfl.methods.server_optimizers import Aggregator
from seasonfl.models import ModelSpec
from seasonfl.models.initialization import initialize_tabular_model
from seasonfl.privacy import Privacy
from seasonfl.settings.plugin_loader import is_built_in
from seasonfl.settings.schema import Settings
from seasonfl.utils.hardware import Hardware
from seasonfl.utils.randomness import create_generator


@dataclass(frozen=True)
class Rescaling:
    """The scaling of a table's inputs and targets from one round on."""

    round: int
    scaling: Scaling
    task: Task
    slope: list[float]
    intercept: list[float]
    """By column, `slope * input + intercept` approximates the input under the previous scaling."""

    @classmethod
    def from_dict(cls, values: dict[str, Any], task_type: type[Task]) -> Self:
        """Create a rescaling from `values`, the output of `dataclasses.asdict`."""
        return cls(
            round=values["round"],
            scaling=Scaling(**values["scaling"]),
            task=task_type(**values["task"]),
            slope=values["slope"],
            intercept=values["intercept"],
        )


@dataclass(frozen=True, eq=False)
class RunSpec:
    """The configuration that the server and all clients share, fixed before the first round."""

    settings: Settings
    seed: int
    task: Task
    scaling: Scaling
    schedule: Schedule
    model: ModelSpec
    method: Method
    policy: BufferPolicy
    aggregator: Aggregator
    control: Control
    privacy: Privacy
    hardware: Hardware
    precision: str
    extractor: ExtractorSpec | None = None
    rescalings: tuple[Rescaling, ...] = field(default=(), kw_only=True)
    """The replacements of `scaling` and `task` in later rounds, in order of round."""
    aggregation: Aggregation = field(kw_only=True)
    metric: Metric = field(kw_only=True)
    """The main metric, which ranks the run."""
    uses_client_sample: bool = field(default=False, kw_only=True)
    """Whether only the clients of `Job.get_client_sample` are trained and scored."""

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The recorded metrics by name, with the main metric first."""
        return {self.metric.name: self.metric} | self.task.metrics

    @cached_property
    def has_user_code(self) -> bool:
        """Whether the model or any plugin is user-defined."""
        plugins = (self.method, self.policy, self.aggregator, self.aggregation, self.metric)
        return bool(self.model.code_digest) or not all(
            is_built_in(type(plugin)) for plugin in plugins
        )

    @cached_property
    def needs_unmodified_model(self) -> bool:
        """Whether a user's hooks handle parameters or gradients, which rules out a changed memory
        layout and fused layers.
        """
        method = self.method
        return not is_built_in(type(method)) and (
            method.overrides_hook("adjust_gradients", "train_model", "extend_model")
            or bool(list_client_tasks(type(method)))
        )

    @property
    def weights_seed(self) -> int:
        return self.derive_seed("weights")

    def derive_seed(self, purpose: str, *rng_keys: int) -> int:
        """Derive a 32-bit seed for torch, np.random and random from `purpose` and `rng_keys`."""
        return int(create_generator(self.seed, purpose, *rng_keys).integers(2**32))

    def build_model(self, stage: int = 0) -> nn.Module:
        """Build the model with the run's initial weights, as the method extends it for `stage`."""
        model = self._build_base_model()
        if self.needs_unmodified_model and self.model.channels_last:
            model.to(memory_format=torch.contiguous_format)
        return grow_model(model, self.method, stage, self.weights_seed)

    def _build_base_model(self) -> nn.Module:
        if self.scaling.std is None or self.model.takes_integers:
            return self.model.build_model(self.weights_seed)
        first_rounds = np.full(len(self.scaling.std), np.inf)
        for step in reversed(self._scaling_steps):
            first_rounds[np.flatnonzero(step.scaling.std or [])] = step.round
        return initialize_tabular_model(self.model, self.weights_seed, first_rounds)

    @cached_property
    def _scaling_steps(self) -> list[Rescaling]:
        steps = [Rescaling(0, self.scaling, self.task, [], []), *self.rescalings]
        if self.model.takes_integers:
            return [replace(s, scaling=replace(s.scaling, keeps_integers=True)) for s in steps]
        return steps

    def get_rescaling(self, round_number: int) -> Rescaling:
        """Return the scaling and the task that are in use in `round_number`."""
        steps = self._scaling_steps
        return steps[bisect_right(steps, round_number, key=lambda step: step.round) - 1]

    def rescale_samples(self, samples: Samples, round_number: int) -> Samples:
        """Return `samples` under the scaling of `round_number`."""
        step = self.get_rescaling(round_number)
        return samples.replace_scaling(step.scaling, step.task)

    def get_reference_samples(self, samples: Samples, round_number: int) -> Samples:
        """Return `samples` under the first scale that each column and the target have had.

        Statistics that accumulate over rounds need inputs with a constant scale.
        """
        steps = [step for step in self._scaling_steps if step.round <= round_number]
        if len(steps) == 1:
            return samples
        mean = np.array([step.scaling.mean for step in steps])
        std = np.array([step.scaling.std for step in steps])
        first_scales = ((std > 0).argmax(0), np.arange(std.shape[1]))
        task = next((step.task for step in steps if step.task.has_scale), self.task)
        scaling = Scaling(mean[first_scales].tolist(), std[first_scales].tolist())
        return samples.replace_scaling(scaling, task, caches_inputs=False)

    def is_local(self, name: str) -> bool:
        """Return whether the weight `name` stays on the clients instead of being aggregated."""
        return self.method.is_local(name) or self.control.is_local(name)

    def should_train(self, round_number: int) -> bool:
        return self.control.should_train(self.schedule.get_stage(round_number))

    def get_learning_rate(self, round_number: int) -> float:
        training = self.settings.training
        schedule = self.schedule
        if training.schedule == "constant":
            return training.lr
        first_round = 1
        last_round = schedule.round_count
        if training.schedule == "cosine-per-phase":
            stage = schedule.get_stage(round_number)
            first_round = schedule.get_first_round(stage)
            last_round = schedule.ends[stage]
        angle = math.pi * (round_number - first_round) / (last_round + 1 - first_round)
        return training.lr * (1 + math.cos(angle)) / 2

    def create_samples(
        self, rows: Rows, random_keys: np.ndarray, features: FeatureRows | None = None
    ) -> Samples:
        transforms = self.schedule.transforms
        device = self.hardware.device
        scaling = self.get_rescaling(0).scaling
        return Samples(rows, transforms, scaling, self.task, random_keys, device, features)

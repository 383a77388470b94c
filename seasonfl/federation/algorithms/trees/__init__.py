"""Gradient boosting across clients, refitted in each phase from sums over the clients' rows.

`booster.py` is the server's half of a fit, and `replies.py` a client's. Both work on arrays.
"""

from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from seasonfl.data.drift.samples import Samples
from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.algorithms.trees.booster import Booster, Options
from seasonfl.federation.algorithms.trees.client import (
    Exchange,
    create_booster,
    fit_local_forests,
    has_new_rows,
    sum_replies,
)
from seasonfl.federation.cohort import ClientTask, Cohort
from seasonfl.methods import ServerState
from seasonfl.methods.messages import Broadcast
from seasonfl.methods.traits import Traits
from seasonfl.settings.fields import Count
from seasonfl.settings.schema import (
    BOOSTED_TREES,
    ModelSettings,
    ServerSettings,
    Settings,
    TrainingSettings,
)
from seasonfl.training.group_size import GroupSize, get_default_group_size
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.trees.forest import MAX_DEPTH, Forest
from seasonfl.utils.errors import InputError
from seasonfl.utils.tensor_utils import Tensors, count_bytes

_GROUP_ROWS = 100_000
"""Each group of clients fills its own histograms, so groups are large."""


class BoostedTrees(FederatedAlgorithm):
    name = BOOSTED_TREES
    citation = (
        "Iosipoi and Vakhrushev 2022. SketchBoost: Fast Gradient Boosted Decision Tree for "
        "Multioutput Problems."
    )

    exchanges: Annotated[int, Field(ge=16, le=1000)] = Options.exchanges
    trees_per_exchange: Annotated[int, Field(ge=1, le=64)] = Options.trees_per_exchange
    depth: Annotated[int, Field(ge=1, le=MAX_DEPTH)] = Options.depth
    lr: Annotated[float, Field(gt=0, le=0.8)] = Options.lr
    min_leaf_rows: Count = Options.min_leaf_rows

    @property
    def traits(self) -> Traits:
        return Traits(
            buffer="required",
            sends_only_deltas=False,
            has_network=False,
            keeps_all_rows=True,
            refits_per_phase=True,
            has_many_exchanges=True,
        )

    @property
    def client_tasks(self) -> dict[str, ClientTask]:
        return {
            "sums": ClientTask(sum_replies),
            "local fit": ClientTask(partial(fit_local_forests, options=self.options), has_new_rows),
        }

    @property
    def options(self) -> Options:
        return Options(**vars(self))

    def initialize_state(self, spec: RunSpec) -> ServerState:
        [feature_count] = spec.model.input_shape
        forest = Forest.create_empty(feature_count, spec.task.output_size)
        return ServerState(forest.to_tensors(), parameters=[])

    def run_round(self, spec: RunSpec, server: ServerState, cohort: Cohort) -> bool:
        round_number = server.round.number
        if spec.is_local("nodes"):
            total = cohort.sum_replies("local fit", Broadcast(server.round, {}, {}, 0))
            return total.sender_count > 0

        if spec.schedule.is_stage_start(round_number):
            server.state["booster"] = create_booster(spec, self.options, round_number)
        if (booster := server.state.get("booster")) is None:
            return False
        self._run_exchanges(booster, self._get_exchange_quota(spec, round_number), server, cohort)
        is_finished = booster.exchange_count == self.exchanges
        if not (is_finished or spec.schedule.is_stage_end(round_number)):
            return False  # the previous forest predicts until this one is finished
        del server.state["booster"]
        if booster.finished_tree_count:
            server.weights = booster.get_forest().to_tensors()
        return booster.finished_tree_count > 0

    def _get_exchange_quota(self, spec: RunSpec, round_number: int) -> int:
        """Return the number of the stage's exchanges that are due by the end of `round_number`.

        They are spread over the rounds only if these differ in their clients or rows.
        """
        drift = spec.schedule.drift
        has_fixed_rows = not (drift.fresh or drift.transition or drift.stagger)
        if has_fixed_rows and spec.settings.federation.has_fixed_cohort:
            return self.exchanges
        index, round_count = spec.schedule.get_stage_progress(round_number)
        return self.exchanges * (index + 1) // round_count

    def _run_exchanges(
        self, booster: Booster, quota: int, server: ServerState, cohort: Cohort
    ) -> None:
        first_index = booster.exchange_count
        for index in range(first_index, quota):
            request = booster.create_request(is_new_cohort=index == first_index)
            exchange = Exchange(request, index == first_index, index == quota - 1)
            broadcast = Broadcast(server.round, {}, {}, count_bytes(request), exchange)
            total = cohort.sum_replies("sums", broadcast)
            if not total.sender_count:
                return
            booster.apply_sums(request, {name: sums.numpy() for name, sums in total.extras.items()})

    def get_inputs(self, samples: Samples, ids: np.ndarray) -> Tensor:
        return samples.get_unscaled_inputs(ids)

    def predict(self, spec: RunSpec, model: Broadcast, x: Tensor, rng_key: int) -> Tensor:
        return torch.from_numpy(Forest.from_tensors(model.weights).predict(x.numpy()))

    def get_group_size(self, spec: RunSpec) -> GroupSize:
        return get_summing_group_size(spec)

    def rescale_outputs(self, weights: Tensors, gain: float, offset: float) -> Tensors:
        return Forest.from_tensors(weights).rescale_outputs(gain, offset).to_tensors()

    def adjust_settings(self, settings: Settings, is_table: bool) -> Settings:
        return remove_network_settings(self.name, settings, is_table)


def get_summing_group_size(spec: RunSpec) -> GroupSize:
    """Return large groups, or small ones if each client fits alone, so that workers share them."""
    if spec.is_local("nodes"):
        return get_default_group_size(spec)
    return GroupSize(_GROUP_ROWS, _GROUP_ROWS)


def remove_network_settings(name: str, settings: Settings, is_table: bool) -> Settings:
    """Return `settings` for the method `name`, which has its own model, or raise InputError."""
    violations = {
        "is not supported under differential privacy; remove [privacy]": (settings.privacy.enabled),
        "needs a table, or images with model.features": (
            not is_table and settings.model.features is None
        ),
        "has no network for the drift tests; set detection.enabled = false": (
            settings.detection.enabled
        ),
        'takes no training steps for control = "repeat" to match': settings.control == "repeat",
    }
    for reason, is_violated in violations.items():
        if is_violated:
            raise InputError(f"method {name} {reason}")
    extractor = settings.model.model_dump(
        exclude={"name", "hidden", "activation"}, exclude_unset=True
    )
    sections = {
        "model": ModelSettings(name=name, **extractor),
        "training": TrainingSettings(),
        "server": ServerSettings(),
    }
    return settings.model_copy(update=sections).apply_defaults("buffer", policy="reservoir")

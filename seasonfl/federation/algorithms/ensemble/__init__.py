"""An online ensemble of naive forecasts, linear models, boosted trees and a network.

`fit.py` is the server's half of a period's fit, and `replies.py` a client's. Both work on arrays.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits
from torch import Tensor

from seasonfl.data.drift.samples import Samples
from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.algorithms.ensemble import client
from seasonfl.federation.algorithms.ensemble.fit import EnsembleState, Options
from seasonfl.federation.algorithms.ensemble.protocol import Request, Sums
from seasonfl.federation.algorithms.trees import get_summing_group_size, remove_network_settings
from seasonfl.federation.cohort import ClientTask, Cohort
from seasonfl.methods import ServerState
from seasonfl.methods.messages import Broadcast
from seasonfl.methods.traits import Traits
from seasonfl.settings.fields import Count
from seasonfl.settings.presets import ENSEMBLE
from seasonfl.settings.schema import DriftSettings, Settings
from seasonfl.training.ensemble_model import TRAINED_MEMBERS, EnsembleModel, predict_ensemble
from seasonfl.training.group_size import GroupSize
from seasonfl.training.run_spec import RunSpec
from seasonfl.utils.errors import InputError
from seasonfl.utils.hardware import use_single_thread
from seasonfl.utils.tensor_utils import Tensors, count_bytes, to_device

_MIN_ROUND_EXCHANGES = 8


class Ensemble(FederatedAlgorithm):
    name = ENSEMBLE
    citation = "Bates and Granger 1969. The Combination of Forecasts."

    exchanges: Annotated[int, Field(ge=20, le=1000)] = 40
    hidden: Annotated[list[Count], Field(min_length=1)] = [128, 64]
    random_features: Annotated[int, Field(ge=0, le=4096)] = 512

    @property
    def traits(self) -> Traits:
        return Traits(
            buffer="required",
            sends_only_deltas=False,
            has_network=False,
            needs_periods=True,
            keeps_all_rows=True,
            has_many_exchanges=True,
        )

    @property
    def client_tasks(self) -> dict[str, ClientTask]:
        return {
            "sums": ClientTask(client.sum_replies),
            "local fit": ClientTask(
                partial(client.fit_local_models, options=self.options), client.is_unfitted
            ),
        }

    @property
    def options(self) -> Options:
        return Options(**vars(self))

    def initialize_state(self, spec: RunSpec) -> ServerState:
        return ServerState(client.create_initial_state(spec, self.options).to_tensors(), [])

    def run_round(self, spec: RunSpec, server: ServerState, cohort: Cohort) -> bool:
        round_number = server.round.number
        if not spec.should_train(round_number):
            return False
        if spec.is_local("member_weights"):
            with _limit_threads():
                total = cohort.sum_replies("local fit", Broadcast(server.round, {}, {}, 0))
            return total.sender_count > 0

        # The exchanges are spread over several rounds only if these differ in their clients.
        index, stage_round_count = spec.schedule.get_stage_progress(round_number)
        round_count = min(stage_round_count, self.exchanges // _MIN_ROUND_EXCHANGES)
        if spec.settings.federation.has_fixed_cohort:
            round_count = 1
        if index >= round_count:
            return False

        def exchange(request: Request) -> Sums:
            broadcast = Broadcast(server.round, {}, {}, count_bytes(request), request)
            total = cohort.sum_replies("sums", broadcast)
            return {name: sums.numpy() for name, sums in total.extras.items()}

        if index == 0:
            previous = EnsembleState.from_tensors(server.weights)
            server.state["fit"] = client.create_fit(
                spec, self.options, previous, round_number, round_count
            )
        with _limit_threads():
            server.state["fit"].run_round(exchange)
            if index < round_count - 1:
                return False  # the previous model predicts until this one is finished
            server.weights = server.state.pop("fit").get_state().to_tensors()
        return True

    def get_inputs(self, samples: Samples, ids: np.ndarray) -> Tensor:
        return samples.get_unscaled_inputs(ids)

    def predict(self, spec: RunSpec, model: Broadcast, x: Tensor, rng_key: int) -> Tensor:
        return predict_ensemble(to_device(model.weights, "cpu"), x)

    def get_member_names(self, spec: RunSpec) -> list[str]:
        naive_names = getattr(spec.task, "naive_names", [])
        return ["autoregression" if naive_names else "constant", *TRAINED_MEMBERS[1:], *naive_names]

    def predict_members(self, spec: RunSpec, model: Broadcast, x: Tensor) -> tuple[Tensor, Tensor]:
        ensemble = EnsembleModel.from_tensors(to_device(model.weights, "cpu"))
        return ensemble.predict_members(x), ensemble.member_weights[ensemble.find_regimes(x)]

    def get_group_size(self, spec: RunSpec) -> GroupSize:
        return get_summing_group_size(spec)

    def rescale_outputs(self, weights: Tensors, gain: float, offset: float) -> Tensors:
        if (gain, offset) == (1, 0):
            return weights
        model = EnsembleModel.from_tensors(weights)
        return weights | model.rescale_outputs(gain, offset).to_tensors()

    def adjust_settings(self, settings: Settings, is_table: bool) -> Settings:
        if settings.control in ("matched", "centralized"):
            raise InputError(
                f"method {self.name} weights its members by their errors on later periods, which "
                f'control = "{settings.control}" mixes with the earlier ones'
            )
        if settings.drift.model_dump() != DriftSettings().model_dump():
            raise InputError(
                f"method {self.name} needs the original periods; remove the [drift] settings"
            )
        return remove_network_settings(self.name, settings, is_table)


@contextmanager
def _limit_threads() -> Iterator[None]:
    """Use one thread, as a worker does, since rounding depends on the thread count."""
    with threadpool_limits(1), use_single_thread():
        yield

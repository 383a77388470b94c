"""Ridge regression on fixed features, solved in closed form from cumulative statistics.

The model is a linear layer, after an optional random ReLU expansion that is derived from the seed.
"""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from seasonfl.federation.algorithms.network import NetworkAlgorithm
from seasonfl.federation.algorithms.ridge.client import REPLICA_LOCK, sum_statistics
from seasonfl.federation.algorithms.ridge.noisy_statistics import NoisyRidgeStatistics
from seasonfl.federation.algorithms.ridge.statistics import RidgeStatistics
from seasonfl.federation.cohort import ClientTask, Cohort
from seasonfl.methods import ServerState
from seasonfl.methods.messages import Broadcast
from seasonfl.methods.traits import Traits
from seasonfl.settings.fields import Positive
from seasonfl.settings.schema import RANDOM_PATCHES, Settings, TrainingSettings
from seasonfl.training.run_spec import RunSpec
from seasonfl.utils.errors import InputError
from seasonfl.utils.tensor_utils import Tensors

MAX_FEATURES = 16_384
_TABLE_EXPANSION = 1000
_PRETRAINED_EXPANSION = 5000


class RidgeRegression(NetworkAlgorithm):
    name = "closed-form"
    citation = (
        "McDonnell et al. 2023. RanPAC: Random Projections and Pre-trained Models for Continual "
        "Learning. Fanì et al. 2024. Accelerating Heterogeneous Federated Learning with "
        "Closed-form Classifiers (Fed3R). He et al. 2025. AFL: A Single-Round Analytic Approach "
        "for Federated Learning with Pre-trained Models. Guan et al. 2026. Enhancing Federated "
        "Class-Incremental Learning via Spatial-Temporal Statistics Aggregation (STSA)."
    )

    expansion: Annotated[int, Field(ge=0, le=MAX_FEATURES)] | None = None
    ridge: Positive | None = None
    balance: Annotated[float, Field(ge=0, le=1)] | None = None
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_server=True, sends_only_deltas=False, has_large_state=True, is_thread_safe=True
        )

    @property
    def client_tasks(self) -> dict[str, ClientTask]:
        return {"statistics": ClientTask(partial(sum_statistics, recount_returning=self.decay < 1))}

    def initialize_state(self, spec: RunSpec) -> ServerState:
        server = super().initialize_state(spec)
        server.parameters = server.parameters[-2:]  # the expansion is never sent
        return server

    def run_round(self, spec: RunSpec, server: ServerState, cohort: Cohort) -> bool:
        if server.round.opens and "statistics" in server.state and self.decay < 1:
            server.state["statistics"].apply_decay(self.decay)
        new_statistics = cohort.sum_replies("statistics", Broadcast.from_server(server)).extras
        if not new_statistics:
            return False

        output_count, feature_count = server.weights[server.parameters[0]].shape
        if "statistics" not in server.state:
            if spec.settings.privacy.protects_rows:
                server.state["statistics"] = NoisyRidgeStatistics()
            else:
                server.state["statistics"] = RidgeStatistics.create_empty(
                    feature_count + output_count
                )
        server.state["statistics"].add_replies(new_statistics)
        del new_statistics  # as large as the solver's matrices
        server.weights = server.weights | self._solve_layer(server)
        return True

    def predict(self, spec: RunSpec, model: Broadcast, x: Tensor, rng_key: int) -> Tensor:
        with REPLICA_LOCK:
            return super().predict(spec, model, x, rng_key)

    def _solve_layer(self, server: ServerState) -> Tensors:
        weight_name, bias_name = server.parameters
        output_count, feature_count = server.weights[weight_name].shape
        statistics = server.state["statistics"]
        weight, bias = statistics.solve_weights(feature_count, self.ridge, output_count > 1)
        if output_count > 1:
            counts = statistics.get_class_counts(feature_count)
            is_seen = counts > 0
            # Least squares favours the classes with the most rows, such as the current season's.
            boost = torch.where(is_seen, (counts.max() / counts) ** (self.balance or 0), 0)
            weight = weight * boost[:, None]
            bias = torch.where(is_seen, bias * boost, -1)
        return {weight_name: weight.contiguous(), bias_name: bias}

    def adjust_settings(self, settings: Settings, is_table: bool) -> Settings:
        expansion = _TABLE_EXPANSION
        balance = 0.0
        if not is_table:
            features = settings.model.features or RANDOM_PATCHES
            settings = settings.replace_values("model", features=features)
            expansion = 0 if features == RANDOM_PATCHES else _PRETRAINED_EXPANSION
            balance = 0.5
        if settings.privacy.protects_rows:  # the noise grows with the width
            expansion = 0
        expansion = expansion if self.expansion is None else self.expansion
        balance = balance if self.balance is None else self.balance
        return (
            settings.model_copy(update={"training": TrainingSettings()})
            .replace_values(
                "model", name="mlp", hidden=[expansion] * bool(expansion), activation="relu"
            )
            .replace_values("method", expansion=expansion, balance=balance)
        )

    def check_model(self, settings: Settings, model: nn.Module, example: Tensor) -> None:
        if (width := self.expansion or example.shape[1]) > MAX_FEATURES:
            raise InputError(f"closed-form takes {MAX_FEATURES:,} features at most, not {width:,}")
        if settings.privacy.protects_rows and self.ridge is not None:
            raise InputError(
                "privacy does not cover this: method.ridge is in units of the rows' variance; "
                "remove it, so that it is derived from the noise level"
            )

    def rescale_state(self, server: ServerState, slope: Tensor, intercept: Tensor) -> None:
        if (statistics := server.state.get("statistics")) is None:
            return
        # Expanded features and class targets keep their values.
        full_slope = torch.ones_like(statistics.total)
        full_intercept = torch.zeros_like(statistics.total)
        if not self.expansion:
            full_slope[: len(slope) - 1] = slope[:-1]
            full_intercept[: len(slope) - 1] = intercept[:-1]
        full_slope[-1] = slope[-1]
        full_intercept[-1] = intercept[-1]
        statistics.apply_affine(full_slope, full_intercept)

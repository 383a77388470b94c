"""The interface of federated algorithms. Each algorithm is a module or a package here."""

from collections.abc import Hashable, Mapping

import numpy as np
from torch import Tensor, nn

from seasonfl.data.drift.samples import Samples
from seasonfl.federation.cohort import ClientTask, Cohort
from seasonfl.methods import Method, ServerState
from seasonfl.methods.messages import Broadcast
from seasonfl.methods.traits import Traits
from seasonfl.settings.plugins import Plugin
from seasonfl.settings.schema import Settings
from seasonfl.training.group_size import GroupSize, get_default_group_size
from seasonfl.training.run_spec import RunSpec
from seasonfl.utils.tensor_utils import Tensors


class FederatedAlgorithm(Plugin):
    """What the server and the clients compute in a round. Its state is a `ServerState`.

    A subclass defines `traits`, `client_tasks`, `initialize_state`, `run_round` and `predict`.
    """

    section = "method"

    @property
    def client_tasks(self) -> Mapping[str, ClientTask]:
        """The tasks that `run_round` may request from its cohort, by name."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    def initialize_state(self, spec: RunSpec) -> ServerState:
        raise NotImplementedError

    def run_round(self, spec: RunSpec, server: ServerState, cohort: Cohort) -> bool:
        """Update `server` for `server.round`, and return whether predictions may have changed."""
        raise NotImplementedError

    def predict(self, spec: RunSpec, model: Broadcast, x: Tensor, rng_key: int) -> Tensor:
        """Return the outputs of `model` for the rows `x`. `rng_key` seeds any random draws."""
        raise NotImplementedError

    def get_member_names(self, spec: RunSpec) -> list[str]:
        """Return the names of the models that an ensemble combines, or none for a single model."""
        return []

    def predict_members(self, spec: RunSpec, model: Broadcast, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the members' outputs and their weights, by row of `x` and by member."""
        raise NotImplementedError

    def get_inputs(self, samples: Samples, ids: np.ndarray) -> Tensor:
        """Return the rows `ids` of `samples` in the form that `predict` takes."""
        return samples.get_inputs(ids)

    def get_group_size(self, spec: RunSpec) -> GroupSize:
        """Return the bounds on the groups of clients that `sum_replies` passes to a task."""
        return get_default_group_size(spec)

    @property
    def method(self) -> Method:
        """The hooks for local training and for inference."""
        return Method()

    @property
    def plugin(self) -> Plugin:
        """The object that `method.name` selects. It has the settings and the citation."""
        return self

    def adjust_settings(self, settings: Settings, is_table: bool) -> Settings:
        """Return `settings` with the defaults that this algorithm needs."""
        return settings

    def check_model(self, settings: Settings, model: nn.Module, example: Tensor) -> None:
        """Raise InputError, before any training, if the algorithm cannot use `model`."""

    def rescale_state(self, server: ServerState, slope: Tensor, intercept: Tensor) -> None:
        """Adapt `server.state` to a new scaling of a table, as `Method.rescale` describes."""

    def rescale_outputs(self, weights: Tensors, gain: float, offset: float) -> Tensors:
        """Return the model whose outputs are `gain * outputs + offset`, if it has no network."""
        raise NotImplementedError

    def get_client_weights(self, server: ServerState) -> dict[int, Tensors]:
        """Return, by client, the weights that it predicts with in place of the global ones."""
        return {}

    def get_model_keys(self, server: ServerState) -> Mapping[int, Hashable]:
        """Return a key for each client's model, if the server keeps several."""
        return {}

"""The base class of algorithms whose model is a torch network."""

import numpy as np
from torch import Tensor

from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.methods import ServerState
from seasonfl.methods.messages import Broadcast
from seasonfl.models.tensor_roles import TensorRoles
from seasonfl.training.group_size import GroupSize
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.selection import get_trainer


class NetworkAlgorithm(FederatedAlgorithm):
    def initialize_state(self, spec: RunSpec) -> ServerState:
        model = spec.build_model()
        return ServerState(
            dict(model.state_dict()), TensorRoles.from_model(model, spec.is_local).shared
        )

    def get_group_size(self, spec: RunSpec) -> GroupSize:
        return get_trainer(spec).get_group_size()

    def predict(self, spec: RunSpec, model: Broadcast, x: Tensor, rng_key: int) -> Tensor:
        replica = get_trainer(spec).replica
        replica.load_weights(model.weights)
        replica.seed_user_code("testing", rng_key)
        replica.seed_torch(np.random.default_rng([spec.seed, rng_key]))
        return replica.run_inference(
            lambda rows: spec.method.predict(replica.model, rows, model.shared), x
        )

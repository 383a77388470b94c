"""The mutable state of a run, which a checkpoint stores."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.detection.detector import DriftDetector
from seasonfl.federation.evaluation import History
from seasonfl.federation.evaluation.example_series import ExampleSeries
from seasonfl.federation.evaluation.forward import PendingRows
from seasonfl.federation.evaluation.prequential import PrequentialState
from seasonfl.methods import ServerState
from seasonfl.privacy import Privacy
from seasonfl.training.client_state import ClientState
from seasonfl.utils.tensor_utils import Tensors


@dataclass
class RunState:
    server: ServerState
    history: History = field(default_factory=dict)
    clients: dict[int, ClientState] = field(default_factory=dict)
    detector: DriftDetector = field(default_factory=DriftDetector)
    costs: Counter[str] = field(default_factory=Counter)
    logged_values: list[dict[str, float]] = field(default_factory=list)
    """By round, the training loss and the values that a method logs."""
    prequential: PrequentialState = field(default_factory=PrequentialState)
    pending_rows: PendingRows = field(default_factory=dict)
    """The simulated clients' rows that await calibration. A real site keeps its own."""
    examples: ExampleSeries = field(default_factory=ExampleSeries)
    refit_state: "RunState | None" = None
    """The final state of the job's refit, if any. It is set after the last round."""

    def get_client_weights(self, algorithm: FederatedAlgorithm) -> dict[int, Tensors]:
        """Return, by client, the weights in which its model differs from the global one."""
        weights = algorithm.get_client_weights(self.server)
        for client, state in self.clients.items():
            if state.local:
                weights[client] = weights.get(client, {}) | state.local
        return weights

    def to_checkpoint(self, privacy: Privacy) -> Self:
        """Return the part of the state that `privacy` allows in a checkpoint.

        Client states would reveal which clients were sampled. Buffers are rebuilt on resume.
        """
        return (
            self
            if privacy.is_publishable("client state")
            else type(self)(self.server, self.history)
        )

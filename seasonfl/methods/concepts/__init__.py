"""The recommended preset, with one model per concept.

Clients report statistics of their new rows. Each client is assigned to the best-fitting concept, up
to a permutation of the labels, which still shares that concept's model. Clients that fit no concept
and conflict with the other clients start a new one.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from seasonfl.methods import AssignmentContext, Concept, Method, MultiModelServerState
from seasonfl.methods.balanced_replay import BalancedReplay
from seasonfl.methods.concepts.assignment import ConceptAssigner, Report, compute_model_errors
from seasonfl.methods.concepts.sketches import compute_sketch
from seasonfl.methods.windowed_replay import WindowedReplay
from seasonfl.settings.schema import Settings
from seasonfl.utils.errors import InputError
from seasonfl.utils.tensor_utils import Tensors

_DEFAULT_EPOCHS = 5
_DEFAULT_BUFFER_TOTAL = 500


class ConceptClustering(Method):
    max_concepts: Annotated[int, Field(ge=1, le=1000)] = 16

    def check(self, settings: Settings, model: nn.Module, example: Tensor) -> None:
        with torch.no_grad():
            x = torch.rand(example.shape, generator=torch.Generator())
            outputs = model(x)
            reversed_concept = Concept(0, tuple(reversed(range(outputs.shape[1]))))
            try:
                permuted = functional_call(
                    model, reversed_concept.get_weights({0: model.state_dict()}), x
                )
            except (IndexError, RuntimeError):
                permuted = None
        if permuted is None or not torch.allclose(permuted, outputs.flip(1), atol=1e-4):
            raise InputError(
                "this method permutes classes in the model's last layer, so the layer "
                "that it defines last must be the Linear that gives its outputs"
            )

    def survey(self, arrival: AssignmentContext) -> Tensors:
        return compute_sketch(arrival) | {"errors": compute_model_errors(arrival)}

    def assign(self, server: MultiModelServerState, reports: dict[int, Tensors]) -> None:
        parsed_reports = {
            client: Report.from_tensors(**tensors) for client, tensors in reports.items()
        }
        ConceptAssigner(server, self.max_concepts).assign_clients(parsed_reports)


class Concepts(ConceptClustering, BalancedReplay):
    name = "concepts"


class WindowedConcepts(ConceptClustering, WindowedReplay):
    name = "windowed-concepts"

    def adjust_settings(self, settings: Settings, is_table: bool) -> Settings:
        """Set the default training budget with which a new concept is learnt within one period."""
        settings = settings.apply_defaults("training", epochs=_DEFAULT_EPOCHS)
        buffer = settings.buffer
        if (buffer.per_class, buffer.total, buffer.share) != (None, None, None):
            return settings
        return settings.replace_values("buffer", total=_DEFAULT_BUFFER_TOTAL)

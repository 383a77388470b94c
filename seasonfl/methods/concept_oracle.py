"""FedDrift's training with ground-truth concepts, which corresponds to perfect drift detection."""

import torch

from seasonfl.methods import AssignmentContext, Concept, MultiModelServerState
from seasonfl.methods.feddrift import MultiConceptMethod
from seasonfl.utils.tensor_utils import Tensors


class ConceptOracle(MultiConceptMethod):
    name = "concept-oracle"
    needs_true_concepts = True

    def survey(self, arrival: AssignmentContext) -> Tensors:
        return {"concept": torch.tensor(arrival.true_concept)}

    def assign(self, server: MultiModelServerState, reports: dict[int, Tensors]) -> None:
        models = server.state.setdefault("models", {})
        for client, report in reports.items():
            if (true_concept := int(report["concept"])) not in models:
                previous = server.concepts.get(client)
                models[true_concept] = server.add_model(
                    server.models[previous.model] if previous else server.weights
                )
            server.concepts[client] = Concept(models[true_concept])

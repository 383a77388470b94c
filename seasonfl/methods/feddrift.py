"""FedDrift: one model per concept, created on accuracy drops and merged by clustering."""

from itertools import combinations

import torch
from torch import Tensor

from seasonfl.methods import AssignmentContext, Concept, Method, MultiModelServerState
from seasonfl.settings.fields import OpenUnitInterval
from seasonfl.settings.schema import Settings
from seasonfl.utils.tensor_utils import Tensors

Counts = dict[int, Tensor]
"""For each model's rows: the number that each model classifies correctly, then the row count."""


class MultiConceptMethod(Method):
    """A base class in which clients buffer all rows, and FedAvg trains each model on its rows."""

    buffer = "required"
    weighs_buffer = True

    def adjust_settings(self, settings: Settings, is_table: bool) -> Settings:
        if settings.buffer.model_fields_set.isdisjoint({"per_class", "total", "share"}):
            settings = settings.replace_values("buffer", share=1.0)
        settings = settings.apply_defaults("buffer", policy="reservoir")
        return settings.apply_defaults("server", weighting="samples")


class FedDrift(MultiConceptMethod):
    name = "feddrift"
    citation = "Jothimurugesan et al. 2023. Federated Learning under Distributed Concept Drift."
    needs_classes = True

    delta: OpenUnitInterval = 0.04

    def survey(self, arrival: AssignmentContext) -> Tensors:
        def count_correct(x: Tensor, y: Tensor) -> Tensor:
            correct_counts = [
                int((arrival.scores(model, x).argmax(1) == y).sum()) for model in arrival.models
            ]
            return torch.tensor([*correct_counts, len(y)], dtype=torch.float32)

        report = {str(model): count_correct(*rows) for model, rows in arrival.earlier().items()}
        return report | {"new": count_correct(arrival.x, arrival.y)}

    def assign(self, server: MultiModelServerState, reports: dict[int, Tensors]) -> None:
        existing_models = list(server.models)
        previous_accuracies = server.state.setdefault("last_best", {})
        if not existing_models:
            server.concepts = dict.fromkeys(reports, Concept(server.add_model(server.weights)))
            return
        counts = {model: torch.zeros(len(existing_models) + 1) for model in existing_models}
        for client, report in reports.items():
            for model in existing_models:
                counts[model] += report.get(str(model), 0)
            accuracies = report["new"][:-1] / report["new"][-1]
            model = existing_models[int(accuracies.argmax())]
            best_accuracy = float(accuracies.max())
            if best_accuracy < previous_accuracies.get(client, 0) - self.delta:
                model = server.add_model(server.models[model])
            else:
                counts[model] += report["new"]
            server.concepts[client] = Concept(model)
            previous_accuracies[client] = best_accuracy
        for kept, *others in self._cluster_models(existing_models, counts):
            row_count = float(counts[kept][-1])
            for other in others:
                row_count += float(counts[other][-1])
                server.merge_models(kept, other, share=float(counts[other][-1]) / row_count)

    def _cluster_models(self, models: list[int], counts: Counts) -> list[list[int]]:
        """Cluster `models` by complete linkage, while the distance is below `delta`."""

        def compute_accuracy(model: int, data_model: int) -> float:
            return float(counts[data_model][models.index(model)] / counts[data_model][-1])

        def compute_distance(pair: tuple[list[int], list[int]]) -> float:
            return max(
                max(
                    compute_accuracy(i, i) - compute_accuracy(i, j),
                    compute_accuracy(j, j) - compute_accuracy(j, i),
                )
                for i in pair[0]
                for j in pair[1]
            )

        clusters = [[model] for model in models if counts[model][-1]]
        while len(clusters) > 1:
            first, second = closest = min(combinations(clusters, 2), key=compute_distance)
            if compute_distance(closest) >= self.delta:
                break
            clusters.remove(second)
            first += second
        return clusters

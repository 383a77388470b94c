"""The argument types of a method's hooks."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from seasonfl.data.tasks import Task
from seasonfl.methods.logs import Logs
from seasonfl.models import features_and_scores
from seasonfl.settings.schema import TrainingSettings
from seasonfl.utils.tensor_utils import Tensors


class Round(NamedTuple):
    """The position of a round in the run."""

    number: int = 0
    """The round number, starting at 1."""
    stage: int = 0
    """The number of phase boundaries passed, whether scheduled or detected."""
    age: int = 0
    """The number of rounds since the last phase boundary."""
    may_close: bool = False
    """Whether a boundary may follow this round."""

    @property
    def opens(self) -> bool:
        return self.stage > 0 and self.age == 0


class Concept(NamedTuple):
    """A mapping from inputs to labels, in a method that keeps several models."""

    model: int
    """The index of the model that trains on the concept's rows and predicts for its clients."""
    outputs: tuple[int, ...] | None = None
    """The model's output index for each label, or None for the identity permutation."""

    def get_weights(self, models: dict[int, Tensors]) -> Tensors:
        """Return the weights of the concept's model, with the last layer permuted to its labels."""
        model_weights = models[self.model]
        if not self.outputs:
            return model_weights
        last_layer = [name.rpartition(".")[0] for name in model_weights][-1]
        names = [name for name in model_weights if name.rpartition(".")[0] == last_layer]
        return model_weights | {name: model_weights[name][list(self.outputs)] for name in names}


@dataclass
class Batch:
    """The rows of one optimizer step."""

    x: Tensor
    y: Tensor
    new: int
    """The index at which the replay batches start, or the row count if there are none."""
    columns: Tensors
    criterion: Callable[[Tensor, Tensor], Tensor]
    """The task's mean loss, as a function of model outputs and the matching slice of `y`."""
    step: int = 0
    """The number of steps that the client has already taken in this round."""
    logs: Logs | None = None
    """None in a backend that cannot log, which then falls back to the eager step."""

    def log(self, name: str, value: Any) -> None:
        """Add `value` to the round's mean of `name`."""
        if self.logs is None:
            raise NotImplementedError("batch.log needs the eager step")
        self.logs.add(name, value)


class LocalLoop(Protocol):
    def iterate_batches(self) -> Iterator[Batch]: ...

    def run_steps(self, prepared: Tensors) -> None: ...


class ClientUpdate(NamedTuple):
    """One client's update, as the server sees it."""

    client: int
    delta: Tensors
    """The trained weights minus the weights that the client received."""
    weight: float
    """The client's weight under `server.weighting`."""
    extras: Tensors
    """The tensors that `Method.finish` returned."""
    staleness: int = 0
    """The number of rounds since the client trained."""
    model: int | None = None
    """The index of the trained model, or None for the global one."""


@dataclass
class ReplayContext:
    """The argument of `Method.replays`: a client's `new` current rows, followed by its buffer."""

    task: Task
    new: int
    ages: np.ndarray
    """Each row's age in periods: 0 if current, and 1 for any other row of data without time."""
    times: np.ndarray | None
    """Each row's timestamp in seconds, or None if the data has no dates."""
    rows: Callable[[np.ndarray], tuple[Tensor, Tensor]]
    """Returns the inputs and targets at the given row indices."""
    scores: Callable[[Tensor], Tensor]
    """Returns the outputs of the broadcast model for the given inputs."""
    rng: np.random.Generator


@dataclass
class AssignmentContext:
    """The argument of `Method.survey`: the rows that a client received since its last report."""

    task: Task
    x: Tensor
    y: Tensor
    """`x` and `y` are in time order if the data has periods, and in random order otherwise."""
    get_reference_rows: Callable[[], tuple[Tensor, Tensor]]
    """Returns `x` and `y` under a fixed scaling, for statistics that span several periods."""
    true_concept: int
    """The index of the ground-truth concept, for oracle methods."""
    seed: int
    """A seed that is shared by all clients and rounds."""
    models: list[int]
    scores: Callable[[int, Tensor], Tensor]
    """Returns the outputs of one of `models`. Each queried model counts as bytes received."""
    earlier: Callable[[], dict[int, tuple[Tensor, Tensor]]]
    """Returns the buffer's inputs and targets, by model index."""


@dataclass
class ClientContext:
    """The argument of the client hooks: one client's data and state in one round."""

    id: int
    """The client's index, from 0."""
    name: str
    round: Round
    task: Task
    training: TrainingSettings
    lr: float
    """The learning rate of this round, under `training.schedule`."""
    step_count: int
    """The number of batches in this round's local epochs."""
    logs: Logs
    model: nn.Module
    """The model, with the global weights in `prepare` and the trained weights in `finish`."""
    weights: Tensors
    """The initial weights of the round: the global weights, overridden by any local tensors."""
    shared: Tensors
    """The extra tensors that the server broadcasts."""
    state: dict[str, Any]
    """The method's state on this client, which persists across rounds."""
    load_inputs: Callable[[], Tensor]
    y: Tensor
    ids: np.ndarray
    new: int
    """The number of current rows, which precede the buffered rows in `x`, `y` and `ids`."""
    class_counts: Tensor
    """The number of training examples of each class in one epoch."""
    class_rows: Tensor
    """The number of rows of each class that the client has received so far."""
    rng: np.random.Generator
    infer: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]
    is_first_holder: Callable[[np.ndarray], np.ndarray] = partial(np.ones_like, dtype=bool)
    """Maps row ids to a mask that is False where an earlier phase gave the row to another client.
    """
    columns: Tensors = field(default_factory=dict)
    """Per-row tensors that `prepare` may add. Each batch has its slice in `Batch.columns`."""
    loop: LocalLoop | None = None

    @cached_property
    def x(self) -> Tensor:
        """The inputs of `ids`, which are loaded on first use."""
        return self.load_inputs()

    def log(self, name: str, value: Any, weight: float = 1) -> None:
        """Add `value` to the round's weighted mean of `name` over all clients."""
        self.logs.add(name, value, weight)

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield the batches of all local epochs, in a new order on each call."""
        return self._get_loop().iterate_batches()

    def run_steps(self, prepared: Tensors | None = None) -> None:
        """Run the standard loop, with `loss`, `adjust_gradients` and `constrain`."""
        self._get_loop().run_steps(prepared or {})

    def _get_loop(self) -> LocalLoop:
        if self.loop is None:
            raise RuntimeError("batches are available only in train_model and in a client task")
        return self.loop

    def scores(self, x: Tensor) -> Tensor:
        return self.infer(self.model, x)

    def features(self, x: Tensor) -> Tensor:
        return self.infer(lambda rows: features_and_scores(self.model, rows)[0], x)


class ServerContext(NamedTuple):
    """The facts about a run that the server's hooks read. A checkpoint does not store them."""

    input_shape: tuple[int, ...]
    build_model: Callable[[Tensors, bool], nn.Module]


@dataclass
class ServerState:
    """The server's state. A hook may change every field but `parameters` and `round`."""

    weights: Tensors
    parameters: list[str]
    """The names of the trainable shared weights, which excludes batch-norm statistics."""
    round: Round = Round()
    seen_classes: set[int] = field(default_factory=set)
    """The classes of all earlier rounds."""
    updated_names: set[str] = field(default_factory=set)
    """The names of the weights that any client has sent. The others are frozen."""
    shared: Tensors = field(default_factory=dict)
    """Extra tensors to broadcast to the clients."""
    state: dict[str, Any] = field(default_factory=dict)
    optimizer_state: dict[tuple[int | None, str], Tensors] = field(default_factory=dict)
    """The server optimizer's state, by model index and weight name."""
    pending_updates: dict[int, list[ClientUpdate]] = field(default_factory=dict)
    """Stale updates, by the round in which they arrive."""
    client_count: int = 0
    """The number of clients that have joined the federation, sampled or not."""
    logs: Logs = field(default_factory=Logs)
    context: ServerContext | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._get_context().input_shape

    def build_model(self, update: ClientUpdate | None = None, initial: bool = False) -> nn.Module:
        """Return a new model in evaluation mode, with the global weights plus any `update`.

        If `initial`, it has the run's untrained weights instead.
        """
        weights = dict(self.weights)
        for name, delta in (update.delta if update else {}).items():
            weights[name] = weights[name] + delta if delta.is_floating_point() else delta
        return self._get_context().build_model(weights, initial)

    def load_model(self, model: nn.Module) -> None:
        """Make a copy of the weights of `model` the global weights."""
        trained = model.state_dict()
        weights = {name: trained[name].to("cpu", copy=True) for name in self.weights}
        self.updated_names.update(
            name for name, weight in weights.items() if not torch.equal(weight, self.weights[name])
        )
        self.weights = weights

    def log(self, name: str, value: Any) -> None:
        """Add `value` to the round's mean of `name`."""
        self.logs.add(name, value)

    def _get_context(self) -> ServerContext:
        if self.context is None:
            raise RuntimeError("the server's context exists only from open_round to close_round")
        return self.context

    @property
    def communicated_weights(self) -> Tensors:
        """The weights that are sent to clients, without the frozen ones."""
        names = self.updated_names.union(self.parameters)
        return {name: weight for name, weight in self.weights.items() if name in names}

    def transform_weights(self, transform: Callable[[Tensors], Tensors]) -> None:
        """Replace the weights of each model by the result of `transform`."""
        self.weights = transform(self.weights)


@dataclass
class MultiModelServerState(ServerState):
    """The server's state under a method that defines `assign`."""

    models: dict[int, Tensors] = field(default_factory=dict)
    """The models by index. Each has a copy of some or all of the weights."""
    concepts: dict[int, Concept] = field(default_factory=dict)
    """The concept of each client's latest rows."""
    reporting_clients: list[int] = field(default_factory=list)
    """The clients that reported new rows in the latest survey."""
    merged: dict[int, int] = field(default_factory=dict)
    """For each model that was merged away, the model that absorbed it."""
    next_model_index: int = 0
    previous_round: Round = Round()

    @property
    def majority_concept(self) -> Concept | None:
        """The concept of most clients, which the global weights follow."""
        counts = Counter(self.concepts.values())
        return max(counts, key=lambda concept: counts[concept], default=None)

    def transform_weights(self, transform: Callable[[Tensors], Tensors]) -> None:
        super().transform_weights(transform)
        self.models = {index: transform(weights) for index, weights in self.models.items()}

    def add_model(self, weights: Tensors) -> int:
        """Add a model and return its index, which is never reused."""
        index = self.next_model_index
        self.next_model_index += 1
        self.models = self.models | {index: weights}
        return index

    def remove_model(self, model: int) -> None:
        """Remove `model`, which no client may be using."""
        self.models = {index: weights for index, weights in self.models.items() if index != model}
        for key in [key for key in self.optimizer_state if key[0] == model]:
            del self.optimizer_state[key]

    def merge_models(self, kept: int, other: int, share: float) -> None:
        """Move the clients and rows of `other` to `kept`, and mix in `share` of its weights."""
        mixed = {
            name: w.lerp(self.models[other][name], share) if w.is_floating_point() else w
            for name, w in self.models[kept].items()
        }
        self.models = self.models | {kept: mixed}
        self.remove_model(other)
        self.merged = {old: kept if new == other else new for old, new in self.merged.items()}
        self.merged[other] = kept
        for client, concept in self.concepts.items():
            if concept.model == other:
                self.concepts[client] = concept._replace(model=kept)

"""One client's inputs for a round: its rows, its batches and the context for the method's hooks."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seasonfl.data.drift.client_data import ClientData
from seasonfl.methods import ClientContext, ReplayContext
from seasonfl.methods.logs import TRAIN_LOSS, Logs
from seasonfl.methods.messages import Broadcast
from seasonfl.training import replay_buffer
from seasonfl.training.backends.verification import uses_hooks
from seasonfl.training.batches import Batches, draw_batches
from seasonfl.training.client_state import ClientState
from seasonfl.training.replay_buffer import ReplayBuffer
from seasonfl.training.replica import ModelReplica
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.step import EagerStep
from seasonfl.utils.randomness import create_generator
from seasonfl.utils.tensor_utils import Tensors, to_device


class ClientInput(NamedTuple):
    """The identity, data and state of one client, as passed to a client task."""

    number: int
    name: str
    data: ClientData
    state: ClientState
    weights: Tensors = {}
    """Client-specific initial weights, which override the broadcast weights."""
    filter_ids: Callable[[np.ndarray], np.ndarray] | None = None
    """An optional filter that selects the sample ids to train on."""


def _get_rng_keys(broadcast: Broadcast, client: ClientInput) -> tuple[int, ...]:
    keys = broadcast.round.number, client.data.key
    return (*keys, broadcast.exchange) if broadcast.exchange else keys


def create_training_generator(
    spec: RunSpec, broadcast: Broadcast, client: ClientInput
) -> np.random.Generator:
    return create_generator(spec.seed, "training", *_get_rng_keys(broadcast, client))


class ClientRound:
    """One client's rows and batches for a round, and its state after the round."""

    def __init__(
        self,
        replica: ModelReplica,
        broadcast: Broadcast,
        client: ClientInput,
        rng: np.random.Generator | None = None,
    ) -> None:
        """Select the rows and batches. `rng` is an unused `create_training_generator` result."""
        spec = replica.spec
        current_round = broadcast.round
        data = client.data
        state = client.state
        self._replica = replica
        self._broadcast = broadcast
        self._data = data
        self._state = state
        self._client = client
        self.logs = Logs()
        rng = rng or create_training_generator(spec, broadcast, client)
        self._rng = rng
        if broadcast.weights:
            replica.match_architecture(broadcast.weights)
        replica.seed_user_code("training", *_get_rng_keys(broadcast, client))
        buffer = replay_buffer.advance_buffer(spec, data, state.buffer, current_round.number - 1)
        self._buffer = (
            replay_buffer.remove_strata(data, buffer, state.stale_classes)
            if state.stale_classes
            else buffer
        )
        current_ids = data.get_current_ids(current_round.number)
        buffer_ids = self._buffer.ids
        if client.filter_ids:
            current_ids = client.filter_ids(current_ids)
            buffer_ids = client.filter_ids(buffer_ids)
            if not len(current_ids):  # an epoch is then a pass over the buffer
                current_ids, buffer_ids = buffer_ids, current_ids
        self._current_ids = current_ids
        if len(buffer_ids) and spec.method.overrides_hook("replays"):
            buffer_ids = buffer_ids[spec.method.replays(self._create_replay_context(buffer_ids))]
        self.ids = np.concatenate(
            [current_ids, spec.control.select_replay_ids(current_ids, buffer_ids, rng)]
        )
        self._buffer_count = len(buffer_ids)
        should_train = spec.method.trains(current_round) and len(current_ids)
        self.batches = self.draw_batches() if should_train else Batches()
        self.step_count = self.batches.step_count
        self.processed_row_count = len(self.batches.rows)
        counted_ids = self.ids if spec.method.weighs_buffer else current_ids
        self.weight = len(counted_ids) if spec.settings.server.weighting == "samples" else 1
        self._context: ClientContext | None = None

    def draw_batches(self) -> Batches:
        spec = self._replica.spec
        return draw_batches(spec, len(self._current_ids), self._buffer_count, self._rng)

    def get_columns(self) -> Tensors:
        client = self.get_context()
        return {"x": client.x, "y": client.y} | client.columns

    def start_steps(self, step: EagerStep) -> None:
        """Give `step` this client's optimizer state, learning rate and logs."""
        optimizer_state = to_device(self._state.optimizer, self._replica.spec.hardware.device)
        step.reset_optimizer(optimizer_state, self.get_context().lr)
        step.step_index = 0
        step.logs = self.logs

    def run_steps(self, step: EagerStep, batches: Batches, prepared: Tensors) -> None:
        """Take a step for each of `batches`, and log their mean loss."""
        step.loss_sum.zero_()
        step.train_batches(self.get_columns(), batches, prepared, self.get_logit_offset())
        self.logs.add(TRAIN_LOSS, step.loss_sum / len(batches.rows), len(batches.rows))

    def _get_initial_weights(self) -> Tensors:
        device = self._replica.spec.hardware.device
        return self._broadcast.weights | to_device(self._client.weights | self._state.local, device)

    def _create_replay_context(self, buffer_ids: np.ndarray) -> ReplayContext:
        replica = self._replica
        samples = self._data.samples
        current_ids = self._current_ids
        ids = np.concatenate([current_ids, buffer_ids])
        rows = ids % samples.row_count
        periods = samples.rows.training_period
        times = samples.rows.time
        ages = (
            1 if periods is None else abs(periods[rows[: len(current_ids)]].max() - periods[rows])
        )
        replica.load_weights(self._get_initial_weights())
        replica.seed_torch(self._rng)
        return ReplayContext(
            task=replica.spec.task,
            new=len(current_ids),
            ages=np.where(np.isin(ids, current_ids), 0, ages),
            times=None if times is None else times[rows],
            rows=lambda positions: (
                samples.get_inputs(ids[positions]),
                samples.get_targets(ids[positions]),
            ),
            scores=lambda x: replica.run_inference(replica.model, x),
            rng=self._rng,
        )

    def get_context(self) -> ClientContext:
        """Return the argument of the method's hooks, which is created on first use."""
        if self._context is None:
            self._context = self._create_context()
        return self._context

    def _create_context(self) -> ClientContext:
        replica = self._replica
        broadcast = self._broadcast
        samples = self._data.samples
        device = replica.spec.hardware.device
        epochs = replica.spec.settings.training.epochs
        trained_ids = self.ids[self.batches.rows] if self.batches.step_count else self.ids
        class_counts = samples.count_strata(trained_ids) / epochs
        class_rows = np.maximum(
            self._buffer.arrival_counts, samples.count_strata(self._current_ids)
        )
        replica.seed_torch(self._rng)
        return ClientContext(
            id=self._client.number,
            name=self._client.name,
            round=broadcast.round,
            task=replica.spec.task,
            training=replica.spec.settings.training,
            lr=replica.spec.get_learning_rate(broadcast.round.number),
            step_count=self.batches.step_count,
            logs=self.logs,
            model=replica.model,
            weights=self._get_initial_weights(),
            shared=broadcast.shared,
            state=to_device(self._state.method, device),
            load_inputs=partial(samples.get_inputs, self.ids),
            y=samples.get_targets(self.ids),
            ids=self.ids,
            new=len(self._current_ids),
            class_counts=torch.from_numpy(class_counts.astype(np.float32)).to(device),
            class_rows=torch.from_numpy(class_rows.astype(np.float32)).to(device),
            rng=self._rng,
            infer=replica.run_inference,
            is_first_holder=self._data.is_first_holder,
        )

    def get_logit_offset(self) -> Tensor | None:
        method = self._replica.spec.method
        return (
            method.logit_offset(self.get_context()) if uses_hooks(method, "logit_offset") else None
        )

    def add_costs(self, costs: Counter[str], update_bytes: int) -> None:
        """Add the round's steps, processed rows and transferred bytes to `costs`."""
        costs["steps"] += self.step_count
        costs["images"] += self.processed_row_count
        if self._replica.spec.control.communicates:
            costs["bytes_sent"] += update_bytes
            costs["bytes_received"] += self._broadcast.byte_count

    def get_next_state(self, step: EagerStep | None) -> ClientState:
        """Build the state after training. `step` is None if the client took no steps."""
        spec = self._replica.spec
        optimizer_state = None
        if spec.control.keeps_optimizer:
            optimizer_state = step.get_optimizer_state() if step else self._state.optimizer
        method_state = self._context.state if self._context else self._state.method
        tensors = method_state, self._replica.get_local_weights(), optimizer_state
        buffer = self._update_buffer()
        if not (any(tensors) or spec.settings.buffer.has_capacity):
            return _get_empty_state(buffer.round)
        method_state, local_weights, optimizer_state = to_device(tensors, "cpu", copy=True)
        return ClientState(buffer, method_state, local_weights, optimizer_state)

    def get_task_state(self) -> ClientState:
        """Build the state after a client task, which adds no current rows to the buffer."""
        local = self._replica.get_local_weights() if self._broadcast.weights else self._state.local
        method_state, local = to_device((self.get_context().state, local), "cpu", copy=True)
        return replace(self._state, buffer=self._buffer, method=method_state, local=local)

    def _update_buffer(self) -> ReplayBuffer:
        """Add the round's rows after training, as in the paper's Algorithm 1."""
        spec = self._replica.spec
        data = self._data
        buffer = self._buffer
        features = self._compute_features if spec.policy.needs_model else None
        if spec.settings.buffer.has_capacity and (features or self._state.stale_classes):
            current_ids = data.get_current_ids(self._broadcast.round.number)
            ids = replay_buffer.select_ids(spec, data, buffer.ids, current_ids, features)
            buffer = buffer._replace(ids=ids)
        return replay_buffer.advance_buffer(spec, data, buffer, self._broadcast.round.number)

    def _compute_features(self, ids: np.ndarray) -> np.ndarray:
        return self.get_context().features(self._data.samples.get_inputs(ids)).numpy(force=True)


@lru_cache(maxsize=1)
def _get_empty_state(round_number: int) -> ClientState:
    """Return one object for all stateless clients of a round, so that it is pickled once."""
    return ClientState(ReplayBuffer(round=round_number))

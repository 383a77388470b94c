"""The Numba backend, which trains an MLP with the standard loss in one kernel call per client."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seasonfl.data.drift.client_data import ClientData
from seasonfl.methods import Method
from seasonfl.methods.logs import TRAIN_LOSS
from seasonfl.methods.messages import AggregatedUpdate, Broadcast, WeightedSum
from seasonfl.models.structure import MlpStructure
from seasonfl.privacy import Privacy
from seasonfl.training.backends.verification import (
    are_tensors_close,
    create_probe_spec,
    matches_eager_step,
    uses_hooks,
)
from seasonfl.training.batches import Batches
from seasonfl.training.client_round import ClientRound, create_training_generator
from seasonfl.training.client_state import ClientState
from seasonfl.training.group_size import GroupSize
from seasonfl.training.replay_buffer import ReplayBuffer
from seasonfl.training.replica import ModelReplica
from seasonfl.training.step import EagerStep
from seasonfl.training.trainer import ClientInput, LocalTrainer, TaskResult
from seasonfl.utils.tensor_utils import Tensors, count_bytes

_TOLERANCE = 2e-4
_CHUNK_SIZE = 16
"""The number of clients that take each stage together, which keeps its code in the CPU's caches."""


class NumbaTrainer(LocalTrainer):
    def __init__(self, replica: ModelReplica, mlp: MlpStructure) -> None:
        super().__init__(replica)
        self._mlp = mlp
        self._is_accumulation_verified: bool | None = None

    @cached_property
    def step(self) -> EagerStep:
        def create_step(replica: ModelReplica) -> NumbaStep:
            return NumbaStep(replica, self._mlp.widths, self._mlp.activation)

        is_verified = matches_eager_step(self.spec, create_step, _TOLERANCE)
        return create_step(self.replica) if is_verified else EagerStep(self.replica)

    @cached_property
    def needs_only_sum(self) -> bool:
        """Whether all clients start from the global model, and nothing reads one's result."""
        return (
            type(self.spec.privacy) is Privacy
            and not uses_hooks(
                self.spec.method, "trains", "finish", "encode_update", "decode_update"
            )
            and not self.spec.policy.needs_model
            and not self.replica.roles.local
        )

    def get_group_size(self) -> GroupSize:
        # About 10 ms of steps. The overhead per row equals the cost of 12,000 weights.
        weight_count = sum(inputs * outputs for inputs, outputs in pairwise(self._mlp.widths))
        row_count = max(1000, 5e8 / (weight_count + 12_000) / self.spec.settings.training.epochs)
        return GroupSize(row_count, row_count)

    def train_clients(self, broadcast: Broadcast, clients: Sequence[ClientInput]) -> TaskResult:
        if clients and self.needs_only_sum and isinstance(self.step, NumbaStep):
            if self._is_accumulation_verified is None:
                self._is_accumulation_verified = self._verify_accumulation(broadcast, clients[0])
            if self._is_accumulation_verified:
                result = _accumulate_updates(self.step, broadcast, clients)
                # Otherwise, `LocalTrainer` repeats the work and names the client that diverged.
                delta_sum = result.total.sums[None].delta
                if all(np.isfinite(delta.numpy()).all() for delta in delta_sum.values()):
                    return result
        return super().train_clients(broadcast, clients)

    def _verify_accumulation(self, broadcast: Broadcast, client: ClientInput) -> bool:
        """Compare `_accumulate_updates` with `LocalTrainer`, on a few rows and fixed weights."""
        spec = replace(create_probe_spec(self.spec, "sgd"), method=Method())
        reference = LocalTrainer(ModelReplica(spec))
        step = NumbaStep(reference.replica, self._mlp.widths, self._mlp.activation)
        reference.step = step
        weights = {name: weight.clone() for name, weight in reference.replica.get_weights().items()}
        broadcast = broadcast._replace(weights=weights)
        state = ClientState(ReplayBuffer(round=broadcast.round.number))
        clients = [client._replace(data=_TruncatedData(**vars(client.data)), state=state)]
        expected = reference.train_clients(broadcast, clients).total.sums[None]
        actual = _accumulate_updates(step, broadcast, clients).total.sums[None]
        actual_mean, expected_mean = (
            {name: delta / max(result.weight, 1) for name, delta in result.delta.items()}
            for result in (actual, expected)
        )
        is_close = are_tensors_close(actual_mean, expected_mean, _TOLERANCE)
        return is_close and actual.weight == expected.weight


class _TruncatedData(ClientData):
    def get_current_ids(self, round_number: int) -> np.ndarray:
        return super().get_current_ids(round_number)[:8]


class _KernelInput(NamedTuple):
    """One client's arguments of `mlp_kernels.train_mlp`."""

    x: np.ndarray
    rows: np.ndarray
    targets: np.ndarray
    batch_sizes: np.ndarray
    logit_offset: np.ndarray


def _accumulate_updates(
    step: "NumbaStep", broadcast: Broadcast, clients: Sequence[ClientInput]
) -> TaskResult:
    """Sum the deltas in the kernel, since a client's update may cost more than its few steps."""
    total = AggregatedUpdate()
    states = []
    learning_rate = step.spec.get_learning_rate(broadcast.round.number)
    update_bytes = count_bytes(broadcast.weights)
    step.replica.load_weights(broadcast.weights)
    step.read_initial_weights()
    step.clear_delta_sum()
    # The optimizer's state and the global generators of user code serve one client at a time.
    chunk_size = 1 if step.spec.control.keeps_optimizer or step.spec.has_user_code else _CHUNK_SIZE
    total_weight = 0
    for start in range(0, len(clients), chunk_size):
        chunk = clients[start : start + chunk_size]
        rngs = [create_training_generator(step.spec, broadcast, client) for client in chunk]
        client_rounds = [
            ClientRound(step.replica, broadcast, client, rng)
            for client, rng in zip(chunk, rngs, strict=True)
        ]
        offsets = [client_round.get_logit_offset() for client_round in client_rounds]
        rows = [
            (
                *client.data.samples.get_indexed_inputs(client_round.ids),
                client.data.samples.get_targets(client_round.ids),
                client_round.batches,
            )
            for client, client_round in zip(chunk, client_rounds, strict=True)
        ]
        kernel_inputs = [
            step.create_kernel_input(*row, offset)
            for row, offset in zip(rows, offsets, strict=True)
        ]
        for client, client_round, kernel_input in zip(
            chunk, client_rounds, kernel_inputs, strict=True
        ):
            step.reset_optimizer(client.state.optimizer, learning_rate)
            row_count = client_round.processed_row_count
            loss_sum = step.run_kernel(kernel_input, client_round.weight)
            total.logs.add(TRAIN_LOSS, loss_sum / row_count, row_count)
        for client_round in client_rounds:
            total_weight += client_round.weight
            total.logs.merge(client_round.logs)
            states.append(client_round.get_next_state(step))
            client_round.add_costs(total.costs, update_bytes)
    total.sums[None] = WeightedSum(step.copy_delta_sum(), total_weight)
    return TaskResult(total, states)


class NumbaStep(EagerStep):
    """A step that computes the gradients and the optimizer update in `mlp_kernels`."""

    def __init__(self, replica: ModelReplica, widths: list[int], activation: str) -> None:
        # Numba is slow to import.
        from seasonfl.training.backends import matrix_kernels, mlp_kernels

        super().__init__(replica)
        self._kernels = mlp_kernels
        self._allocate = matrix_kernels.allocate_aligned_zeros
        self._input_count = widths[0]
        self._config = mlp_kernels.create_step_config(
            uses_tanh=activation == "tanh",
            uses_cross_entropy=self.spec.task.has_classes,
            keeps_moments=self.spec.control.keeps_optimizer,
            training=self.spec.settings.training,
        )
        self._layers, size = mlp_kernels.create_layout(widths)
        self._vectors = self._allocate(len(mlp_kernels.VECTORS) * size).reshape(-1, size)
        names = [name for name, _ in replica.model.named_parameters()]

        def split_vector(index: int) -> Tensors:
            views = mlp_kernels.get_parameter_views(self._layers, self._vectors[index])
            return dict(zip(names, map(torch.from_numpy, views), strict=True))

        self._initial_weights = split_vector(mlp_kernels.INITIAL_WEIGHTS)
        self._weights = split_vector(mlp_kernels.WEIGHTS)
        self._delta_sum = split_vector(mlp_kernels.DELTA_SUM)
        # A client's state excludes the padding, which depends on the CPU.
        self._moments = list(split_vector(mlp_kernels.FIRST_MOMENTS).values())
        if self._config["uses_adam"]:
            self._moments += split_vector(mlp_kernels.SECOND_MOMENTS).values()
        self._step_count = 0
        self._zero_offset = np.zeros(widths[-1], np.float32)
        self._scratch = self._allocate(0)
        self._max_batch_size = 0

    def train_batches(
        self, columns: Tensors, batches: Batches, prepared: Tensors, logit_offset: Tensor | None
    ) -> None:
        x = columns["x"]
        self.read_initial_weights()
        rows = np.arange(len(x))
        kernel_input = self.create_kernel_input(x, rows, columns["y"], batches, logit_offset)
        self.loss_sum += self.run_kernel(kernel_input, 0)
        for name, parameter in self.replica.model.named_parameters():
            parameter.detach().copy_(self._weights[name])

    def read_initial_weights(self) -> None:
        """Make the model's current weights the starting point of each `run_kernel`."""
        for name, parameter in self.replica.model.named_parameters():
            self._initial_weights[name].copy_(parameter.detach())

    def create_kernel_input(
        self,
        inputs: Tensor,
        row_indices: np.ndarray,
        y: Tensor,
        batches: Batches,
        logit_offset: Tensor | None,
    ) -> _KernelInput:
        """Create the arguments for training on `inputs[row_indices]`."""
        if logit_offset is not None and logit_offset.shape != self._zero_offset.shape:
            logit_offset = torch.empty(len(self._zero_offset)).copy_(logit_offset)
        return _KernelInput(
            _to_float32_array(inputs).reshape(inputs.shape[0], self._input_count),
            row_indices[batches.rows],
            _to_float32_array(y)[batches.rows],
            batches.sizes,
            self._zero_offset if logit_offset is None else _to_float32_array(logit_offset),
        )

    def run_kernel(self, kernel_input: _KernelInput, weight: int) -> float:
        """Train, add `weight` times the delta to the delta sum, and return the rows' total loss."""
        sizes = kernel_input.batch_sizes
        if sizes[0] > self._max_batch_size:  # no batch is larger than the first
            self._max_batch_size = sizes[0]
            self._scratch = self._allocate(self._kernels.get_scratch_size(self._layers, sizes[0]))
        previous_step_count = self._step_count
        self._step_count += len(sizes)
        return self._kernels.train_mlp(
            self._layers,
            self._config,
            self._vectors,
            previous_step_count,
            *kernel_input,
            float(weight),
            self._scratch,
        )

    def clear_delta_sum(self) -> None:
        self._vectors[self._kernels.DELTA_SUM] = 0

    def copy_delta_sum(self) -> Tensors:
        return {name: part.clone() for name, part in self._delta_sum.items()}

    def reset_optimizer(self, state: list[Tensor] | None, learning_rate: float) -> None:
        self._config["lr"] = learning_rate
        self._step_count = 0  # the first step does not read the moments
        if state:
            *moments, step_count = state
            torch._foreach_copy_(self._moments, moments)
            self._step_count = int(step_count)

    def get_optimizer_state(self) -> list[Tensor]:
        return [*self._moments, torch.tensor(self._step_count)]


def _to_float32_array(values: Tensor) -> np.ndarray:
    return np.ascontiguousarray(values.numpy(force=True), np.float32)

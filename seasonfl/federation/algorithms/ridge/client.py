"""The client's task in ridge regression: the sufficient statistics of its unreported rows."""

import math
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seasonfl.features.normalization import FEATURE_NORM
from seasonfl.federation.algorithms.ridge.gaussian_mechanism import compute_noisy_statistics
from seasonfl.federation.algorithms.ridge.statistics import summarize_rows
from seasonfl.methods.messages import AggregatedUpdate, Broadcast, Update
from seasonfl.methods.unreported_rows import find_unreported_rows, take_unreported_rows
from seasonfl.models import features_and_scores
from seasonfl.privacy.row_level import RowLevel
from seasonfl.training.backends.dp_sgd import check_round_budget, deduplicate_rows
from seasonfl.training.client_state import ClientState
from seasonfl.training.replay_buffer import ReplayBuffer
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.selection import get_trainer
from seasonfl.training.trainer import ClientInput, TaskResult
from seasonfl.utils.randomness import create_generator
from seasonfl.utils.tensor_utils import Tensors, count_bytes, to_device

REPLICA_LOCK = threading.Lock()
"""The guard of the model replica, which the threads of one process share."""


def sum_statistics(
    spec: RunSpec, broadcast: Broadcast, clients: Sequence[ClientInput], recount_returning: bool
) -> TaskResult:
    """Sum the statistics of `clients`. With `recount_returning`, a returning row counts again."""
    round_number = broadcast.round.number
    with REPLICA_LOCK:
        get_trainer(spec).replica.load_weights(broadcast.weights)
    total = AggregatedUpdate()
    states = []
    for client in clients:
        state = ClientState(ReplayBuffer(round=round_number), dict(client.state.method))
        if spec.settings.privacy.protects_rows:
            statistics = _compute_noisy_statistics(spec, round_number, client, state.method)
        else:
            ids = client.data.get_current_ids(round_number)
            is_first_holder = client.data.is_first_holder
            indices = take_unreported_rows(ids, state.method, is_first_holder, recount_returning)
            statistics = _compute_statistics(spec, client, ids[indices])
        update = Update({}, extras=statistics)
        update.check_finite(round_number, client.name)
        total.add(AggregatedUpdate.from_update(update))
        if spec.control.communicates:
            total.costs["bytes_sent"] += count_bytes(update.extras)
            total.costs["bytes_received"] += broadcast.byte_count
        states.append(state)
    return TaskResult(total.to("cpu"), states)


def _compute_statistics(spec: RunSpec, client: ClientInput, ids: np.ndarray) -> Tensors:
    if not len(ids):
        return {}
    # The sender's key keeps the server from adding its mean and factor to another client's.
    rows = torch.cat(_get_features_and_targets(spec, client, ids), 1)
    return summarize_rows(rows, sender=str(client.number))


def _compute_noisy_statistics(
    spec: RunSpec, round_number: int, client: ClientInput, method_state: dict
) -> Tensors:
    """Compute noisy statistics whenever the schedule may have brought rows, even if it has not."""
    privacy = spec.privacy
    assert isinstance(privacy, RowLevel)
    check_round_budget(spec, client.state, round_number)
    data = client.data
    reported_rounds = method_state.get("reports", [])
    if data.get_position(round_number) in map(data.get_position, reported_rounds):
        return {}
    method_state["reports"] = [*reported_rounds, round_number]
    ids = data.get_current_ids(round_number)
    reported_ids = np.concatenate([ids[:0], *map(data.get_current_ids, reported_rounds)])
    ids = deduplicate_rows(data, ids[find_unreported_rows(ids, reported_ids, data.is_first_holder)])
    features, targets = _get_features_and_targets(spec, client, ids)
    rng = privacy.create_secret_generator(spec.seed, "training", round_number, data.key)
    add_noise = partial(privacy.add_noise, rng=rng)
    return compute_noisy_statistics(
        features, targets, _estimate_norm(spec), add_noise, privacy.noise_multiplier
    )


def _get_features_and_targets(
    spec: RunSpec, client: ClientInput, ids: np.ndarray
) -> tuple[Tensor, Tensor]:
    samples = client.data.samples
    features = _compute_features(spec, samples.get_inputs(ids))
    targets = spec.task.encode_labels(samples.get_targets(ids).numpy(force=True))
    return features, features.new_tensor(targets)


def _compute_features(spec: RunSpec, x: Tensor) -> Tensor:
    with REPLICA_LOCK:
        replica = get_trainer(spec).replica
        return replica.run_inference(lambda rows: features_and_scores(replica.model, rows)[0], x)


def _estimate_norm(spec: RunSpec) -> float:
    """Estimate the norm of a typical row's features, from synthetic rows."""
    [width] = spec.model.input_shape
    rows = create_generator(spec.seed, "typical rows").standard_normal((64, width), np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows *= FEATURE_NORM if spec.extractor else math.sqrt(width)
    x = to_device(torch.from_numpy(rows), spec.hardware.device)
    return float(_compute_features(spec, x).norm(dim=1).mean())

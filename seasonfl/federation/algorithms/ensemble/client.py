"""The clients' tasks: replies to the server's requests, or a fit without a server."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from seasonfl.data.drift.samples import Samples
from seasonfl.federation.algorithms.ensemble import mixture, replies
from seasonfl.federation.algorithms.ensemble.fit import EnsembleState, Options, PeriodFit, Progress
from seasonfl.federation.algorithms.ensemble.protocol import (
    AGE_COUNT,
    Request,
    StepRequest,
    Sums,
    SurveyRequest,
)
from seasonfl.federation.algorithms.trees.client import (
    get_keys,
    get_min_row_count,
    get_weights,
    load_rows,
    select_ids,
)
from seasonfl.methods.messages import AggregatedUpdate, Broadcast
from seasonfl.training.client_state import ClientState
from seasonfl.training.ensemble_model import (
    LINEAR_MEMBERS,
    STEP_EDGES,
    TRAINED_MEMBERS,
    EnsembleModel,
    InputMap,
)
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.trainer import ClientInput, TaskResult
from seasonfl.training.trees.forest import Forest
from seasonfl.utils.tensor_utils import count_bytes

_INPUT_BOUND = 2.0
_NAIVE_BOUND = 100.0
_MAX_RANKING_ROWS = 4096
"""The number of a client's rows from which it sums the column statistics."""


class _Memory(NamedTuple):
    """A client's `ClientState.algorithm`."""

    scored_stage: int = -1
    loss_sums: np.ndarray | float = 0.0
    """The results of `mixture.sum_losses` that the client withholds until they have enough rows."""
    ids: np.ndarray | None = None
    """During a round, the client's training rows."""
    design: replies.Design | None = None
    """During a round, the rows of the whole group, which its first client holds."""


def create_input_map(spec: RunSpec, round_number: int) -> InputMap:
    """Create the input map from the run's scaling. Naive forecasts stay in the targets' unit."""
    [feature_count] = spec.model.input_shape
    scaling = spec.get_rescaling(round_number).scaling
    mean = np.zeros(feature_count)
    spread = np.ones(feature_count)
    if scaling.std is not None and spec.extractor is None:
        mean[:] = scaling.mean
        spread[:] = scaling.std
    gain = 1 / np.where(spread > 0, spread, np.inf)
    bound = np.full(feature_count, _INPUT_BOUND)
    naive_columns = list(getattr(spec.task, "naive_columns", {}).values())
    mean[naive_columns] = 0
    gain[naive_columns] = gain[naive_columns] > 0
    bound[naive_columns] = _NAIVE_BOUND
    return InputMap(*map(torch.from_numpy, (mean, gain, bound)))


def create_initial_state(spec: RunSpec, options: Options) -> EnsembleState:
    """Create the untrained ensemble, whose trained members all give outputs of 0."""
    task = spec.task
    naive_columns = list(getattr(task, "naive_columns", {}).values())
    step_column = getattr(task, "step_column", None)
    step_columns = [] if step_column is None else [step_column]
    member_count = len(TRAINED_MEMBERS) + len(getattr(task, "naive_names", []))
    regime_count = (1 + len(STEP_EDGES) * len(step_columns)) * (1 + len(naive_columns))
    no_columns = torch.zeros(0, dtype=torch.int64)
    model = EnsembleModel(
        input_map=create_input_map(spec, 0),
        dense_columns=no_columns,
        sparse_columns=no_columns,
        naive_columns=torch.tensor(naive_columns, dtype=torch.int64),
        step_columns=torch.tensor(step_columns, dtype=torch.int64),
        projection=torch.zeros(1, 0),
        coefficients=torch.zeros(1, len(LINEAR_MEMBERS), task.output_size),
        tree_columns=no_columns,
        forest=Forest.create_empty(1, task.output_size).to_tensors(),
        layers={str(index): torch.zeros(0, 0) for index in range(len(options.hidden) + 1)},
        member_weights=torch.full((regime_count, member_count), 1 / member_count),
    )
    progress = Progress(
        evidence=torch.zeros(
            regime_count, len(mixture.create_candidates(member_count)) + 1, dtype=torch.float64
        ),
        is_class_known=torch.zeros(task.output_size, dtype=torch.bool),
        tree_stage=torch.tensor(-1),
    )
    return EnsembleState(model, progress)


def create_fit(
    spec: RunSpec, options: Options, previous: EnsembleState, round_number: int, round_count: int
) -> PeriodFit:
    input_map = create_input_map(spec, round_number)
    stage = spec.schedule.get_stage(round_number)
    loss_unit = getattr(spec.get_rescaling(round_number).task, "scale", 1.0) or 1.0
    return PeriodFit(options, previous, input_map, loss_unit, spec.seed, stage, round_count)


def sum_replies(spec: RunSpec, broadcast: Broadcast, clients: Sequence[ClientInput]) -> TaskResult:
    """Sum the replies of `clients` to the request in `broadcast`."""
    sums, states = _compute_sums(spec, broadcast.extras, broadcast.round.number, clients)
    total = AggregatedUpdate(sender_count=len(clients))
    total.extras = {name: torch.from_numpy(array) for name, array in sums.items()}
    if spec.control.communicates:
        total.costs["bytes_sent"] += len(clients) * count_bytes(sums)
        total.costs["bytes_received"] += len(clients) * broadcast.byte_count
    return TaskResult(total, states)


def is_unfitted(client: ClientInput, round_number: int) -> bool:
    """Return whether the client has yet to fit its own model in this round's period."""
    stage = client.data.schedule.get_stage(round_number)
    return stage > (client.state.algorithm or _Memory()).scored_stage


def fit_local_models(
    spec: RunSpec, broadcast: Broadcast, clients: Sequence[ClientInput], options: Options
) -> TaskResult:
    """Fit an ensemble for each of `clients` on its rows alone, and keep it in its state."""
    round_number = broadcast.round.number

    def fit_client(client: ClientInput) -> ClientState:
        def exchange(request: Request) -> Sums:
            nonlocal client
            sums, [state] = _compute_sums(spec, request, round_number, [client])
            client = client._replace(state=state)
            return sums

        weights = client.state.local
        previous = (
            EnsembleState.from_tensors(weights) if weights else create_initial_state(spec, options)
        )
        fit = create_fit(spec, options, previous, round_number, round_count=1)
        fit.run_round(exchange)
        return replace(client.state, local=fit.get_state().to_tensors())

    return TaskResult(AggregatedUpdate(sender_count=len(clients)), list(map(fit_client, clients)))


def _compute_sums(
    spec: RunSpec, request: Request, round_number: int, clients: Sequence[ClientInput]
) -> tuple[Sums, list[ClientState]]:
    if isinstance(request, SurveyRequest):
        return _survey_clients(spec, request, round_number, clients)
    # Sums over rows do not depend on who holds the rows, so a group computes them in one pass.
    states = [client.state for client in clients]
    design = states[0].algorithm.design
    if request.setup:
        design = _create_design(spec, request, spec.schedule.get_stage(round_number), clients)
        states = [replace(state, algorithm=state.algorithm._replace(ids=None)) for state in states]
    sums, design = replies.compute_step_sums(request, design)
    memory = states[0].algorithm._replace(design=None if request.is_last else design)
    return sums, [replace(states[0], algorithm=memory), *states[1:]]


def _survey_clients(
    spec: RunSpec, request: SurveyRequest, round_number: int, clients: Sequence[ClientInput]
) -> tuple[Sums, list[ClientState]]:
    samples = clients[0].data.samples  # a group shares one store
    stage = spec.schedule.get_stage(round_number)
    client_ids, buffers = zip(*(select_ids(spec, c, round_number) for c in clients), strict=True)
    memories = [client.state.algorithm or _Memory() for client in clients]
    ids = np.concatenate(client_ids)
    ages = _get_ages(samples, ids, stage)
    holders = np.repeat(np.arange(len(clients)), list(map(len, client_ids)))
    is_unscored = np.array([stage > memory.scored_stage for memory in memories])
    is_new = (ages == 0) & is_unscored[holders]
    new_rows = load_rows(samples, ids[is_new])
    client_sums = mixture.sum_losses(request.model, *new_rows[:3], holders[is_new], len(clients))
    sums = {
        "loss_sums": np.zeros(client_sums.shape[1:]),
        "age_counts": np.bincount(ages, minlength=AGE_COUNT),
        "weight_sum": get_weights(samples, ids).sum(keepdims=True),
    }
    min_row_count = get_min_row_count(spec)
    states = []
    for index, client in enumerate(clients):
        loss_sums = memories[index].loss_sums + client_sums[index]
        memory = _Memory(stage, loss_sums, client_ids[index])
        if loss_sums[:, -1].sum() >= min_row_count:
            sums["loss_sums"] += loss_sums
            memory = memory._replace(loss_sums=0.0)
        states.append(replace(client.state, buffer=buffers[index], algorithm=memory))
    class_count = spec.task.output_size if spec.task.has_classes else 0
    if class_count:
        sums["class_counts"] = np.bincount(samples.labels[ids], minlength=class_count)
    if request.ranks_columns:
        ranked_ids = np.concatenate([part[:_MAX_RANKING_ROWS] for part in client_ids])
        for chunk in np.array_split(ranked_ids, 1 + len(ranked_ids) // _MAX_RANKING_ROWS):
            rows = load_rows(samples, chunk)
            statistics = replies.sum_column_statistics(rows, request.input_map, class_count)
            sums |= {name: sums.get(name, 0) + array for name, array in statistics.items()}
    return sums, states


def _create_design(
    spec: RunSpec, request: StepRequest, stage: int, clients: Sequence[ClientInput]
) -> replies.Design:
    assert request.setup is not None
    samples = clients[0].data.samples  # a group shares one store
    size = get_min_row_count(spec)
    parts = [_merge_keys(samples, client.state.algorithm.ids, stage, size) for client in clients]
    ids, keys, ages = map(np.concatenate, zip(*parts, strict=True))
    kept = np.flatnonzero(replies.is_sampled(keys, ages, request.setup.tree_sample_rates))
    kept = kept[keys[kept].argsort(kind="stable")]
    rows = replies.Rows(*load_rows(samples, ids[kept])._replace(keys=keys[kept]), ages[kept])
    return replies.create_design(rows, request.setup, has_trees=request.trees is not None)


def _merge_keys(
    samples: Samples, ids: np.ndarray, stage: int, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one client's `ids`, keys and ages, with one key and age for each run of `size` rows.

    No sample or batch then holds a single row of the client, whose gradient would reveal it.
    """
    ages = _get_ages(samples, ids, stage)
    order = ages.argsort(kind="stable")
    firsts = order[np.minimum(np.arange(len(ids)) // size, max(len(ids) // size - 1, 0)) * size]
    return ids[order], get_keys(samples, ids[firsts]), ages[firsts]


def _get_ages(samples: Samples, ids: np.ndarray, stage: int) -> np.ndarray:
    period = samples.rows.training_period
    assert period is not None
    return (stage - period[ids % max(1, samples.row_count)]).clip(0, AGE_COUNT - 1)

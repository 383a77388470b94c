"""Runs the round loop with simulated clients, whose tasks are computed by workers."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from operator import attrgetter, methodcaller

import psutil

from seasonfl.federation.evaluation import create_evaluators
from seasonfl.federation.evaluation.forward import (
    PeriodReply,
    PeriodRequest,
    PeriodScorer,
    has_forward_scores,
)
from seasonfl.federation.evaluation.predictor import Predictor
from seasonfl.federation.job import Job
from seasonfl.federation.loop import run_rounds
from seasonfl.federation.state import RunState
from seasonfl.federation.workers import (
    Workers,
    create_derived_workers,
    group_clients,
    instrument_workers,
    select_nonempty_clients,
)
from seasonfl.methods import ServerState
from seasonfl.methods.messages import AggregatedUpdate, Broadcast
from seasonfl.training.client_state import ClientState
from seasonfl.training.group_size import GroupSize, get_default_group_size
from seasonfl.training.trainer import ClientInput, TaskResult
from seasonfl.utils.errors import InputError
from seasonfl.utils.tensor_utils import Tensors, count_bytes

_INITIAL_CLIENT_STATE = ClientState()


def simulate_rounds(
    job: Job,
    workers: Workers,
    state: RunState | None = None,
    simulate_refit: Callable[[Job, Workers, RunState | None], Iterator[RunState]] | None = None,
) -> Iterator[RunState]:
    """Yield the state after each round of `job`. Passing one back in resumes from it."""
    state = state or RunState(next(workers(_initialize_server, job, None, [None])))
    for _ in run_rounds(job.spec, job.algorithm, Simulator(job, workers, state), state):
        if job.refit and state.server.round.number == job.spec.schedule.round_count:
            # The saved model also learns the labels that the scored run had to leave out.
            initial_state = deepcopy(state) if job.refit.is_continuation else None
            refit_workers = create_derived_workers(workers, job, attrgetter("refit_job"))
            simulate = simulate_refit or simulate_rounds
            *_, state.refit_state = simulate(job.refit_job, refit_workers, initial_state)
        yield state


class Simulator:
    """The `Runtime` of a job, which has the rows of all clients and the test set."""

    def __init__(self, job: Job, workers: Workers, state: RunState) -> None:
        self.has_forward_scores = job.is_scored and has_forward_scores(job)
        self._job = job
        self._scorer = PeriodScorer(job)
        self._workers = instrument_workers(workers, state.costs)
        self._state = state
        self._evaluators = create_evaluators(job)
        self._predictor = self._create_predictor()
        # Only workers create trainers.
        [self._group_size] = workers(_get_group_size, job, None, [None])

    @property
    def client_count(self) -> int:
        return self._job.count_joined_clients(self._state.server.round.number + 1)

    def create_cohort(self, round_number: int, clients: list[int]) -> "SimulatedCohort":
        job = self._job
        state = self._state
        workers = create_derived_workers(self._workers, job, methodcaller("get_view", round_number))
        if job.spec.uses_client_sample:
            sample = job.get_client_sample(job.spec.schedule.get_stage(round_number))
            clients = sorted(set(clients).intersection(sample.tolist()))
        traits = job.algorithm.traits
        if traits.keeps_all_rows:
            if traits.refits_per_phase and _is_superseded(job, round_number):
                clients = []
        # Under example-level DP, the absence of a reply would reveal that a client has no rows.
        elif not job.spec.settings.privacy.protects_rows:
            clients = select_nonempty_clients(job, round_number, clients)
        weights = state.server.weights
        state.detector.detect_drift(job, workers, round_number, weights, clients, state.clients)
        return SimulatedCohort(job, workers, state, clients, self._group_size)

    def get_phase_classes(self, phase: int) -> list[int]:
        return self._job.get_phase_classes(phase)

    def score_period(self, request: PeriodRequest) -> PeriodReply:
        state = self._state
        predictor = self._predictor
        reply = self._scorer.score_model(request, predictor, state.pending_rows, state.examples)
        if self._job.has_client_sample and "row_count" in reply.statistics:
            reply.statistics["sample.scores"] = self._scorer.score_sample(request, predictor)
        return reply

    def evaluate_after_round(self, round_number: int, has_changed: bool) -> None:
        if has_changed:
            self._predictor = self._create_predictor()
        self._predictor.calibration = self._state.prequential.calibration
        for evaluator in self._evaluators:
            evaluator.evaluate_after_round(round_number, self._predictor, self._state.history)

    def _create_predictor(self) -> Predictor:
        algorithm = self._job.algorithm
        server = self._state.server
        return Predictor(
            self._job,
            self._workers,
            Broadcast.from_server(server),
            self._state.get_client_weights(algorithm),
            algorithm.get_model_keys(server),
        )


@dataclass(frozen=True)
class SimulatedCohort:
    """Sends `clients` to the workers in groups, and keeps their states and costs in `state`."""

    job: Job
    workers: Workers
    state: RunState
    clients: list[int]
    group_size: GroupSize

    def sum_replies(self, task: str, request: Broadcast) -> AggregatedUpdate:
        total = AggregatedUpdate()
        for _, result in self._run_task(task, request, self.group_size):
            total.add(result.total)
        return total

    def gather_replies(self, task: str, request: Broadcast) -> dict[int, Tensors]:
        replies: dict[int, Tensors] = {}
        for group, result in self._run_task(task, request, get_default_group_size(self.job.spec)):
            replies.update(zip(group, result.replies, strict=True))
            check_memory(len(self.clients) * count_bytes(result.replies) // len(group))
        return replies

    def _run_task(
        self, task: str, request: Broadcast, group_size: GroupSize
    ) -> Iterator[tuple[list[int], TaskResult]]:
        job = self.job
        round_number = request.round.number
        clients = self.clients
        if applies := job.algorithm.client_tasks[task].applies:
            inputs = (_create_input(job, client, self._get_state(client)) for client in clients)
            clients = [client.number for client in inputs if applies(client, round_number)]
        client_groups = group_clients(job, round_number, clients, group_size)
        items = ({client: self._get_state(client) for client in group} for group in client_groups)
        results = self.workers(_run_group, job, (task, request), items) if clients else iter(())
        for result, group in zip(results, client_groups, strict=True):
            self.state.clients.update(zip(group, result.states, strict=True))
            self.state.costs.update(result.total.costs)
            self.state.server.logs.merge(result.total.logs)
            tensors = ([s.method, s.local] for s in result.states if s.method or s.local)
            check_memory(job.split.client_count * max(map(count_bytes, tensors), default=0))
            yield group, result

    def _get_state(self, client: int) -> ClientState:
        return self.state.clients.get(client, _INITIAL_CLIENT_STATE)


def check_memory(client_state_bytes: int) -> None:
    """Raise InputError if the clients' state would not fit in memory."""
    # A quarter leaves room for a checkpoint's copy and for the runs beside this one.
    if client_state_bytes > 2**28 and client_state_bytes > psutil.virtual_memory().total / 4:
        raise InputError(
            f"the clients' state would take {client_state_bytes / 2**30:.1f} GiB, over a quarter "
            "of this machine's memory; use fewer clients or a smaller model"
        )


def _is_superseded(job: Job, round_number: int) -> bool:
    """Return whether the fit of this phase is unscored, and a later one is sure to replace it."""
    spec = job.spec
    is_last_stage = spec.schedule.get_stage(round_number) == len(spec.schedule.order) - 1
    is_federated = spec.control.communicates and spec.settings.federation.has_fixed_cohort
    return is_federated and not (job.is_scored or is_last_stage)


def _create_input(job: Job, client: int, state: ClientState) -> ClientInput:
    return ClientInput(client, job.get_client_name(client), job.get_client_data(client), state)


def _run_group(
    job: Job, common: tuple[str, Broadcast], states: dict[int, ClientState]
) -> TaskResult:
    task, request = common
    clients = [_create_input(job, client, state) for client, state in states.items()]
    return job.algorithm.client_tasks[task].run(job.spec, request, clients)


def _initialize_server(job: Job, *_: None) -> ServerState:
    return job.algorithm.initialize_state(job.spec)


def _get_group_size(job: Job, *_: None) -> GroupSize:
    return job.algorithm.get_group_size(job.spec)

"""The round loop, which the simulator and Flower share. It is the paper's Algorithm 1."""

from collections.abc import Iterator
from typing import Protocol

from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.cohort import Cohort
from seasonfl.federation.evaluation.forward import PeriodReply, PeriodRequest, needs_threshold
from seasonfl.federation.evaluation.thresholds import get_output_kind
from seasonfl.federation.rescaling import rescale_state
from seasonfl.federation.sampling import sample_clients
from seasonfl.federation.state import RunState
from seasonfl.methods import Round
from seasonfl.training.run_spec import RunSpec


class Runtime(Protocol):
    """Where the clients and the test rows are: in the simulator, or on Flower's nodes."""

    has_forward_scores: bool

    @property
    def client_count(self) -> int:
        """The number of clients to sample from in the next round."""

    def create_cohort(self, round_number: int, clients: list[int]) -> Cohort:
        """Return the cohort of the sampled `clients`, after any drift tests on them."""

    def get_phase_classes(self, phase: int) -> list[int]:
        """Return the classes that the clients train on in `phase`."""

    def score_period(self, request: PeriodRequest) -> PeriodReply:
        """Return the sum of all clients' `PeriodScorer.score_period` for the current model."""

    def evaluate_after_round(self, round_number: int, has_changed: bool) -> None:
        """Score the model. Unless it `has_changed`, earlier predictions may be reused."""


def run_rounds(
    spec: RunSpec, algorithm: FederatedAlgorithm, runtime: Runtime, state: RunState
) -> Iterator[RunState]:
    """Run the rounds that `state` has not completed, and yield it after each."""
    server = state.server
    for round_number in range(server.round.number + 1, spec.schedule.round_count + 1):
        period = spec.schedule.get_stage(round_number)
        is_first_cycle = period < len(spec.schedule.phases)
        is_new_period = is_first_cycle and spec.schedule.is_stage_start(round_number)
        if runtime.has_forward_scores and is_new_period:
            _score_period(spec, runtime, state, period)
        is_rescaled = rescale_state(spec, algorithm, state, round_number)

        clients = sample_clients(spec, round_number, runtime.client_count)
        cohort = runtime.create_cohort(round_number, clients)
        server.client_count = runtime.client_count
        server.round = _get_next_round(spec, state)
        has_changed = algorithm.run_round(spec, server, cohort)  # see algorithms/gradient.py
        logged_values = server.logs.pop_means()
        if spec.privacy.is_publishable("logged"):
            state.logged_values.append(logged_values)

        if spec.schedule.is_stage_start(round_number):
            server.seen_classes.update(
                runtime.get_phase_classes(spec.schedule.get_phase(round_number))
            )
        runtime.evaluate_after_round(round_number, has_changed or is_rescaled)
        is_last_round = round_number == spec.schedule.round_count
        if is_last_round and not state.prequential.periods:
            _calibrate_on_held_out_rows(spec, runtime, state)
        yield state


def _score_period(spec: RunSpec, runtime: Runtime, state: RunState, period: int | None) -> None:
    request = state.prequential.create_request(spec, period, get_output_kind(spec))
    state.prequential.add_reply(spec, request, runtime.score_period(request))


def _calibrate_on_held_out_rows(spec: RunSpec, runtime: Runtime, state: RunState) -> None:
    """Fit the intervals or the offsets of a saved model that has no past periods to use."""
    is_needed = not spec.task.has_classes or needs_threshold(spec, get_output_kind(spec))
    is_unchanged = len(spec.schedule.transforms) == 1 or not spec.task.has_classes
    if is_needed and is_unchanged and spec.privacy.is_publishable("calibration"):
        for _ in range(2):  # the first fits the scale or the class shares that the second uses
            _score_period(spec, runtime, state, None)


def _get_next_round(spec: RunSpec, state: RunState) -> Round:
    """Return the next round's position between phase boundaries, scheduled or detected."""
    previous = state.server.round
    number = previous.number + 1
    if spec.settings.detection.boundaries:
        # Consecutive alarms are one change, and any round may turn out to end a phase.
        alarms = state.detector.alarms
        is_phase_start = number in alarms and number - 1 not in alarms
        may_end_phase = True
    else:
        is_phase_start = number > 1 and spec.schedule.is_stage_start(number)
        may_end_phase = spec.schedule.is_stage_end(number)
    age = 0 if is_phase_start or number == 1 else previous.age + 1
    return Round(number, previous.stage + is_phase_start, age, may_end_phase)

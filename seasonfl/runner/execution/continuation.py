"""Continuation of a run on a table that has grown, with the same bits as a run from the start.

Training resumes after the last period whose training rows are unchanged. Scores may change from
an earlier period on, since a curve looks at the next period and a forecast's labels arrive late.
These scores are computed again from the stored models of their rounds, without training.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.evaluation.predictor import Predictor
from seasonfl.federation.job import Job
from seasonfl.federation.loop import run_rounds
from seasonfl.federation.simulator import Simulator, simulate_rounds
from seasonfl.federation.state import RunState
from seasonfl.federation.workers import Workers
from seasonfl.methods import ServerState
from seasonfl.methods.messages import Broadcast
from seasonfl.methods.traits import Traits
from seasonfl.runner.execution.checkpoint_store import MAX_BYTES, CheckpointStore
from seasonfl.runner.execution.period_digests import compute_period_digests, has_stable_scores
from seasonfl.utils import file_dependencies
from seasonfl.utils.tensor_utils import Tensors, count_bytes

_TRAINING_FIELDS = ("server", "clients", "detector", "costs", "logged_values")
"""The fields of `RunState` that training reads. Evaluation alone uses the others."""


class Continuation:
    """The checkpoints of a job by period, which it shares with its runs on fewer or more rows."""

    def __init__(self, job: Job, path: Path) -> None:
        self.path = path
        self.digests = compute_period_digests(job)
        self._training = CheckpointStore(path, "training" if job.is_scored else "refit")
        self._evaluation = CheckpointStore(path, "evaluation")
        self._models = CheckpointStore(path, "models")
        self._first_model_round = _get_first_model_round(job)

    def save_round(self, job: Job, state: RunState) -> None:
        """Store what a later run may need of `state`."""
        schedule = job.spec.schedule
        round_number = state.server.round.number
        period = schedule.get_stage(round_number)
        if job.is_scored and round_number >= self._first_model_round:
            models = _get_models(job, state)
            if count_bytes(models) * (schedule.round_count - round_number) <= MAX_BYTES:
                self._models.save_entry(round_number, self.digests.training[period], models)
        if not schedule.is_stage_end(round_number):
            return
        fields = vars(state.to_checkpoint(job.spec.privacy))
        training = {name: fields[name] for name in _TRAINING_FIELDS}
        dependencies = file_dependencies.recorded.copy() if job.spec.has_user_code else None
        if job.is_scored:
            self._save_evaluation(period, state)
            self._models.delete_entries(0, min(self._first_model_round, round_number))
        self._training.save_period(period, self.digests.training, (training, dependencies))

    def restore_state(self, job: Job, workers: Workers) -> RunState | None:
        """Return the latest state of `job` that the checkpoints give, before its last period."""
        for period in self._training.find_periods(self.digests.training[:-1]):
            entry = self._training.load_entry(period, self.digests.training[period])
            if entry is None:
                continue
            training, dependencies = entry
            if dependencies:
                if not dependencies.is_current():
                    break
                file_dependencies.recorded.merge(dependencies)
            evaluation = self._restore_evaluation(job, workers, period) if job.is_scored else {}
            if evaluation is not None:
                self.delete_after(job, job.spec.schedule.ends[period])
                return RunState(**training, **evaluation)
        self.delete_after(job, 0)
        return None

    def has_checkpoints(self) -> bool:
        return bool(self._training.list_digests())

    def delete_after(self, job: Job, round_number: int) -> None:
        """Delete later entries, since a user's files or secret noise may make this run differ."""
        period = job.spec.schedule.get_stage(round_number + 1)
        self._training.delete_entries(period)
        if job.is_scored:
            self._evaluation.delete_entries(period)
            self._models.delete_entries(round_number + 1)

    def _save_evaluation(self, period: int, state: RunState) -> None:
        self._evaluation.save_period(period, self.digests.evaluation, _get_evaluation(state))

    def _restore_evaluation(self, job: Job, workers: Workers, period: int) -> dict[str, Any] | None:
        """Return the evaluation's fields after `period`, or None if a needed model is missing."""
        schedule = job.spec.schedule
        digests = self.digests.evaluation[: period + 1]
        entries = (
            (schedule.ends[index], self._evaluation.load_entry(index, digests[index]))
            for index in self._evaluation.find_periods(digests)
        )
        start_round, evaluation = next((entry for entry in entries if entry[1]), (0, {}))
        if start_round == schedule.ends[period]:
            return evaluation
        stored_digests = self._models.list_digests()
        rounds = range(max(start_round, 1), schedule.ends[period] + 1)
        if any(stored_digests.get(number) != self._get_digest(job, number) for number in rounds):
            return None
        server = ServerState({}, [])
        server.round = server.round._replace(number=start_round)
        state = RunState(server, **evaluation)
        try:
            runtime = _ReplayRuntime(job, workers, state, self)
            for _ in run_rounds(job.spec, _NoTraining(), runtime, state):
                if schedule.is_stage_end(server.round.number):
                    self._save_evaluation(schedule.get_stage(server.round.number), state)
                if server.round.number == rounds[-1]:
                    break
        except _MissingModelsError:
            return None
        return _get_evaluation(state)

    def load_models(self, job: Job, round_number: int) -> tuple[Any, ...]:
        """Load the arguments of the `Predictor` after `round_number`."""
        models = self._models.load_entry(round_number, self._get_digest(job, round_number))
        if models is None:
            raise _MissingModelsError
        return models

    def _get_digest(self, job: Job, round_number: int) -> str:
        return self.digests.training[job.spec.schedule.get_stage(round_number)]


def continue_rounds(
    job: Job, workers: Workers, state: RunState | None, continuation: Continuation | None
) -> Iterator[RunState]:
    """Run `simulate_rounds`, and store its states in `continuation`, if there is one."""
    if continuation is None:
        yield from simulate_rounds(job, workers, state)
        return
    simulate_refit = partial(_continue_refit, continuation.path)
    for latest in simulate_rounds(job, workers, state, simulate_refit):
        continuation.save_round(job, latest)
        yield latest


def _continue_refit(
    path: Path, job: Job, workers: Workers, state: RunState | None
) -> Iterator[RunState]:
    """Run a refit. One that has no initial `state` trains on all periods, so it is continued."""
    if state or not job.has_chronological_table:
        return simulate_rounds(job, workers, state)
    continuation = Continuation(job, path)
    return continue_rounds(job, workers, continuation.restore_state(job, workers), continuation)


def _get_first_model_round(job: Job) -> int:
    """Return the first round whose models a run on more rows may have to score again."""
    train = job.data.train
    schedule = job.spec.schedule
    if not has_stable_scores(job) or train.period is None or train.training_period is None:
        return 1
    # The last period, those that await labels, and the one whose curve looks at them.
    open_period_count = 2 + max(1, int((train.training_period - train.period).max()))
    # The retained checkpoint before them may be up to three times as old.
    period_count = open_period_count * (1 if open_period_count < 4 else 3)
    return schedule.get_first_round(max(0, len(schedule.order) - period_count)) - 1


def _get_models(job: Job, state: RunState) -> tuple[Any, ...]:
    server = state.server
    client_weights = state.get_client_weights(job.algorithm)
    return Broadcast.from_server(server), client_weights, job.algorithm.get_model_keys(server)


def _get_evaluation(state: RunState) -> dict[str, Any]:
    fields = vars(replace(state, refit_state=None))
    return {name: value for name, value in fields.items() if name not in _TRAINING_FIELDS}


class _MissingModelsError(Exception):
    """A stored model is corrupt."""


class _NoTraining(FederatedAlgorithm):
    @property
    def traits(self) -> Traits:
        return Traits(has_network=False)

    def run_round(self, *_: Any) -> bool:
        return True

    def rescale_outputs(self, weights: Tensors, gain: float, offset: float) -> Tensors:
        return weights


class _ReplayRuntime(Simulator):
    """A simulator that evaluates the stored models of each round."""

    def __init__(
        self, job: Job, workers: Workers, state: RunState, continuation: Continuation
    ) -> None:
        self._continuation = continuation
        super().__init__(job, workers, state)

    def create_cohort(self, round_number: int, clients: list[int]) -> Any:
        return None

    def _create_predictor(self) -> Predictor:
        # The first period is never scored, so the initial model is not stored.
        round_number = max(self._state.server.round.number, 1)
        models = self._continuation.load_models(self._job, round_number)
        return Predictor(self._job, self._workers, *models)

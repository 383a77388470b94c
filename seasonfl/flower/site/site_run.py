"""A site's half of a run: the tasks that train, score and save on the site's own rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from seasonfl.data.agreement import MIN_ROWS, count_min_examples
from seasonfl.federation.algorithms.ridge import RidgeRegression
from seasonfl.federation.evaluation.forward import PendingRows, PeriodScorer
from seasonfl.federation.evaluation.predictor import Predictor
from seasonfl.federation.job import Job
from seasonfl.federation.rescaling import rescale_state
from seasonfl.federation.simulator import Simulator
from seasonfl.federation.state import RunState
from seasonfl.federation.workers import has_too_few_rows, map_in_process
from seasonfl.flower.bundles.checkpoints import RunCheckpoints
from seasonfl.flower.bundles.manifest import ClientManifest
from seasonfl.flower.bundles.validation import UNMASKED_HINT
from seasonfl.flower.messages import forward_sums, held_out, protocol, updates
from seasonfl.flower.site.privacy_ledger import answer_once
from seasonfl.methods import Round
from seasonfl.methods.messages import AggregatedUpdate, Broadcast
from seasonfl.runner.baselines import Baseline
from seasonfl.runner.baselines.constant import compute_label_sums
from seasonfl.training.client_state import ClientState
from seasonfl.utils.errors import RunFailed


@dataclass
class SiteState:
    """The content of a site's checkpoint."""

    client: ClientState = field(default_factory=ClientState)
    scaled_round: int = 0
    """The round under whose scaling `client.local` predicts."""
    pending_rows: dict[str, PendingRows] = field(default_factory=dict)
    reported_labels: np.ndarray = field(default_factory=partial(np.zeros, 0, int))
    """The indices of the training rows in the latest label sums."""


class SiteRun:
    """The site with index `client` in one run of `job`, which has no other site's rows."""

    def __init__(
        self, bundle_directory: Path, manifest: ClientManifest, run: str, job: Job, client: int
    ) -> None:
        self.state = SiteState()
        self.checkpoints = RunCheckpoints(bundle_directory, run, job)
        self._bundle_directory = bundle_directory
        self._manifest = manifest
        self._job = job
        self._client = client
        self._is_private = job.spec.settings.privacy.protects_rows
        self._scorer = PeriodScorer(job)
        self._run_state = RunState(job.algorithm.initialize_state(job.spec))
        self._simulator = Simulator(job, map_in_process, self._run_state)

    @property
    def tasks(self) -> dict[str, Callable[[Any], Any]]:
        """The tasks that the server may request. Under DP, only noised updates leave the site."""
        if self._is_private:
            return {protocol.TRAIN_TASK: self._train, protocol.SAVE_TASK: lambda _: True}
        return {
            protocol.TRAIN_TASK: self._train,
            protocol.SAVE_TASK: self._save_state,
            protocol.LABELS_TASK: self._sum_labels,
            protocol.FORWARD_TASK: self._score_period,
            protocol.HELD_OUT_TASK: self._score_held_out_rows,
        }

    def has_rows_between(self, start_round: int, end_round: int) -> bool:
        """Return whether the site has rows after `start_round`, up to `end_round`."""
        data = self._job.get_client_data(self._client)
        rounds = range(start_round + 1, end_round + 1)
        return any(len(data.get_current_ids(round_number)) for round_number in rounds)

    def _save_state(self, checkpoint_id: protocol.CheckpointId) -> bool:
        self.checkpoints.save_round(checkpoint_id.round_number, self.state, checkpoint_id.nonce)
        return True

    def _train(self, request: protocol.TrainRequest) -> Any:
        job = self._job
        if self._manifest.masks_sums and not request.is_sum:
            raise RunFailed(f"task {request.task!r} {UNMASKED_HINT}")
        round_number = request.broadcast.round.number
        if not 1 <= round_number <= (round_count := job.spec.schedule.round_count):
            raise RunFailed(f"round must be from 1 to {round_count}, got {round_number}")
        if self._is_private:
            return answer_once(self._bundle_directory, request, partial(self._run_task, request))
        has_algorithm_minimum = (
            job.algorithm.traits.keeps_all_rows or not job.spec.control.communicates
        )
        if not has_algorithm_minimum and has_too_few_rows(
            job, round_number, self._client, MIN_ROWS
        ):
            return protocol.Notice(
                f"it trains on no fewer than {MIN_ROWS} rows, so it skips some rounds; "
                f"federation.min_rows = {MIN_ROWS} makes the simulator do the same"
            )
        self._rescale_local_weights(round_number)
        reply, self.state.client = self._run_task(request, self.state.client)
        return reply

    def _run_task(
        self, request: protocol.TrainRequest, client_state: ClientState
    ) -> tuple[Any, ClientState]:
        """Return the reply to `request`, and the client's next state."""
        schedule = self._job.spec.schedule
        number = request.broadcast.round.number
        # The stage comes from the site's own schedule, as DP accounting assumes.
        age, _ = schedule.get_stage_progress(number)
        position = Round(number, schedule.get_stage(number), age, schedule.is_stage_end(number))
        broadcast = request.broadcast._replace(round=position)
        states = self._run_state.clients
        states[self._client] = client_state
        cohort = self._simulator.create_cohort(number, [self._client])
        costs = self._run_state.costs
        logs = self._run_state.server.logs
        costs.clear()
        logs.clear()
        if not request.is_sum:
            tensors = cohort.gather_replies(request.task, broadcast).get(self._client)
            totals = (
                AggregatedUpdate() if self._is_private else AggregatedUpdate(costs=costs, logs=logs)
            )
            reply = None if tensors is None else (tensors, updates.flatten_update(totals))
            return reply, states[self._client]
        update = cohort.sum_replies(request.task, broadcast)
        if not (update.sums or update.extras or update.sender_count):
            return None, states[self._client]
        if self._is_private:  # the costs follow from the row count
            update.costs.clear()
        if not self._job.spec.control.communicates:  # no minimum applies to the rows behind them
            update.logs.clear()
        is_ridge = isinstance(self._job.algorithm, RidgeRegression)
        if self._manifest.masks_sums and is_ridge and update.extras and not self._is_private:
            update.extras = updates.to_raw_moments(update.extras)
        return updates.separate_counters(updates.flatten_update(update)), states[self._client]

    def _rescale_local_weights(self, round_number: int) -> None:
        """Apply the changes of scaling up to `round_number` to the weights that the site keeps."""
        state = self.state
        if state.client.local:
            self._run_state.clients[self._client] = state.client
            for number in range(state.scaled_round + 1, round_number + 1):
                rescale_state(self._job.spec, self._job.algorithm, self._run_state, number)
            state.client = self._run_state.clients[self._client]
        state.scaled_round = round_number

    def _sum_labels(self, period: int) -> dict[str, np.ndarray]:
        """Sum the labels that are known before `period`, in increments of at least `MIN_ROWS`."""
        indices = np.flatnonzero(np.less(self._job.data.train.training_period, period))  # type: ignore[arg-type]
        if len(indices) >= len(self.state.reported_labels) + MIN_ROWS:
            self.state.reported_labels = indices
        return {"labels": compute_label_sums(self._job, self.state.reported_labels)}

    def _score_period(self, request: protocol.ForwardRequest) -> protocol.SumTerms:
        predictor = self._create_predictor(request.model)
        replies = forward_sums.score_period(
            self._scorer, predictor, self._baselines, request, self.state.pending_rows
        )
        row_count = sum(map(len, self._scorer.get_rows(request.period.period)))
        min_count = count_min_examples(self._job.data, self._job.spec.settings.data)
        is_withheld = 0 < row_count < min_count
        arrays = forward_sums.flatten_statistics(replies, not is_withheld)
        arrays[forward_sums.WITHHELD_KEY] = np.array(int(is_withheld))
        if is_withheld or self._manifest.secure:
            return protocol.SumTerms(arrays, {})
        return protocol.SumTerms(arrays, forward_sums.flatten_client_scores(replies))

    def _score_held_out_rows(self, request: protocol.HeldOutRequest) -> Any:
        if len(self._job.data.test) < held_out.MIN_SITE_ROWS:
            return protocol.Notice(
                f"it has fewer than {held_out.MIN_SITE_ROWS} held-out rows, so the curves omit it"
            )
        predictor = self._create_predictor(request.model)
        predictor.calibration = request.calibration
        job = self._job
        round_number = request.model.round.number
        statistics: Any = held_out.compute_statistics(job, round_number, predictor)
        if round_number < job.spec.schedule.round_count or self._manifest.secure:
            return statistics
        score = np.array(held_out.score_site(job, statistics), float)  # None becomes NaN
        return protocol.SumTerms(statistics, {held_out.SITE_SCORE_KEY: score})

    def _create_predictor(self, model: Broadcast) -> Predictor:
        self._rescale_local_weights(model.round.number)
        local = self.state.client.local
        return Predictor(self._job, map_in_process, model, {self._client: local} if local else {})

    @cached_property
    def _baselines(self) -> dict[str, Baseline]:
        return forward_sums.create_site_baselines(self._job, self._manifest.baselines)

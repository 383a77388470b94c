"""Execution of uncached jobs, and tracking of their outcomes."""

from collections.abc import Callable
from contextlib import closing

from seasonfl.data.dataset import format_count
from seasonfl.federation.job import Job
from seasonfl.federation.run_output import RunOutput
from seasonfl.results.experiment_result import RunError
from seasonfl.results.run_result import RunResult
from seasonfl.runner.execution.cache import RunCache
from seasonfl.runner.execution.dask_executor import DaskExecutor
from seasonfl.runner.execution.failures import record_error, summarize_error
from seasonfl.runner.execution.local_executor import LocalExecutor
from seasonfl.runner.execution.progress import ProgressDisplay, print_line
from seasonfl.runner.execution.round_callbacks import RoundCallbacks
from seasonfl.runner.planning.feature_extraction import iterate_job_batches
from seasonfl.utils.errors import RunFailed

StartCallback = Callable[[list[Job], RunCache, int], None]
"""A function of the jobs that are about to be computed, their cache and the worker count."""


class RunTracker:
    """The outcomes of the jobs run so far: `records` and `errors`, by job key."""

    def __init__(
        self,
        executor: LocalExecutor | DaskExecutor,
        cache: RunCache,
        callbacks: RoundCallbacks,
        on_start: StartCallback | None = None,
    ) -> None:
        self._on_start = on_start
        self.callbacks = callbacks
        self.executor = executor
        self.cache = cache
        self.records: dict[str, RunResult] = {}
        self.errors: dict[str, Exception] = {}
        self.reported_errors: dict[str, Exception] = {}
        """The errors that make the command fail, by run name."""

    def run_jobs(self, jobs: list[Job]) -> None:
        """Run each distinct job in `jobs` that has neither an outcome nor a cache entry."""
        uncached: dict[str, Job] = {}
        for job in jobs:
            if self._has_outcome(job) or job.key in uncached:
                continue
            if output := self.cache.load_output(job):
                self.records[job.key] = output.record
            else:
                self.cache.check_privacy_budget(job)
                uncached[job.key] = job
        for job in jobs:
            if job.key in self.records:
                self.callbacks.report_result(job, self.records[job.key])
        if not jobs:
            return
        hardware = self.executor.hardware
        reused_count = len(jobs) - len(uncached)
        print_line(
            f"{format_count(len(uncached), 'run')} to compute on {hardware.name}; "
            f"{reused_count} cached or identical."
        )
        if not uncached:
            return
        if self._on_start:
            self._on_start(list(uncached.values()), self.cache, self.executor.workers)
        # A centralized run has one client and cannot be parallelized, so it starts first.
        ordered = sorted(uncached.values(), key=lambda job: job.split.client_count > 1)
        while pending := [job for job in ordered if not self._has_outcome(job)]:
            try:
                batch = next(iterate_job_batches(pending, self.executor.workers))
            except RunFailed as error:  # from the first job's extractor
                extractor = pending[0].spec.extractor
                self.errors |= {
                    job.key: error for job in pending if job.spec.extractor == extractor
                }
                continue
            self._run_batch(batch)
            batch.clear()  # frees its features before the next batch is extracted

    def _has_outcome(self, job: Job) -> bool:
        return job.key in self.records or job.key in self.errors

    def _run_batch(self, jobs: list[Job]) -> None:
        with (
            closing(ProgressDisplay(jobs, self.callbacks.report_state)) as progress,
            closing(self.executor.run_jobs(jobs, self.cache, progress)) as outcomes,
        ):
            for job, outcome in outcomes:
                if isinstance(outcome, RunOutput):
                    self.cache.save_output(job, outcome)
                    self.records[job.key] = outcome.record
                    self.callbacks.report_result(job, outcome.record)
                    progress.report_run(job, _format_final_score(job, outcome.record))
                else:
                    self.errors[job.key] = outcome
                    progress.report_run(job, summarize_error(outcome))

    def report_errors(self, jobs: list[Job]) -> list[RunError]:
        """Add the errors of `jobs` to `reported_errors`, and describe them for the metrics."""
        failed = [job for job in jobs if job.key in self.errors]
        self.reported_errors |= {job.name: self.errors[job.key] for job in failed}
        return [record_error(job, self.errors[job.key]) for job in failed]

    def get_records(self, jobs: list[Job]) -> list[RunResult]:
        """Return the records of those `jobs` that finished."""
        return [self.records[job.key] for job in jobs if job.key in self.records]

    def load_output(self, job: Job) -> RunOutput:
        """Load the output of the finished `job`, whose weights are not kept in memory."""
        output = self.cache.load_output(job)
        assert output is not None
        return output


def _format_final_score(job: Job, record: RunResult) -> str:
    metric = job.spec.metric
    text = f"finished at {metric.format_value(record.get_final_score(metric))}"
    if not record.forward:
        return text
    return f"{text} on the held-out rows" if len(job.data.test) else f"{text} on the last period"

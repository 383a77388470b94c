"""Job execution on this machine: in the calling thread, or in threads that share a pool."""

from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path

import loky
import threadpoolctl

from seasonfl.federation.job import Job
from seasonfl.federation.run_output import RunOutput, build_run_output
from seasonfl.federation.state import RunState
from seasonfl.runner.execution.cache import RunCache
from seasonfl.runner.execution.continuation import continue_rounds
from seasonfl.runner.execution.failures import to_portable_error
from seasonfl.runner.execution.in_process import emulate_worker
from seasonfl.runner.execution.progress import ProgressDisplay
from seasonfl.runner.execution.scheduling import schedule_rounds
from seasonfl.runner.execution.worker_pool import WorkerPool
from seasonfl.utils.errors import RunFailed
from seasonfl.utils.files.output_directory import SCRATCH_DIRECTORY
from seasonfl.utils.hardware import detect_hardware, use_single_thread

Outcome = RunOutput | Exception


class LocalExecutor:
    """An executor whose worker pool persists across `run_jobs` calls, until `close`."""

    def __init__(self, device: str, workers: int | None) -> None:
        self.hardware = detect_hardware(device)
        # One worker nearly saturates a GPU, and GPU memory grows with the worker count.
        default_worker_count = (
            1 if self.hardware.is_gpu else loky.cpu_count(only_physical_cores=True)
        )
        self.workers = workers or default_worker_count
        self._pool: WorkerPool | None = None
        self._exit_stack = ExitStack()

    def close(self) -> None:
        self._pool = None
        self._exit_stack.close()

    def _acquire_pool(self, jobs: list[Job], scratch_directory: Path) -> WorkerPool:
        """Return the current pool if it can serve `jobs`, or else start a new one."""
        size = min(self.workers, sum(job.split.client_count for job in jobs))
        if self._pool is None or not self._pool.can_serve(size, jobs):
            self.close()
            self._pool = self._exit_stack.enter_context(WorkerPool(size, scratch_directory, jobs))
        return self._pool

    def run_jobs(
        self, jobs: list[Job], cache: RunCache, progress: ProgressDisplay
    ) -> Generator[tuple[Job, Outcome], None, None]:
        """Yield each of `jobs` with its output or exception, in order of completion."""
        # The server's NumPy sums must not depend on the worker count either.
        with use_single_thread(), threadpoolctl.threadpool_limits(1, user_api="blas"):
            if len(jobs) == 1 and _should_use_threads(jobs[0]):
                self.close()
                yield jobs[0], _run_in_process(jobs[0], cache, progress, self.workers)
                return
            if self.workers > 1:
                yield from self._run_in_pool(jobs, cache, progress)
                return
            for job in jobs:
                yield job, _run_in_process(job, cache, progress)

    def _run_in_pool(
        self, jobs: list[Job], cache: RunCache, progress: ProgressDisplay
    ) -> Generator[tuple[Job, Outcome], None, None]:
        def is_pool_saturated() -> bool:
            return len(jobs_by_future) >= pool.size

        def run_job(job: Job) -> RunOutput:
            state, continuation = cache.resume_job(job, pool)
            states = schedule_rounds(job, pool, state, is_pool_saturated, continuation)
            return _run_to_completion(job, state, states, cache, progress)

        pool = self._acquire_pool(jobs, cache.directory / SCRATCH_DIRECTORY)
        threads = ThreadPoolExecutor(pool.max_concurrent_jobs)
        jobs_by_future: dict[Future[RunOutput], Job] = {}
        try:
            jobs_by_future.update({threads.submit(run_job, job): job for job in jobs})
            for future in as_completed(jobs_by_future):
                error = future.exception()
                if isinstance(error, loky.BrokenProcessPool):
                    raise RunFailed(
                        "a worker process died (out of memory?); run the same command to resume"
                    ) from error
                job = jobs_by_future.pop(future)
                yield job, error if isinstance(error, Exception) else future.result()
        finally:
            threads.shutdown(wait=not jobs_by_future, cancel_futures=True)
            # Closing the pool frees its features, so at most one feature set is in memory.
            if jobs_by_future or any(job.data.features for job in jobs):
                self.close()


def _should_use_threads(job: Job) -> bool:
    """Return whether threads can run `job`, which saves copies of its features and replies."""
    is_safe = job.algorithm.traits.is_thread_safe and not job.spec.has_user_code
    return is_safe and job.data.features is not None and not job.spec.hardware.is_gpu


def _run_in_process(
    job: Job, cache: RunCache, progress: ProgressDisplay, thread_count: int = 1
) -> Outcome:
    try:
        with emulate_worker(job, thread_count) as workers:
            state, continuation = cache.resume_job(job, workers)
            states = continue_rounds(job, workers, state, continuation)
            return _run_to_completion(job, state, states, cache, progress)
    except Exception as error:
        return to_portable_error(error)  # its traceback would keep the run's tensors in memory


def _run_to_completion(
    job: Job,
    checkpoint: RunState | None,
    states: Iterable[RunState],
    cache: RunCache,
    progress: ProgressDisplay,
) -> RunOutput:
    latest = checkpoint
    for latest in states:
        cache.save_checkpoint(job, latest)
        progress.report_round(job, latest)
    assert latest is not None
    return build_run_output(job, latest)

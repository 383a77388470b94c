"""Job execution in the calling thread, debuggable and bit-identical to a worker process."""

from bdb import BdbQuit
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from seasonfl.federation.job import Job
from seasonfl.federation.workers import Result, Work, Workers, map_in_process
from seasonfl.runner.execution.serialization import clone_value
from seasonfl.training.selection import trainer_cache
from seasonfl.utils.hardware import configure_allocator, release_free_memory
from seasonfl.utils.randomness import fork_global_generators


@contextmanager
def emulate_worker(job: Job, thread_count: int = 1) -> Iterator[Workers]:
    """Yield the `Workers` for `job`, isolated from the caller's torch modes and RNG state.

    A `thread_count` above 1 needs a thread-safe algorithm, and no user code.
    """
    configure_allocator()
    try:
        with (
            # The threads would wait for the lock that `fork_global_generators` holds.
            fork_global_generators(0) if thread_count == 1 else torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(torch.device(job.spec.hardware.device).type, enabled=False),
        ):
            if thread_count == 1:
                yield _create_copying_workers(job) if job.spec.has_user_code else map_in_process
                return
            with ThreadPoolExecutor(thread_count, "", torch.set_num_threads, (1,)) as threads:
                yield partial(_map_in_threads, threads)
    except BdbQuit:
        raise KeyboardInterrupt from None  # quitting the debugger ends the command
    finally:
        trainer_cache.clear()


def _map_in_threads(
    threads: ThreadPoolExecutor, work: Work[Result], job: Job, common: Any, items: Iterable[Any]
) -> Iterator[Result]:
    # Each thread allocates from its own arena, whose free memory no other thread can reuse.
    release_free_memory()
    for result in threads.map(partial(work, job, common), items):
        release_free_memory()
        yield result


def _create_copying_workers(job: Job) -> Workers:
    """Create `Workers` that copy arguments, so that client hooks cannot mutate server state."""
    worker_job = Job.from_header(clone_value(job.header), job.data)

    def run_tasks(
        work: Work[Result], job: Job, common: Any, items: Iterable[Any]
    ) -> Iterator[Result]:
        return (
            clone_value(work(worker_job, clone_value(common), clone_value(item))) for item in items
        )

    return run_tasks

"""Round scheduling: distributed over the pool or confined to one worker, with identical results."""

import time
from collections.abc import Callable, Iterator

from seasonfl.federation.job import Job
from seasonfl.federation.state import RunState
from seasonfl.federation.workers import Workers, map_in_process
from seasonfl.runner.execution.continuation import Continuation, continue_rounds

_MIN_ROUND_SECONDS = 0.005
"""The compute time below which a round is not worth distributing."""
_MIN_ROUND_SECONDS_SATURATED = 0.2
"""The same threshold when every worker has a run, and the parent process is the bottleneck."""
_BATCH_SECONDS = 0.5
"""The time after which a worker returns the state, for checkpoints and progress."""
_MAX_CLIENTS = 100
"""The client count above which the state is too large to transfer to a worker."""


def schedule_rounds(
    job: Job,
    pool: Workers,
    state: RunState | None,
    is_pool_saturated: Callable[[], bool],
    continuation: Continuation | None = None,
) -> Iterator[RunState]:
    """Run `job` from `state`, and yield the state after each round or batch of short rounds.

    `is_pool_saturated` returns whether there is an active run for every worker.
    """
    distributed_rounds = None
    seconds_per_round = float("inf")
    while _get_round_number(state) < job.spec.schedule.round_count:
        start_round = _get_round_number(state)
        start_seconds = _get_compute_seconds(state)
        threshold = _MIN_ROUND_SECONDS_SATURATED if is_pool_saturated() else _MIN_ROUND_SECONDS
        is_short = seconds_per_round < threshold
        if job.algorithm.traits.has_many_exchanges:
            # A client that trains alone runs its whole fit as one task.
            is_short = not job.spec.is_local("nodes") or is_pool_saturated()
        if is_short and _can_run_in_worker(job, state):
            distributed_rounds = None
            [state] = pool(_run_round_batch, job, state, [continuation])
        else:
            distributed_rounds = distributed_rounds or continue_rounds(
                job, pool, state, continuation
            )
            state = next(distributed_rounds)
        round_count = _get_round_number(state) - start_round
        seconds_per_round = (_get_compute_seconds(state) - start_seconds) / round_count
        yield state


def _can_run_in_worker(job: Job, state: RunState | None) -> bool:
    """Return whether a worker may run the server too. Custom hooks stay in the user's process."""
    client_count = len(state.clients) if state else job.split.client_count
    traits = job.algorithm.traits
    # Distributing a round with many exchanges would transfer the clients' state in each of them.
    is_small = (
        client_count <= _MAX_CLIENTS or traits.has_many_exchanges
    ) and not traits.has_large_state
    return not job.spec.has_user_code and not job.spec.hardware.is_gpu and is_small


def _run_round_batch(
    job: Job, state: RunState | None, continuation: Continuation | None
) -> RunState:
    """Run rounds in this worker for `_BATCH_SECONDS`, and return the latest state."""
    deadline = time.monotonic() + _BATCH_SECONDS
    for latest in continue_rounds(job, map_in_process, state, continuation):
        if time.monotonic() > deadline:
            return latest
    return latest


def _get_round_number(state: RunState | None) -> int:
    return state.server.round.number if state else 0


def _get_compute_seconds(state: RunState | None) -> float:
    return state.costs["microseconds"] / 1e6 if state else 0

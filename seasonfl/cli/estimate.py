"""An estimate of an experiment's training time, extrapolated from a few timed steps."""

import time
from contextlib import suppress
from dataclasses import replace

import loky
import numpy as np
import torch

from seasonfl.data.dataset import FeatureRows, Features
from seasonfl.federation.evaluation.predictor import predict_chunk
from seasonfl.federation.job import Job
from seasonfl.methods import Method, Round
from seasonfl.methods.buffers import Capacity
from seasonfl.methods.messages import Broadcast
from seasonfl.runner.execution.cache import RunCache
from seasonfl.runner.execution.in_process import emulate_worker
from seasonfl.runner.execution.progress import print_line
from seasonfl.runner.planning.plan import Plan
from seasonfl.training.client_state import ClientState
from seasonfl.training.replica import get_inference_batch_size
from seasonfl.training.selection import get_trainer
from seasonfl.training.trainer import ClientInput
from seasonfl.utils.hardware import configure_allocator, use_single_thread

_SAMPLE_SIZE = 50
_TIMED_SECONDS = 0.25
_TIMED_FIT_ROWS = 4000
_MAX_FIT_ROWS = 60_000
"""Trees sample their rows, so the time of a fit grows little beyond this row count."""
_Timings = dict[str, tuple[float, float]]
"""The seconds per step and per test row, by the settings that determine them."""


def select_spaced_indices(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices in `range(count)`."""
    return np.unique(np.linspace(0, count - 1, max_count).round().astype(int)).tolist()


def estimate_cpu_seconds(plan: Plan) -> float:
    """Estimate the single-core seconds for all trials and seeds of `plan`."""
    configure_allocator()
    total_seconds = 0.0
    timings: _Timings = {}
    with use_single_thread():
        for planned_arm in plan.arms:
            trial_count = planned_arm.arm.trials or sum(
                candidate.trial is not None for candidate in planned_arm.candidates
            )
            total_seconds += _estimate_run_seconds(planned_arm.first_job, timings) * (
                len(planned_arm.arm.seeds) + trial_count
            )
    return total_seconds


def format_duration(seconds: float) -> str:
    return f"about {seconds / 60:.0f} minutes" if seconds > 90 else "about a minute or less"


def print_estimate(jobs: list[Job], cache: RunCache, worker_count: int) -> None:
    """Print the time for the rounds of `jobs` that no checkpoint in `cache` covers."""
    timings: _Timings = {}
    worker_count = min(worker_count, loky.cpu_count())
    run_seconds = []
    min_seconds = 0.0
    for job in filter(_can_estimate, jobs):
        checkpoint = cache.load_checkpoint(job)
        first_round = checkpoint.server.round.number + 1 if checkpoint else 1
        # An error is reported by the run itself.
        with suppress(Exception), use_single_thread(), emulate_worker(job):
            run_seconds.append(_estimate_run_seconds(job, timings, first_round))
            min_seconds = max(min_seconds, run_seconds[-1] / job.split.client_count)
    if run_seconds:
        duration = format_duration(max(min_seconds, sum(run_seconds) / worker_count))
        scope = f" for {len(run_seconds)} of these runs" if len(run_seconds) < len(jobs) else ""
        print_line(f"Estimated time{scope}: {duration}.")


def _can_estimate(job: Job) -> bool:
    """Return whether plain CPU steps take most of the time of `job`, and run no user code."""
    spec = job.spec
    has_other_costs = job.data.is_table or spec.extractor or spec.settings.privacy.protects_rows
    return not (has_other_costs or spec.has_user_code or spec.hardware.is_gpu)


def _estimate_run_seconds(job: Job, timings: _Timings, first_round: int = 1) -> float:
    job = _use_zero_features(replace(job, spec=replace(job.spec, method=Method())))
    if not job.algorithm.traits.has_network:
        return _estimate_refit_seconds(job)
    settings = job.spec.settings
    round_count = job.spec.schedule.round_count
    clients = [
        job.get_client_data(index)
        for index in select_spaced_indices(job.split.client_count, _SAMPLE_SIZE)
    ]
    round_numbers = [index + 1 for index in select_spaced_indices(round_count, _SAMPLE_SIZE)]
    sizes = np.array(
        [
            [len(client.get_current_ids(round_number)) for round_number in round_numbers]
            for client in clients
        ]
    )
    stratum_count = len(job.spec.task.strata)
    capacities = [
        [Capacity.from_settings(settings.buffer, stratum_count, client.size).total]
        for client in clients
    ]
    replay_sizes = settings.buffer.ratio * np.minimum(capacities, sizes.cumsum(1))
    steps = np.ceil((sizes + replay_sizes) / settings.training.batch_size) * (sizes > 0)
    clients_per_round = job.split.client_count * settings.federation.participation
    key = repr([job.spec.model, settings.training, job.spec.precision, min(sizes.max(), 256)])
    if key not in timings:
        timings[key] = _measure_step_and_test_seconds(job, sizes.max())
    step_seconds, test_row_seconds = timings[key]
    steps_by_round = steps.mean(0) * clients_per_round * settings.training.epochs
    steps_by_round *= [job.spec.should_train(number) for number in round_numbers]
    round_seconds = steps_by_round * step_seconds + test_row_seconds * len(job.data.test)
    return round_count * (round_seconds * (np.array(round_numbers) >= first_round)).mean()


def _estimate_refit_seconds(job: Job) -> float:
    """Extrapolate from one client's fits of a few rows and of many, to the rows of each phase."""
    spec = job.spec
    task = job.algorithm.client_tasks["local fit"]
    timed_row_count = min(len(job.data.train), _TIMED_FIT_ROWS)

    def measure_fit_seconds(row_count: int) -> float:
        ids = np.arange(row_count)
        client = replace(job.get_client_data(0), get_shard=lambda phase: ids, delay=0)
        start_time = time.perf_counter()
        task.run(spec, Broadcast(Round(1), {}, {}, 0), [ClientInput(0, "0", client, ClientState())])
        return time.perf_counter() - start_time

    measure_fit_seconds(1)  # compiles the kernels
    fixed_seconds = measure_fit_seconds(1)
    timed_seconds = measure_fit_seconds(timed_row_count)
    new_rows = [len(job.split.partitions[phase].rows) for phase in spec.schedule.order]
    row_counts = np.minimum(np.cumsum(new_rows), min(len(job.data.train), _MAX_FIT_ROWS))
    fit_count = len(row_counts) * (job.split.client_count if spec.is_local("nodes") else 1)
    row_seconds = max(timed_seconds - fixed_seconds, 0) / timed_row_count
    return fit_count * fixed_seconds + row_counts.sum() * row_seconds


def _use_zero_features(job: Job) -> Job:
    """Return `job` with all-zero features, which train equally fast and need no extraction."""
    if job.spec.extractor is None:
        return job
    zeros = torch.zeros(1, job.spec.extractor.width)
    train = FeatureRows(zeros, np.zeros(len(job.train.labels), int))
    test = FeatureRows(zeros, np.zeros(len(job.test.labels), int))
    return replace(job, data=replace(job.data, features=Features("blank", train, test)))


def _measure_step_and_test_seconds(job: Job, max_row_count: int) -> tuple[float, float]:
    """Measure the seconds per training step, on up to `max_row_count` rows, and per test row."""
    server = job.algorithm.initialize_state(job.spec)
    broadcast = Broadcast.from_server(server)._replace(round=Round(1))
    trainer = get_trainer(job.spec)

    def measure_step_seconds(step_count: int) -> float:
        row_count = step_count * job.spec.settings.training.batch_size
        ids = np.arange(max(1, min(row_count, max_row_count)))
        data = replace(job.get_client_data(0), get_shard=lambda phase: ids, delay=0)
        start_time = time.perf_counter()
        result = trainer.train_client(broadcast, ClientInput(0, "0", data, ClientState()))
        return (time.perf_counter() - start_time) / max(1, result.costs["steps"])

    def measure_test_row_seconds() -> float:
        ids = np.arange(min(len(job.data.test), get_inference_batch_size(job.spec)))
        start_time = time.perf_counter()
        if len(ids):  # data.test_share may be 0
            predict_chunk(job, broadcast, ("test", ids, {}))
        return (time.perf_counter() - start_time) / max(1, len(ids))

    # The first calls warm up.
    seconds_per_step = min(measure_step_seconds(1) for _ in range(2))
    step_count = _TIMED_SECONDS / seconds_per_step / job.spec.settings.training.epochs
    step_seconds = measure_step_seconds(max(2, round(step_count)))
    return step_seconds, min(measure_test_row_seconds() for _ in range(2))

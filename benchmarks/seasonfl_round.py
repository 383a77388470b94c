"""Rounds in seasonfl, including the workers, evaluation and checkpoints of a normal run."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness import ROOT, report_timings
from benchmarks.networks import WORKLOADS
from benchmarks.shapes import Shape, serve_rounds
from seasonfl import Experiment, tensors
from seasonfl.federation.job import Job
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.runner.execution.cache import RunCache
from seasonfl.runner.execution.local_executor import LocalExecutor
from seasonfl.runner.execution.worker_pool import WorkerPool
from seasonfl.runner.planning.plan import plan_experiment
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.fields import MAX_ROUNDS
from seasonfl.utils.hardware import use_single_thread

CNN_ROUND: dict[str, Any] = {"phases": [{"name": "All", "rounds": 1000, "samples": 20_000}]}
METHODS: dict[str, dict[str, Any]] = {
    "fedavg": {},
    "replay": {"method.name": "replay"},
    "recommended": {"preset": "recommended"},
}
TEST_ROWS = 250


def plan_job(settings: dict[str, Any], device: str = "cpu", precision: str = "auto") -> Job:
    planner = Planner(LocalExecutor(device, None).hardware, precision)
    return plan_experiment(Experiment(**settings), {}, planner).arms[0].first_job


@contextmanager
def measure_rounds(job: Job) -> Iterator[Iterator[dict[str, float]]]:
    def iterate_timings() -> Iterator[dict[str, float]]:
        start_time = time.perf_counter()
        previous_row_count = 0
        for state in simulate_rounds(job, pool):
            cache.save_checkpoint(job, state)
            yield {
                "seconds": time.perf_counter() - start_time,
                "accuracy": state.history["accuracy"][-1],
                "rows": state.costs["images"] - previous_row_count,
            }
            start_time = time.perf_counter()
            previous_row_count = state.costs["images"]

    worker_count = LocalExecutor(job.spec.hardware.device, None).workers
    with (
        TemporaryDirectory() as directory,
        use_single_thread(),
        WorkerPool(worker_count, Path(directory, "pool"), [job]) as pool,
    ):
        cache = RunCache(Path(directory))
        yield iterate_timings()


def serve_cnn_rounds(device: str, precision: str) -> None:
    with measure_rounds(plan_job(CNN_ROUND, device, precision)) as timings:
        for _ in sys.stdin:
            report_timings(**next(timings))


def serve_mlp_rounds(shape_text: str, method: str) -> None:
    shape = Shape.from_string(shape_text)
    x, y = shape.generate_rows()
    settings = {
        "data.source": tensors(x, y, x[:TEST_ROWS], y[:TEST_ROWS]),
        "federation.clients": shape.client_count,
        "phases": [{"name": "All", "rounds": MAX_ROUNDS}],
        "model.name": "mlp",
    }
    with measure_rounds(plan_job(settings | METHODS[method])) as timings:
        serve_rounds(lambda: int(next(timings)["rows"]))


def plan_workload(name: str, device: str) -> Job:
    workload = WORKLOADS[name]
    x, y = workload.generate_rows(workload.client_count)
    user_model = f"{ROOT}/benchmarks/user_network.py:UserCNN"
    settings = {
        "data.source": tensors(x, y, x[:TEST_ROWS], y[:TEST_ROWS]),
        "federation.clients": workload.client_count,
        "federation.participation": workload.cohort_size / workload.client_count,
        "phases": [{"name": "All", "rounds": MAX_ROUNDS}],
        "training.batch_size": workload.batch_size,
        "model.name": user_model if name == "user-cnn" else name,
    }
    return plan_job(settings, device)


def serve_workload_rounds(name: str, device: str) -> None:
    with measure_rounds(plan_workload(name, device)) as timings:
        serve_rounds(lambda: int(next(timings)["rows"]))


if __name__ == "__main__":
    servers: dict[str, Callable[..., None]] = {
        "cnn": serve_cnn_rounds,
        "mlp": serve_mlp_rounds,
        "workload": serve_workload_rounds,
    }
    servers[sys.argv[1]](*sys.argv[2:])

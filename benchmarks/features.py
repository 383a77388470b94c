"""Time every feature and interface as a whole command, at several input sizes."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.harness import ROOT, Command
from benchmarks.inputs import write_data, write_metrics
from benchmarks.scale import get_memory_gib
from seasonfl.cli.flags import parse_overrides
from seasonfl.utils.files import compute_digest

ROW_COUNTS = {"small": 6_000, "medium": 60_000, "large": 600_000}
SEASONS = {"Winter": [4, 9, 2], "Spring": [1, 6, 8], "Summer": [0, 3, 5], "Fall": [7, 2, 6, 1]}
TABLE_SETTINGS = 'label = "label", time = "date", client = "site", period = "month"'
STREAM_SETTINGS = {
    "stream": "",
    "reviews": ', text = ["review"]',
    "sales": ', series = ["item"], horizon = "1d..3d"',
}
METHODS = ["fedavg", "balanced-replay", "er-ace", "der++", "lwf", "fedprox", "ewc", "packnet"]
METHODS += ["scaffold", "icarl"]
FRESH_ROW_SETTINGS = [
    "model.name=paper-cnn",
    "drift.fresh=true",
    "federation.max_samples=600",
    "data.max_test=10000",
]
FEATURES = {
    **{name: [f"method.name={name}"] for name in [*METHODS, "analytic"]},
    "Recommended": ["preset=recommended"],
    "Herding": ["buffer.policy=herding"],
    "Centralized": ["control=centralized", "rounds=2"],
    "Two seeds": ["seeds=2", "seed=1"],
    "The CNN, a round a phase": [
        "model.name=paper-cnn",
        *(f"phases.{name}.rounds=1" for name in ["Init", *SEASONS]),
    ],
    "1,000 clients": ["federation.clients=1000", "federation.partition=dirichlet"],
    "Gradual and staggered": ["drift.transition=1", "drift.stagger=1"],
    "Recurring, twice": ["drift.cycles=2"],
    "Shares and a swap": ["phases.Winter.shares={4=3}", "phases.Fall.swap=[[1,2]]"],
    "Rotation": ["phases.Winter.rotation=30"],
    "Noise": ["phases.Winter.noise=0.2"],
    "Detection": ["detection.enabled=true"],
    "The CNN, on few new rows a round": FRESH_ROW_SETTINGS,
    "The same, with detection": [*FRESH_ROW_SETTINGS, "detection.enabled=true"],
    "Privacy": ["privacy.epsilon=8", "privacy.seeded=true"],
    "Privacy for each row": ["privacy.epsilon=8", "privacy.seeded=true", "privacy.unit=row"],
    "Replay on random patches": ["model.features=random-patches", "model.filters=48"],
    "The closed form": ["preset=closed-form", "model.filters=48"],
    "Crops and flips": ["training.augment=true"],
    "Concepts, with a swap": ["preset=concepts", "phases.Fall.swap=[[1,2]]"],
    "FedDrift, with a swap": ["method.name=feddrift", "phases.Fall.swap=[[1,2]]"],
    "A sweep of 4 trials": ["sweep.training.lr=[0.001,0.003,0.01,0.03,0.1]", "trials=4"],
    "A zip of PNGs, first read": ["data.source=images.zip"],
    "target, with 4 batches": ["method.name=target", "method.batches=4"],
    "Robust aggregation": ["server.aggregation=median"],
}
STREAM_FEATURES = {
    "The ensemble": ("stream", ["preset=ensemble"]),
    "Boosted trees": ("stream", ["method.name=boosted-trees"]),
    "Text columns": ("reviews", ["preset=recommended"]),
    "A horizon range with intervals": ("sales", ["preset=ensemble"]),
}
PREREQUISITES = {
    "The same again, from the cache": "Replay, by `seasonfl run`",
    "Predicting": "Replay, by the API",
    "`seasonfl report`": "Replay, by the API",
    "Adding a period": "A horizon range with intervals",
    "Forecasting": "A horizon range with intervals",
    "ONNX export": "A horizon range with intervals",
}
"""The case whose output each case reads."""


def write_experiments(directory: Path, row_count: int) -> None:
    phases = [f'{{name = "Init", rounds = 2, samples = {row_count // 8}}}']
    phases += [
        f'{{name = "{name}", rounds = 2, classes = {classes}}}' for name, classes in SEASONS.items()
    ]
    common = 'method.name = "replay"\nmodel.name = "mlp"\n'
    images = f'data.source = "images.npz"\nphases = [{", ".join(phases)}]'
    (directory / "images.toml").write_text(common + images)
    data = f"{TABLE_SETTINGS}, rounds_per_period = 2"
    (directory / "table.toml").write_text(common + f'data = {{source = "table.csv", {data}}}')
    for name, settings in STREAM_SETTINGS.items():
        (directory / f"{name}.toml").write_text(
            f'baselines = []\ndata = {{source = "{name}.csv", test_share = 0, {data}{settings}}}'
        )
    for name in ("images", *STREAM_SETTINGS):
        (directory / f"{name}_script.py").write_text(
            f"from seasonfl import *\nrun_script(Experiment.from_file('{name}.toml'))"
        )


def build_run_command(interface: str, name: str, settings: list[str], output: str) -> Command:
    """Return the command that runs the experiment `name` into the directory `output`."""
    flags = ["--no-report", "--out", output]
    flags += [argument for setting in settings for argument in ("--set", setting)]
    if interface == "command":
        return ["-m", "seasonfl", "run", f"{name}.toml", *flags]
    if interface == "script":
        return [f"{name}_script.py", *flags]
    overrides = parse_overrides(
        argparse.Namespace(set=[setting.split("=", 1) for setting in settings])
    )
    call = f"run('{name}.toml', '{output}', overrides={overrides}, report=False)"
    return ["-c", f"from seasonfl import run; {call}"]


def iterate_stream_commands(directory: Path, interface: str) -> Iterator[tuple[str, Command]]:
    """Yield the cases on time-stamped tables. Those without another interface use the command."""
    cli = ["-m", "seasonfl"]
    for case, (name, settings) in STREAM_FEATURES.items():
        yield case, build_run_command(interface, name, settings, case)
    output = "A horizon range with intervals"
    (directory / "more-sales.csv").replace(directory / "sales.csv")
    yield "Adding a period", build_run_command(interface, *STREAM_FEATURES[output], output)
    model = f"{output}/models/sales/main-seed0.safetensors"
    if interface == "command":
        yield "Forecasting", [*cli, "predict", model, "sales.csv", "--out", "forecasts.csv"]
        if find_spec("onnx"):
            yield "ONNX export", [*cli, "export", model, "--out", "sales.onnx"]
        if find_spec("flwr"):
            yield (
                "A Flower rehearsal",
                [*cli, "flower", "stream.toml", "--out", "flower", "--set", "data.period=quarter"],
            )
    elif interface == "api":
        call = f"load_model('{model}').forecast('sales.csv')"
        yield "Forecasting", ["-c", f"from seasonfl import load_model; {call}"]


def iterate_commands(directory: Path, scale: int, interface: str) -> Iterator[tuple[str, Command]]:
    """Yield each case's name and command. Later commands read the output of earlier ones."""
    cli = ["-m", "seasonfl"]
    imports = "from seasonfl import load_model, run; import numpy; "
    run = [*cli, "run", "--no-report", "images.toml"]
    yield "`seasonfl inspect`", [*cli, "inspect", "images.toml"]
    yield "Replay, by `seasonfl run`", run
    yield "The same again, from the cache", run
    yield "Replay, by a script", ["images_script.py", "--no-report"]
    yield "Replay, by the API", ["-c", imports + "run('images.toml', 'api', report=False)"]
    model = "load_model('api/models/images/main-seed0.safetensors')"
    yield "Predicting", ["-c", imports + model + ".predict(numpy.load('images.npz')['x'])"]
    metrics = directory / "api/metrics/images.json"
    if metrics.exists():
        write_metrics(
            metrics, directory / "generated/metrics/generated.json", 3 * scale, scale, 2 * scale
        )
    yield "`seasonfl report`", [*cli, "report", "generated"]
    yield "`seasonfl init`, on a CSV", [*cli, "init", "table.csv"]
    yield "A CSV, first read", [*cli, "run", "--no-report", "table.toml"]
    for name, settings in FEATURES.items():
        yield name, build_run_command(interface, "images", settings, compute_digest(settings))
    yield from iterate_stream_commands(directory, interface)
    if find_spec("distributed"):
        from distributed import LocalCluster

        options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
        with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
            dask = ["--seeds", "2", "--out", "dask", "--scheduler", cluster.scheduler_address]
            yield "Two seeds, on Dask", run + dask


def build_environment(directory: Path) -> dict[str, str]:
    return os.environ | {"SEASONFL_CACHE": str(directory / "cache"), "PYTHONPATH": str(ROOT)}


def measure_command(
    command: Command, directory: Path, environment: dict[str, str]
) -> tuple[float, float]:
    """Run `command`, and return its duration in seconds and its peak memory in GiB."""
    start_time = time.perf_counter()
    peak_gib = 0.0
    process = psutil.Popen(
        [sys.executable, *command], cwd=directory, env=environment, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            peak_gib = max(peak_gib, get_memory_gib(process))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - start_time, peak_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=ROW_COUNTS, default=list(ROW_COUNTS))
    parser.add_argument("--only", default="", metavar="REGEX", help="time only these cases")
    parser.add_argument("--through", choices=["command", "script", "api"], default="command")
    flags = parser.parse_args()
    required = {PREREQUISITES[case] for case in PREREQUISITES if re.search(flags.only, case)}
    for size in flags.sizes:
        with TemporaryDirectory() as name:
            write_data(directory := Path(name), ROW_COUNTS[size])
            write_experiments(directory, ROW_COUNTS[size])
            for case, command in iterate_commands(
                directory, 10 if size == "large" else 1, flags.through
            ):
                if case in required or re.search(flags.only, case):
                    environment = build_environment(directory)
                    seconds, memory = measure_command(command, directory, environment)
                    print(f"{size} | {case} | {seconds:.1f} s | {memory:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()

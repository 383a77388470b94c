"""Benchmarks of whole commands, including start-up time."""

import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.features import ROW_COUNTS, build_environment, measure_command, write_experiments
from benchmarks.harness import ROOT, Command, format_range, format_ratios
from benchmarks.inputs import write_data, write_table
from seasonfl import Experiment, load_model, run
from seasonfl.cli.commands import main as run_cli
from seasonfl.data.sources import Sources
from seasonfl.privacy import accounting
from seasonfl.settings.arms import resolve_arms

_RUN_ARGUMENTS = ["-m", "seasonfl", "run", "--out", "out"]
_PERIOD_ROWS = 2000
_CLIENT_TABLE_ROWS = 20_000
_TIME_FORMATS = {"ISO times": "%Y-%m-%d %H:%M:%S", "US times": "%m/%d/%Y %I:%M:%S %p"}
_PRELOADED_MODULES = [
    __name__,
    "seasonfl.cli.init_command",
    "seasonfl.cli.model_commands",
]


def benchmark_small_run(flags: Namespace) -> None:
    """Time ten rounds of replay on 6,000 small images, in seconds."""
    commands = {
        "seasonfl run": [*_RUN_ARGUMENTS, "images.toml"],
        "seasonfl run --no-report": [*_RUN_ARGUMENTS, "images.toml", "--no-report"],
        "import torch": ["-c", "import torch"],
    }
    with TemporaryDirectory() as name:
        write_data(directory := Path(name), ROW_COUNTS["small"])
        write_experiments(directory, ROW_COUNTS["small"])
        _time_commands(commands, directory, flags.repeats)


def benchmark_period_scaling(flags: Namespace) -> None:
    """Time a table with 2,000 rows and 3 rounds per period, without the report, in seconds."""
    commands = {}
    with TemporaryDirectory() as name:
        for period_count in (2, 30, 300):
            _write_periods(Path(name), period_count)
            commands[f"{period_count} periods"] = [
                *_RUN_ARGUMENTS,
                f"{period_count}.toml",
                "--no-report",
            ]
        baseline_seconds, short_seconds, long_seconds = _time_commands(
            commands, Path(name), min(flags.repeats, 3)
        ).values()
    print(f"ten times the periods: {format_ratios(long_seconds, short_seconds)} times as long")
    extra_seconds = [
        (np.median(values) - np.median(baseline_seconds))
        for values in (short_seconds, long_seconds)
    ]
    ratio = extra_seconds[1] / extra_seconds[0]
    print(f"beyond the time for 2 periods: {ratio:.1f} times; linear is 10.6")


def benchmark_large_table(flags: Namespace) -> None:
    """Time a CSV of 600,000 rows and 33 columns against pandas, after imports, in seconds."""
    for spelling, time_format in _TIME_FORMATS.items():
        with TemporaryDirectory() as name:
            directory = Path(name)
            write_table(directory / "table.csv", ROW_COUNTS["large"], time_format=time_format)
            write_table(directory / "small.csv", ROW_COUNTS["small"], time_format=time_format)
            _time_call(_train_small_model, directory)
            model = "out/models/experiment/fedavg-seed0.safetensors"
            calls: dict[str, Callable[[], object]] = {
                "pandas.read_csv": partial(pd.read_csv, "table.csv"),
                "seasonfl init": partial(_run_command, "init", "table.csv"),
                "the first read of seasonfl run": _read_experiment_data,
                "model.predict": partial(_predict_table, model),
                "seasonfl predict": partial(
                    _run_command, "predict", model, "table.csv", "--out", "predictions.csv"
                ),
            }
            seconds: dict[str, list[float]] = {case: [] for case in calls}
            for _ in range(min(flags.repeats, 3)):
                (directory / "experiment.toml").unlink()
                for case, call in calls.items():
                    seconds[case].append(_time_call(call, directory))
        for case, values in seconds.items():
            ratios = format_ratios(values, seconds["pandas.read_csv"])
            print(f"{spelling}, {case}: {format_range(values)}; {ratios} times pandas")


def benchmark_client_scaling(flags: Namespace) -> None:
    """Time `seasonfl run` once on init's file, for the same 20,000 rows in ever more clients."""
    _time_initial_experiment(_CLIENT_TABLE_ROWS // 20, 2)  # compiles the kernels
    seconds = {}
    for client_count in (10, 100, 1000):
        seconds[client_count] = _time_initial_experiment(_CLIENT_TABLE_ROWS, client_count)
        ratio = seconds[client_count] / seconds[10]
        print(f"{client_count:,} clients: {seconds[client_count]:.1f} s; {ratio:.2f} times 10")


def benchmark_closed_form_memory(flags: Namespace) -> None:
    """Measure one seed of the closed form on the paper's seasons, summing all processes' memory."""
    with TemporaryDirectory() as name:
        (Path(name) / "closed-form.toml").write_text('preset = "closed-form"\nseeds = 1')
        command = [*_RUN_ARGUMENTS, "closed-form.toml", "--no-report"]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}  # the user's cache has the data set
        seconds, peak_gib = measure_command(command, Path(name), environment)
    print(f"{seconds:.0f} s; {peak_gib:.2f} GiB at most")


def benchmark_accounting(flags: Namespace) -> None:
    """Time the noise calibration and each round's epsilon in example-level DP, in seconds."""
    for rate, step_count in ((0.05, 200), (0.0025, 10_000)):
        call = partial(_account_rounds, rate, step_count)
        seconds = [_time_call(call, ROOT) for _ in range(flags.repeats)]
        print(f"25 rounds, {step_count:,} steps at a rate of {rate}: {format_range(seconds)}")


def _time_initial_experiment(row_count: int, client_count: int) -> float:
    with TemporaryDirectory() as name:
        directory = Path(name)
        write_table(directory / "table.csv", row_count, client_count, class_count=2)
        arguments = ["init", "table.csv", "--client", "site", "--set", "data.period=month"]
        _time_call(partial(_run_command, *arguments), directory)
        command = [*_RUN_ARGUMENTS, "experiment.toml"]
        return measure_command(command, directory, build_environment(directory))[0]


def _account_rounds(rate: float, step_count: int) -> None:
    compositions: list[accounting.Composition] = [
        (accounting.SubsampledGaussian(rate, step_count * number // 25),) for number in range(1, 26)
    ]
    noise_multiplier = accounting.find_noise_multiplier(8.0, compositions[-1], 1e-5)
    accounting.compute_round_epsilons(noise_multiplier, compositions, 1e-5)


def _run_command(*arguments: str) -> None:
    sys.argv[1:] = arguments
    run_cli()


def _train_small_model() -> None:
    _run_command("init", "small.csv")
    text = Path("experiment.toml").read_text().partition("[arms.")[0]
    Path("experiment.toml").write_text(f"baselines = []\n{text}[arms.fedavg]")
    run("experiment.toml", "out", workers=1, report=False)


def _read_experiment_data() -> None:
    [arm, *_] = resolve_arms(Experiment.from_file("experiment.toml"), {}, lambda _: True)
    [(_, settings)] = arm.candidates
    Sources().get(settings.data)


def _predict_table(model: str) -> None:
    load_model(model).predict("table.csv")


def _time_call(call: Callable[[], object], directory: Path) -> float:
    """Time `call` in a new process that has empty caches and has finished its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(_time_in_process, call, directory).result()


def _time_in_process(call: Callable[[], object], directory: Path) -> float:
    os.chdir(directory)
    with TemporaryDirectory() as cache, redirect_stdout(io.StringIO()):
        os.environ["SEASONFL_CACHE"] = cache
        start_time = time.perf_counter()
        call()
        return time.perf_counter() - start_time


def _write_periods(directory: Path, period_count: int) -> None:
    rng = np.random.default_rng(0)
    row_count = period_count * _PERIOD_ROWS
    x = rng.standard_normal((row_count, 30), "f4")
    days = np.datetime64("2026-01-01") + np.arange(row_count) // _PERIOD_ROWS
    np.savez(directory / f"{period_count}.npz", x=x, y=x[:, :10].argmax(1), time=days)
    data = f'source = "{period_count}.npz", period = "day", rounds_per_period = 3'
    (directory / f"{period_count}.toml").write_text(f'method.name = "replay"\ndata = {{{data}}}')


def _time_commands(
    commands: dict[str, Command], directory: Path, repeat_count: int
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for repeat in range(repeat_count + 1):
        for name, command in commands.items():
            shutil.rmtree(directory / "out", ignore_errors=True)
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, *command],
                cwd=directory,
                env=build_environment(directory),
                stdout=subprocess.DEVNULL,
                check=True,
            )
            if repeat:  # the first pass warms up
                seconds[name].append(time.perf_counter() - start_time)
    for name, values in seconds.items():
        print(f"{name}: {format_range(values)}")
    return seconds

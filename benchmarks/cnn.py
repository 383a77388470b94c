"""Benchmarks of the paper's CNN and of other networks."""

import json
import os
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import (
    ROOT,
    Timings,
    build_benchmark_command,
    create_virtual_environment,
    format_range,
    format_ratios,
    run_interleaved,
)
from benchmarks.networks import WORKLOADS
from benchmarks.seasonfl_round import CNN_ROUND, plan_job


def print_round_timings(timings: Timings) -> None:
    seconds = {name: [timing["seconds"] for timing in values] for name, values in timings.items()}
    for name, values in seconds.items():
        accuracy = timings[name][-1]["accuracy"]
        print(f"{name}: {format_range(values)} s per round, {accuracy:.1f}% final accuracy")
    for variant in (name for name in seconds if name.startswith("seasonfl")):
        for peer in (name for name in seconds if not name.startswith("seasonfl")):
            print(
                f"{variant} against {peer}: {format_ratios(seconds[peer], seconds[variant])} times"
            )


def benchmark_paper(
    reference_timings: list[dict[str, float]], device: str, output_directory: Path
) -> None:
    """Time an uncached main.py, and extrapolate the reference loop from its timed rounds."""
    start_time = time.perf_counter()
    command = [
        sys.executable,
        "main.py",
        "--fresh",
        "--out",
        str(output_directory),
        "--device",
        device,
    ]
    training_only = [] if device == "cpu" else ["--no-report"]
    subprocess.run(command + training_only, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
    elapsed_seconds = time.perf_counter() - start_time
    seconds_per_test = statistics.median(timing["testing"] for timing in reference_timings)
    seconds_per_image = (
        statistics.median(timing["seconds"] - timing["testing"] for timing in reference_timings)
        / 20_000
    )
    files = [
        json.loads(file.read_text()) for file in (output_directory / "metrics").glob("case*.json")
    ]
    runs = [arm["runs"][0] for file in files for arm in file["arms"].values()]
    distinct_runs = {tuple(run["accuracy"]): run for run in runs}.values()
    print(f"main.py, cold: {elapsed_seconds:.1f} s")
    for name, counted_runs in {"every run": runs, "identical runs once": distinct_runs}.items():
        total = sum(
            run["images"] * seconds_per_image + len(run["accuracy"]) * seconds_per_test
            for run in counted_runs
        )
        ratio = total / elapsed_seconds
        print(f"plain loop, extrapolated, {name}: {total:.0f} s, {ratio:.2f} times as long")


def benchmark_cnn(flags: Namespace) -> None:
    """Time a CNN round of 10 clients x 2,000 images, including evaluation."""
    job = plan_job(CNN_ROUND, flags.device)
    with TemporaryDirectory() as directory:
        rows = job.split.partitions[0].rows.reshape(10, -1)
        data_path = str(Path(directory, "round.npz"))
        train = job.data.train
        test = job.data.test
        np.savez(data_path, x=train.x.numpy()[rows], y=train.y[rows], x_test=test.x, y_test=test.y)
        commands = {
            "plain loop": build_benchmark_command("reference_loop", data_path, flags.device)
        }
        is_cpu = flags.device == "cpu"
        pfl = (
            create_virtual_environment("pfl", "torch==2.13.0", "pfl[pytorch]==0.6.*")
            if is_cpu
            else None
        )
        for precision in ["fp32", "bf16"] if job.spec.hardware.native_bf16 else ["fp32"]:
            if pfl:
                peer = build_benchmark_command("pfl_round", data_path, precision, python=pfl)
                commands[f"pfl-research {precision}"] = peer
            commands[f"seasonfl {precision}"] = build_benchmark_command(
                "seasonfl_round", "cnn", flags.device, precision
            )
        timings = run_interleaved(commands, flags.repeats)
        print_round_timings(timings)
        if flags.paper:
            benchmark_paper(timings["plain loop"], flags.device, flags.paper.absolute())


def benchmark_networks(flags: Namespace) -> None:
    """Time a round of a user's CNN, or of four networks on a GPU, where JAX must be installed."""
    is_gpu = flags.device != "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for name in WORKLOADS if is_gpu else ["user-cnn"]:
        commands = {
            "seasonfl": build_benchmark_command("seasonfl_round", "workload", name, flags.device),
            "plain loop": build_benchmark_command("plain_round", name, flags.device),
        }
        if is_gpu and name != "resnet18-cifar":
            commands["JAX vmap"] = build_benchmark_command("jax_round", name, "vmap")
        milliseconds = {
            program: [1000 * timing["seconds"] for timing in timings]
            for program, timings in run_interleaved(commands, flags.repeats).items()
        }
        for program, values in milliseconds.items():
            ratios = format_ratios(values, milliseconds["seasonfl"])
            print(f"{name} {program}: {format_range(values)} ms, {ratios} times", flush=True)

"""The `inspect` command: the data split by client and phase, without training."""

from pathlib import Path

import numpy as np

from seasonfl.cli.dataset_summary import describe_dataset, plot_sample_images
from seasonfl.cli.estimate import estimate_cpu_seconds, format_duration, select_spaced_indices
from seasonfl.data.dataset import format_list
from seasonfl.federation.job import Job
from seasonfl.report.figures.partition import plot_partition
from seasonfl.report.tables import Table
from seasonfl.runner.execution.local_executor import LocalExecutor
from seasonfl.runner.planning.plan import plan_experiment
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.arms import check_arm_names
from seasonfl.settings.experiment import Experiment
from seasonfl.settings.layers import FlatSettings
from seasonfl.utils.files import lock_output_directory

_MAX_PLOTTED_CLIENTS = 50
_MAX_PLOTTED_ROUNDS = 500


def inspect_experiment(
    experiment: Experiment,
    overrides: FlatSettings,
    quick: bool,
    output_directory: Path,
    estimate: bool,
    plot: bool = True,
) -> None:
    """Print and plot the split of `experiment`. With `estimate`, also print its training time."""
    check_arm_names([experiment], overrides)
    executor = LocalExecutor("cpu", None)
    with lock_output_directory(output_directory):
        shard_directory = output_directory / "shards" if experiment.shards else None
        experiment_plan = plan_experiment(
            experiment, overrides, Planner(executor.hardware, "auto", quick, shard_directory)
        )
        job = experiment_plan.arms[0].first_job
        print(f"{describe_dataset(job.data)}\n")
        print(_build_phase_table(job).to_text())
        if shard_directory and shard_directory.exists():
            print(f"\nShards: {shard_directory}")
        if not all(arm.first_job.spec.privacy.pools_rows for arm in experiment_plan.arms):
            print("\nUnder privacy no figure is written, since it would show clients' rows.")
        elif plot:
            print(f"\nPartition by client and phase: {_draw_partition(job, output_directory)}")
            if not job.data.is_table:
                figure = plot_sample_images(job.data, job.spec.task, output_directory)
                print(f"Sample inputs: {figure}")
    if estimate:
        duration = format_duration(estimate_cpu_seconds(experiment_plan) / executor.workers)
        print(f"Training takes {duration} on this machine's {executor.workers} cores.")
        if any(arm.first_job.spec.extractor for arm in experiment_plan.arms):
            print("That excludes feature extraction and ridge solves.")


def _build_phase_table(job: Job) -> Table:
    """Tabulate the rounds, rows, clients and classes of each phase of `job`."""
    rows: list = []
    strata = job.spec.task.strata
    for phase, shards in zip(job.spec.schedule.phases, job.split.partitions, strict=True):
        sizes = shards.sizes[shards.sizes > 0].tolist() or [0]
        size_range = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
        classes = [strata[index] for index in np.flatnonzero(job.train.count_strata(shards.rows))]
        class_names = "all" if classes == strata else format_list(classes, 5)
        counts = (
            f"{count:,}" for count in (phase.rounds, len(shards.rows), np.count_nonzero(sizes))
        )
        rows.append([phase.name, *counts, size_range, class_names])
    label_heading = "Classes" if job.spec.task.has_classes else "Labels"
    header = ["Phase", "Rounds", "Rows", "Clients", "Rows each", label_heading]
    return Table("phases", f"The split for seed {job.spec.seed}:", header, rows)


def _draw_partition(job: Job, output_directory: Path) -> Path:
    """Plot the class counts by client and round, and return the figure's path."""
    schedule = job.spec.schedule
    clients = select_spaced_indices(job.split.client_count, _MAX_PLOTTED_CLIENTS)
    round_numbers = [
        index + 1 for index in select_spaced_indices(schedule.round_count, _MAX_PLOTTED_ROUNDS)
    ]
    counts = np.array(
        [
            [
                job.train.count_strata(job.get_client_data(client).get_current_ids(round_number))
                for round_number in round_numbers
            ]
            for client in clients
        ]
    )
    phases = [
        schedule.phases[schedule.get_phase(round_number)].name for round_number in round_numbers
    ]
    names = [job.get_client_name(client) for client in clients]
    return plot_partition(counts, names, job.spec.task.strata, phases, output_directory)

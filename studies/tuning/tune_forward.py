"""How does adaptive-window replay compare with FedAvg, replay and its own variants?

It prints each variant's lead over the better of those two, in points of forward accuracy or in
percent of MAE, on synthetic streams under the file that `seasonfl init` writes.

Cost: about a minute a seed on one core.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from seasonfl import Experiment
from seasonfl.cli.init_command import write_experiment_file
from seasonfl.federation.job import Job
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.runner.planning.plan import count_tuning_periods, plan_experiment
from seasonfl.runner.planning.planner import Planner
from seasonfl.utils.hardware import detect_hardware, use_single_thread
from studies.tuning.streams import STREAMS, Stream

VARIANTS: dict[str, dict[str, Any]] = {
    "recommended": {},
    "whole buffer": {"method.name": "replay"},
    "no caution": {"method.caution": 0.0},
    "no margin": {"method.margin": 0.0},
    "constant lr": {"server.optimizer": "fedavg"},
    "momentum": {"server.optimizer": "fedavgm"},
    "more decay": {"training.weight_decay": 0.01},
    "balanced": {"preset": "balanced"},
}


def create_starter_experiment(stream: Stream, directory: Path) -> Experiment:
    """Write `stream` to `directory`, and return the experiment that `seasonfl init` creates."""
    table = directory / "stream.csv"
    file = directory / "experiment.toml"
    table.write_text(stream.to_csv())
    roles = {f"data.{role}": role for role in ("label", "time", "client")}
    with contextlib.redirect_stdout(io.StringIO()):
        write_experiment_file(str(table), roles | {"data.period": "value"}, file)
    experiment = Experiment.from_file(file)
    experiment.settings.pop("metric", None)  # accuracy also where a class is rare
    return experiment


def compute_improvements(
    starter: Experiment, variants: dict[str, dict[str, Any]], seeds: int, early: bool = False
) -> dict[str, float]:
    """Return each variant's improvement over the better of FedAvg and replay.

    With `early`, only the first quarter of the periods is trained on and scored.
    """
    recommended = starter.arms["recommended"]
    arms = {
        **{name: starter.arms[name] for name in ("fedavg", "replay", "recommended")},
        **{name: {**recommended, **overrides} for name, overrides in variants.items()},
    }
    experiment = Experiment(starter.file, arms=arms, seeds=seeds, baselines=[], **starter.settings)
    planned_arms = plan_experiment(experiment, {}, Planner(detect_hardware("cpu"))).arms
    scores = {
        arm.name: statistics.fmean(_compute_forward_score(job, early) for job in candidate.jobs)
        for arm, [candidate] in planned_arms
    }
    reference_scores = (scores["fedavg"], scores["replay"])
    if planned_arms[0].first_job.spec.task.has_classes:
        return {name: scores[name] - max(reference_scores) for name in variants}
    return {name: 100 * (1 - scores[name] / min(reference_scores)) for name in variants}


def _compute_forward_score(job: Job, early: bool) -> float:
    if early:
        schedule = job.spec.schedule.truncate_stages(count_tuning_periods(job))
        job = replace(job, spec=replace(job.spec, schedule=schedule))
    with use_single_thread():
        *_, state = simulate_rounds(job, map_in_process)
    by_period = state.prequential.build_record(job)["scores"][job.spec.metric.name]
    return statistics.fmean(score for score in by_period if score is not None)


def _print_row(name: str, by_variant: dict[str, float]) -> None:
    print(
        f"{name:32}" + "".join(f"{improvement:+14.1f}" for improvement in by_variant.values()),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="files from `seasonfl init`, not the streams")
    parser.add_argument("--early", action="store_true", help="their first quarter of periods only")
    parser.add_argument("--seeds", type=int, default=1)
    flags = parser.parse_args()
    print(" " * 32 + "".join(f"{name:>14}" for name in VARIANTS))
    for file in flags.files:
        _print_row(
            file,
            compute_improvements(Experiment.from_file(file), VARIANTS, flags.seeds, flags.early),
        )
    if not flags.files:
        for name, stream in STREAMS.items():
            with tempfile.TemporaryDirectory() as directory:
                _print_row(
                    name,
                    compute_improvements(
                        create_starter_experiment(stream, Path(directory)), VARIANTS, flags.seeds
                    ),
                )


if __name__ == "__main__":
    main()

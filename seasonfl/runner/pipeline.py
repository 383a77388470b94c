"""The experiment pipeline: plan, run the uncached jobs, and write the results."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from seasonfl.federation.job import Job
from seasonfl.results.experiment_result import ArmResult, Environment, ExperimentResult, Failure
from seasonfl.runner.execution.baselines import add_baselines
from seasonfl.runner.execution.cache import RunCache
from seasonfl.runner.execution.dask_executor import DaskExecutor
from seasonfl.runner.execution.failures import combine_errors
from seasonfl.runner.execution.local_executor import LocalExecutor
from seasonfl.runner.execution.outputs import describe_arm, describe_environment
from seasonfl.runner.execution.progress import print_line
from seasonfl.runner.execution.result_writer import ResultWriter, SavedExperiment
from seasonfl.runner.execution.round_callbacks import RoundCallback, RoundCallbacks
from seasonfl.runner.execution.run_tracker import RunTracker, StartCallback
from seasonfl.runner.execution.sweeps import (
    describe_trials,
    report_failed_trials,
    run_trials,
    select_winner,
)
from seasonfl.runner.planning.plan import Plan, PlannedArm, plan_experiment
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.arms import check_arm_names
from seasonfl.settings.experiment import Experiment
from seasonfl.settings.layers import FlatSettings
from seasonfl.utils import file_dependencies
from seasonfl.utils.errors import InputError, MissingData, RunFailed
from seasonfl.utils.files import OutputDirectory, lock_output_directory


@dataclass(frozen=True)
class RunOptions:
    """The options of one command, common to all of its experiments."""

    output_directory: Path
    overrides: FlatSettings = field(default_factory=dict)
    workers: int | None = None
    device: str = "auto"
    precision: str = "auto"
    quick: bool = False
    fresh: bool = False
    scheduler: Any = None
    command: str = ""
    """The command that reproduces the results, shown in the report."""
    check_outputs: Callable[[OutputDirectory, Collection[str]], None] = lambda directory, names: (
        None
    )
    """A check before training that the caller's outputs would overwrite no user file."""
    on_round: RoundCallback | None = None
    tensorboard: Path | None = None
    on_start: StartCallback | None = None


class Completion(NamedTuple):
    saved: dict[Experiment, SavedExperiment]
    error: InputError | RunFailed | None
    """The combined error of the failed runs, which the caller raises after writing its outputs."""


def run_experiments(
    experiments: list[Experiment], options: RunOptions, optional: Collection[Experiment] = ()
) -> Completion:
    """Run and save `experiments`. Skip those in `optional` whose data is missing."""
    check_arm_names(experiments, options.overrides)
    callbacks = RoundCallbacks(options.on_round, options.tensorboard)
    file_dependencies.recorded.clear()
    with (
        lock_output_directory(options.output_directory),
        closing(_create_executor(options)) as executor,
    ):
        writer = ResultWriter(options.output_directory, options.overrides, options.quick)
        for experiment in experiments:  # before planning, which writes the shards
            writer.add_experiment(experiment)
        options.check_outputs(writer.directory, writer.names.values())
        plans = _plan_experiments(experiments, options, optional, executor)
        for experiment_plan in plans:
            writer.check_plan(experiment_plan)
        options.check_outputs(writer.directory, writer.names.values())
        cache = RunCache(options.output_directory / "cache", options.fresh)
        tracker = RunTracker(executor, cache, callbacks, options.on_start)
        return _run_plans(plans, tracker, options, writer)


def _create_executor(options: RunOptions) -> LocalExecutor | DaskExecutor:
    if options.scheduler is None:
        return LocalExecutor(options.device, options.workers)
    return DaskExecutor(options.scheduler, options.device)


def _plan_experiments(
    experiments: list[Experiment],
    options: RunOptions,
    optional: Collection[Experiment],
    executor: LocalExecutor | DaskExecutor,
) -> list[Plan]:
    planner = Planner(executor.hardware, options.precision, options.quick)
    plans = []
    for experiment in experiments:
        planner.shard_directory = options.output_directory / "shards" if experiment.shards else None
        try:
            plans.append(plan_experiment(experiment, options.overrides, planner))
        except MissingData as error:
            message = f"{error}. {experiment.data_hint}".strip()
            if experiment not in optional:
                raise MissingData(message) from error
            print_line(f"Skipped {message}")
    return plans


def _run_plans(
    plans: list[Plan], tracker: RunTracker, options: RunOptions, writer: ResultWriter
) -> Completion:
    """Run `plans`, and save each with its finished runs and a record of its failures."""
    arms = [arm for experiment_plan in plans for arm in experiment_plan.arms]
    run_trials(arms, tracker)
    for experiment_plan in plans:
        name = writer.names[experiment_plan.experiment]
        for planned_arm in experiment_plan.arms:
            for job in _get_final_jobs(planned_arm, tracker):
                tracker.callbacks.add_job(name, planned_arm.arm.name, job)
    tracker.run_jobs([job for arm in arms for job in _get_final_jobs(arm, tracker)])
    saved = {}
    for experiment_plan in plans:
        result = _build_result(experiment_plan, tracker, options)
        result = add_baselines(experiment_plan, result, tracker)
        models = (
            (planned_arm.arm.name, job, tracker.load_output(job))
            for planned_arm in experiment_plan.arms
            for job in _get_final_jobs(planned_arm, tracker)
            if job.key in tracker.records
        )
        experiment = experiment_plan.experiment
        saved[experiment] = writer.save_results(experiment, result, models)
    error = combine_errors(tracker.reported_errors) if tracker.reported_errors else None
    return Completion(saved, error)


def _get_final_jobs(planned_arm: PlannedArm, tracker: RunTracker) -> list[Job]:
    """Return a job for each seed, or none if every trial of the arm's sweep failed."""
    winner = select_winner(planned_arm.candidates, tracker)
    return winner.jobs if winner else []


def _build_result(
    experiment_plan: Plan, tracker: RunTracker, options: RunOptions
) -> ExperimentResult:
    """Assemble the metrics of `experiment_plan` from the records and errors in `tracker`."""
    experiment = experiment_plan.experiment
    arms = {}
    failures = []
    for planned_arm in experiment_plan.arms:
        arm, candidates = planned_arm
        jobs = _get_final_jobs(planned_arm, tracker)
        records = tracker.get_records(jobs)
        trials = [candidate.trial for candidate in candidates if candidate.trial]
        if errors := tracker.report_errors(jobs or trials):
            failures.append(
                Failure(
                    kind="arm", name=arm.name, label=arm.label, errors=errors, finished_runs=records
                )
            )
        else:
            arms[arm.name] = ArmResult(
                label=arm.label,
                **describe_arm(jobs[0], experiment.directory),
                runs=records,
                sweep=describe_trials(candidates, tracker),
            )
        if jobs:
            failures += report_failed_trials(planned_arm, tracker)
    job = jobs[0] if jobs else planned_arm.first_job
    return ExperimentResult(
        title=experiment_plan.title,
        question=experiment.question,
        study=experiment.study,
        quick=options.quick,
        command=options.command,
        score=job.spec.metric.name,
        classes=job.data.classes,
        environment=Environment(**describe_environment(job, tracker.executor.workers)),
        arms=arms,
        failures=failures,
        tuning_periods=experiment_plan.tuning_period_count,
    )

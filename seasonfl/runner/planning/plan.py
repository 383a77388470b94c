"""The plan of an experiment: the jobs of every arm, seed and sweep trial."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.federation.evaluation.forward import has_forward_scores
from seasonfl.federation.job import Job
from seasonfl.privacy import create_privacy
from seasonfl.runner.baselines import (
    DEFAULT_BASELINES,
    LOCAL,
    Baseline,
    check_baseline_names,
    create_baselines,
)
from seasonfl.runner.planning import grid
from seasonfl.runner.planning.metric_checks import check_metrics
from seasonfl.runner.planning.planner import Planner
from seasonfl.runner.planning.unused_settings import describe_unused_settings
from seasonfl.settings.arms import Arm, resolve_arms, resolve_experiment_options
from seasonfl.settings.experiment import Experiment
from seasonfl.settings.layers import FlatSettings
from seasonfl.settings.schema import Settings
from seasonfl.utils.errors import InputError, prefix_input_errors
from seasonfl.utils.files import compute_digest


class Candidate(NamedTuple):
    """One combination of an arm's swept values, with its jobs."""

    values: FlatSettings
    trial: Job | None
    """The tuning run on the validation data or the earliest periods. None without a sweep."""
    jobs: list[Job]
    plan_local_jobs: Callable[[], list[Job]]
    """A function that plans `jobs` with local-only training, or raises InputError."""
    plan_neighbours: Callable[[], list["Candidate"]]
    """A function that plans the adjacent candidates in the sweep's grid."""


class PlannedArm(NamedTuple):
    arm: Arm
    candidates: list[Candidate]
    """The candidates to evaluate. A sweep with a trial limit starts with the grid's center."""

    @property
    def first_job(self) -> Job:
        return self.candidates[0].jobs[0]


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    title: str
    arms: list[PlannedArm]
    baselines: list[Baseline]
    has_local_baseline: bool
    """Whether the best arm is rerun with local-only training, as a baseline."""

    @property
    def tuning_period_count(self) -> int:
        trials = (candidate.trial for _, candidates in self.arms for candidate in candidates)
        return max((count_tuning_periods(trial) for trial in trials if trial), default=0)


def plan_experiment(experiment: Experiment, overrides: FlatSettings, planner: Planner) -> Plan:
    """Validate `experiment` with `overrides` applied, and plan its jobs and baselines."""
    with prefix_input_errors(experiment.file.name if experiment.file else experiment.name):
        options = resolve_experiment_options(experiment, overrides)

        def has_periods(settings: Settings) -> bool:
            return bool(planner.load_dataset(settings, options.seed).periods)

        arms = resolve_arms(experiment, overrides, has_periods)
        _check_privacy_enabled(arms)
        planned_arms = _plan_arms(arms, overrides, planner)
        _check_same_classes(planned_arms)
        check_metrics([job for _, candidates in planned_arms for job in _list_jobs(candidates)])
        baseline_names = DEFAULT_BASELINES if options.baselines is None else options.baselines
        baselines, has_local_baseline = _plan_baselines(planned_arms, baseline_names)
        if not planner.quick:  # which overwrites settings
            _warn_of_unused_settings(planned_arms)
        return Plan(experiment, options.title, planned_arms, baselines, has_local_baseline)


def count_tuning_periods(trial: Job) -> int:
    """Count the periods that `trial` tunes on: a quarter and at least 2, or 0 if too few exist."""
    period_count = len(trial.data.periods)
    return max(2, period_count // 4) if period_count > 2 and has_forward_scores(trial) else 0


def _check_privacy_enabled(arms: list[Arm]) -> None:
    """Raise InputError if privacy settings are present but no arm enables privacy."""
    sections = [settings.privacy for arm in arms for _, settings in arm.candidates]
    is_configured = any(section.model_fields_set for section in sections)
    if is_configured and not any(section.enabled for section in sections):
        raise InputError("privacy is off until privacy.epsilon or noise_multiplier is set")


def _warn_of_unused_settings(planned_arms: list[PlannedArm]) -> None:
    runs = (
        (arm, settings, candidate.jobs[0])
        for arm, candidates in planned_arms
        for values, settings in arm.candidates
        for candidate in candidates
        if candidate.values == values
    )
    for message in describe_unused_settings(runs):
        print(f"warning: {message}", file=sys.stderr)


def _list_jobs(candidates: list[Candidate]) -> list[Job]:
    """Return the first job and any trial of each of `candidates`."""
    return [job for candidate in candidates for job in (candidate.jobs[0], candidate.trial) if job]


def _check_same_classes(planned_arms: list[PlannedArm]) -> None:
    reference = planned_arms[0].first_job.data
    for planned_arm in planned_arms:
        data = planned_arm.first_job.data
        if (data.task, data.classes) != (reference.task, reference.classes):
            raise InputError(
                f"arm {planned_arm.arm.name} has other classes or another task than arm "
                f"{planned_arms[0].arm.name}; move it to a separate experiment"
            )


def _plan_arms(arms: list[Arm], overrides: FlatSettings, planner: Planner) -> list[PlannedArm]:
    is_buffer_required = False
    for arm in arms:
        with prefix_input_errors(f"arm {arm.name}"):
            is_buffer_required |= any(
                create_algorithm(settings).traits.buffer == "required"
                for _, settings in arm.candidates
            )
    planned_arms = []
    for arm in arms:
        with prefix_input_errors(f"arm {arm.name}"):
            overridden_keys = {key.removeprefix(f"arms.{arm.name}.") for key in overrides}
            is_arm_buffer = arm.sets_buffer or not is_buffer_required
            candidates = _plan_candidates(arm, is_arm_buffer, overridden_keys, planner)
            planned_arms.append(PlannedArm(arm, candidates))
    return planned_arms


def _plan_baselines(
    planned_arms: list[PlannedArm], names: list[str]
) -> tuple[list[Baseline], bool]:
    """Return the applicable baselines among `names`, and whether to run the local-only one."""
    check_baseline_names(names)
    jobs = [planned_arm.first_job for planned_arm in planned_arms]
    if not all(job.spec.privacy.is_publishable("baselines") for job in jobs):
        return [], False
    forward_jobs = [job for job in jobs if has_forward_scores(job)]
    if not forward_jobs:
        return [], False
    # A frozen control keeps its first scaling, and the baselines must not.
    training_jobs = (
        job for job in forward_jobs if job.spec.should_train(job.spec.schedule.round_count)
    )
    reference_job = next(training_jobs, forward_jobs[0])
    if len({job.data.digest for job in planned_arms[0].candidates[0].jobs}) > 1:
        # The data differs by seed, and the other baselines would use only one seed's rows.
        names = [name for name in names if name == LOCAL]
    return create_baselines(
        reference_job, names
    ), LOCAL in names and reference_job.split.client_count > 1


def _plan_candidates(
    arm: Arm, is_arm_buffer: bool, overridden_keys: set[str], planner: Planner
) -> list[Candidate]:
    combinations = dict(zip(grid.list_points(arm.grid), arm.candidates, strict=True))
    plan_jobs = partial(
        planner.plan_jobs, is_arm_buffer=is_arm_buffer, overridden_keys=overridden_keys
    )

    def plan_trial(values: FlatSettings, settings: Settings) -> Job:
        if not create_privacy(settings).is_publishable("sweep"):
            raise InputError("privacy does not cover a sweep; tune on public data instead")
        assignments = ", ".join(f"{key}={value}" for key, value in values.items())
        settings = settings.replace_values("data", evaluate_on="validation")
        trial: Job = plan_jobs(f"{arm.name} trial ({assignments})", settings, arm.seeds[:1])[0]
        if period_count := count_tuning_periods(trial):
            spec = replace(trial.spec, schedule=trial.spec.schedule.truncate_stages(period_count))
            return replace(trial, key=compute_digest(trial.key, period_count), spec=spec)
        return trial

    @cache
    def plan_candidate(point: grid.Point) -> Candidate:
        values, settings = combinations[point]
        trial = plan_trial(values, settings) if values else None
        jobs = plan_jobs(arm.name, settings, arm.seeds)

        def plan_local_jobs() -> list[Job]:
            local_settings = settings.model_copy(update={"control": LOCAL})
            return plan_jobs(f"{arm.name} alone", local_settings, arm.seeds, saves_model=False)

        def plan_neighbours() -> list[Candidate]:
            with prefix_input_errors(f"arm {arm.name}"):
                return [plan_candidate(other) for other in grid.list_neighbours(point, arm.grid)]

        return Candidate(values, trial, jobs, plan_local_jobs, plan_neighbours)

    if arm.trials is None:
        return [plan_candidate(point) for point in combinations]
    for point in grid.list_axis_points(arm.grid):  # validates every swept value before training
        plan_candidate(point)
    return [plan_candidate(grid.get_center(arm.grid))]

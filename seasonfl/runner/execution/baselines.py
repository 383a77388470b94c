"""Baseline evaluation for an experiment whose arms have finished."""

import statistics
from dataclasses import replace
from functools import cached_property

from seasonfl.federation.evaluation.forward import has_client_scores, has_forward_scores
from seasonfl.federation.job import CLIENT_SAMPLE_SIZE, Job
from seasonfl.results.experiment_result import ExperimentResult, Failure, RunError
from seasonfl.results.forgetting import get_metric_sign
from seasonfl.results.forward import BaselineResult, PeriodScores
from seasonfl.runner.baselines import LOCAL, Baseline, create_baselines
from seasonfl.runner.execution.checkpoint_store import CheckpointStore
from seasonfl.runner.execution.failures import summarize_error
from seasonfl.runner.execution.period_digests import chain_digests, compute_row_digests
from seasonfl.runner.execution.progress import print_line
from seasonfl.runner.execution.run_tracker import RunTracker
from seasonfl.runner.execution.sweeps import select_winner
from seasonfl.runner.planning.cache_key import digest_metric, get_library_versions
from seasonfl.runner.planning.plan import Plan
from seasonfl.utils.errors import InputError
from seasonfl.utils.files import compute_digest
from seasonfl.utils.hardware import use_single_thread
from seasonfl.utils.source_digest import compute_run_code_digest


def add_baselines(plan: Plan, result: ExperimentResult, tracker: RunTracker) -> ExperimentResult:
    """Return `result` with its baselines, and with a failure for each one that raised."""
    baselines = {}
    failures = list(result.failures)
    for baseline in _select_baselines(plan, result):
        try:
            baselines[baseline.name] = _compute_baseline(baseline, tracker)
        except Exception as error:
            tracker.reported_errors[f"baseline {baseline.name} of {plan.experiment.name}"] = error
            errors = [RunError(seed=None, message=summarize_error(error))]
            failures.append(
                Failure(kind="baseline", name=baseline.name, label=baseline.label, errors=errors)
            )
    local_result = _run_local_baseline(plan, result, tracker) if plan.has_local_baseline else None
    if isinstance(local_result, Failure):
        failures.append(local_result)
    elif local_result:
        baselines[LOCAL] = local_result
    return result.model_copy(update={"baselines": baselines, "failures": failures})


def _select_baselines(plan: Plan, result: ExperimentResult) -> list[Baseline]:
    """Return baselines that use the rows of the first finished arm, for a paired comparison."""
    arms = [planned_arm for planned_arm in plan.arms if has_forward_scores(planned_arm.first_job)]
    finished_arm = next(
        (planned_arm for planned_arm in arms if planned_arm.arm.name in result.arms), None
    )
    if finished_arm is None:
        return []
    if finished_arm is arms[0]:
        return plan.baselines
    return create_baselines(finished_arm.first_job, [baseline.name for baseline in plan.baselines])


def _compute_baseline(baseline: Baseline, tracker: RunTracker) -> BaselineResult:
    """Score the periods that have no checkpoint of `baseline`, and store theirs."""
    job = baseline.job
    digests = _compute_digests(baseline)
    store = CheckpointStore(tracker.cache.get_periods_path(job, baseline.name), "baseline")
    start = 0
    for period in store.find_periods(digests):
        if (stored := store.load_entry(period, digests[period])) is not None:
            baseline = _bind_job(stored, job)
            start = period + 1
            break
    if start < len(digests):
        print_line(f"Baseline: {baseline.label.lower()}.")
    with use_single_thread():
        for period in range(start, len(digests)):
            baseline.score_period(period)
            store.save_period(period, digests, _bind_job(baseline, None))
    return BaselineResult(label=baseline.label, runs=[PeriodScores(**baseline.build_record())])


def _compute_digests(baseline: Baseline) -> list[str]:
    """Digest, for each period, all that the state of `baseline` after it depends on."""
    job = baseline.job
    spec = job.spec
    settings = [baseline.name, digest_metric(spec), spec.settings.federation.min_rows]
    platform = [compute_run_code_digest(), get_library_versions()]
    periods = (
        (
            rows,
            repr(spec.get_rescaling(spec.schedule.get_first_round(period) - 1)),
            has_client_scores(len(job.data.clients), period),
        )
        for period, rows in enumerate(compute_row_digests(job.data).evaluation)
    )
    return chain_digests([settings, platform], periods)


def _bind_job(baseline: Baseline, job: Job | None) -> Baseline:
    """Copy `baseline`, and any that it holds, with `job` and without its cached properties."""
    bound = object.__new__(type(baseline))
    for name, value in vars(baseline).items():
        if not isinstance(getattr(type(baseline), name, None), cached_property):
            vars(bound)[name] = _bind_job(value, job) if isinstance(value, Baseline) else value
    vars(bound)["job"] = job
    return bound


def _limit_to_client_sample(job: Job) -> Job:
    spec = replace(job.spec, uses_client_sample=True)
    return replace(job, key=compute_digest(job.key, "client sample"), spec=spec)


def _run_local_baseline(
    plan: Plan, result: ExperimentResult, tracker: RunTracker
) -> BaselineResult | Failure | None:
    """Rerun the best arm that supports local-only training, with each client isolated."""
    scored_arms = {}
    for arm, candidates in plan.arms:
        arm_result = result.arms.get(arm.name)
        if arm_result and arm_result.summary.forward and not arm_result.config.is_control:
            scored_arms[arm.name] = (
                get_metric_sign(arm_result.score) * arm_result.summary.forward.mean,
                candidates,
            )
    for name in sorted(scored_arms, key=lambda name: scored_arms[name][0], reverse=True):
        winner = select_winner(scored_arms[name][1], tracker)
        assert winner is not None
        try:
            jobs = winner.plan_local_jobs()
        except InputError:
            continue
        label = f"{result.arms[name].label}, local training"
        sample_size = CLIENT_SAMPLE_SIZE if jobs[0].has_client_sample else None
        if sample_size:
            jobs = list(map(_limit_to_client_sample, jobs))
            label += f" (on {sample_size} of {jobs[0].split.client_count:,} clients)"
        tracker.run_jobs(jobs)
        records = tracker.get_records(jobs)
        if errors := tracker.report_errors(jobs):
            return Failure(
                kind="baseline", name=LOCAL, label=label, errors=errors, finished_runs=records
            )
        return BaselineResult(
            label=label,
            runs=[record.forward for record in records if record.forward],
            arm=name,
            steps=statistics.fmean(record.steps or 0 for record in records),
            sampled_clients=sample_size,
        )
    return None

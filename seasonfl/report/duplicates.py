"""One set of runs for each configuration that several experiments of a report contain."""

import re

import numpy as np

from seasonfl.report.used_settings import is_default, select_used_settings
from seasonfl.results.experiment_result import ArmResult, ExperimentResult

# The mean absolute difference between two curves of one seed that rounding can cause, in points.
_ROUNDING_TOLERANCE = 1.5


def share_duplicate_runs(results: dict[str, ExperimentResult]) -> dict[str, ExperimentResult]:
    """Give each arm the runs of its duplicate with the most seeds.

    Arms with forward scores keep their runs, which are paired with those of their baselines.
    """
    sources = [(result, arm) for result in results.values() for arm in result.arms.values()]
    sources.sort(key=lambda source: -len(source[1].runs))

    def select_runs(result: ExperimentResult, arm: ArmResult) -> ArmResult:
        for other_result, other in sources:
            if other is arm or arm.forward:
                break
            if is_duplicate(arm, other, result.environment == other_result.environment):
                if other_result is result or other.summary.final == arm.summary.final:
                    break
                fields = {"label": arm.label, "config": arm.config, "sweep": arm.sweep}
                return other.model_copy(update=fields | {"run_source": other_result.title})
        return arm

    return {
        name: result.model_copy(
            update={"arms": {key: select_runs(result, arm) for key, arm in result.arms.items()}}
        )
        for name, result in results.items()
    }


def get_run_source(arm: ArmResult) -> str:
    """Return the title of the experiment whose runs `arm` has, or "" if they are its own."""
    return getattr(arm, "run_source", "")


def is_duplicate(arm: ArmResult, other: ArmResult, is_same_build: bool) -> bool:
    """Return True if the arms have the same settings, and the same curves for their common seeds.

    Settings do not identify a user's data or code, so the curves must be equal. Only on the
    bundled data set, which cannot change, may another build round differently.
    """
    if arm.score.name != other.score.name or arm.first_run.phase != other.first_run.phase:
        return False
    curves = {run.seed: run.get_curve(arm.score) for run in arm.runs}
    differences = [
        np.abs(np.subtract(run.get_curve(arm.score), curves[run.seed])).mean()
        for run in other.runs
        if run.seed in curves
    ]
    may_round = not is_same_build and arm.config.data.source == "fashion-mnist"
    tolerance = _ROUNDING_TOLERANCE if may_round and arm.score.unit == "%" else 0
    if max(differences, default=np.inf) > tolerance:
        return False
    first, second = map(select_used_settings, (arm, other))
    # An older file lacks the settings and method parameters that were added since.
    return all(first[key] == second[key] for key in first.keys() & second.keys()) and all(
        is_default(key, (first | second)[key]) or re.match(r"method\.(?!name)", key)
        for key in first.keys() ^ second.keys()
    )

"""Queries over a group of arms: selection, ranking and grouping."""

from collections import defaultdict

from seasonfl.report.used_settings import is_default
from seasonfl.results.experiment_result import ArmResult
from seasonfl.results.forgetting import get_metric_sign

Arms = dict[str, ArmResult]
"""Arm results by name. All share one main score."""


def has_tasks(arms: Arms) -> bool:
    """Return True if any arm is class-incremental, and so is scored on the classes seen so far."""
    return any(arm.config.drift.tasks for arm in arms.values())


def get_first_arm(arms: Arms) -> ArmResult:
    return next(iter(arms.values()))


def select_candidates(arms: Arms) -> Arms:
    """Select the arms that are neither controls nor oracles, or all arms if there are none."""

    def is_reference(arm: ArmResult) -> bool:
        names = (arm.config.method.name, arm.config.to_flat_settings().get("detection.rule"))
        return arm.config.is_control or any(str(name).endswith("oracle") for name in names)

    return {name: arm for name, arm in arms.items() if not is_reference(arm)} or arms


def has_forward_scores(arms: Arms) -> bool:
    return any(arm.forward for arm in arms.values())


def rank_arms(arms: Arms) -> list[str]:
    """Return the candidates' names, best first.

    Forward scores take precedence. Only arms scored on the same rows as the first are then ranked.
    """
    scores = {name: arm.summary.final for name, arm in select_candidates(arms).items()}
    if has_forward_scores(arms):
        candidates = select_candidates({name: arm for name, arm in arms.items() if arm.forward})
        forward = {name: arm.forward for name, arm in candidates.items() if arm.forward}
        first = next(iter(forward.values()))
        scores = {
            name: arm_scores.mean
            for name, arm_scores in forward.items()
            if arm_scores.is_comparable(first)
        }
    sign = get_metric_sign(get_first_arm(arms).score)
    return sorted(scores, key=lambda name: -sign * scores[name].mean)


def find_matched_controls(arms: Arms) -> dict[str, str]:
    """Map the name of each arm that has a matched control to that control's name."""
    return {
        name: control
        for name, arm in select_candidates(arms).items()
        for control in arms
        if control != name and arms[control].config.is_matched_control(arm.config)
    }


def group_by_scenario(arms: Arms) -> list[list[str]]:
    """Group the names of `arms` by federation, phases, drift and privacy budget."""
    groups = defaultdict(list)
    for name, arm in arms.items():
        config = arm.config
        epsilon = arm.summary.epsilon
        # Defaults are omitted, since an older file lacks the settings that were added since.
        settings = {
            key: value
            for key, value in sorted(config.to_flat_settings().items())
            if key.startswith(("federation.", "phases.", "drift.")) and not is_default(key, value)
        }
        phase_names = [phase.name for phase in config.phases]
        scenario = [settings, phase_names, epsilon and round(epsilon.mean, 1)]
        groups[repr(scenario)].append(name)
    return list(groups.values())


def describe_seeds(arms: Arms) -> str:
    counts = sorted({len(arm.runs) for arm in arms.values()})
    if counts == [1]:
        return "one seed"
    text = f"mean ± standard deviation over {' or '.join(str(n) for n in counts if n > 1)} seeds"
    return f"{text}, or one seed where ± is absent" if counts[0] == 1 else text


def get_evaluation_split(arms: Arms) -> str:
    return " or ".join(sorted({arm.config.data.evaluate_on for arm in arms.values()}))


def simulates_privacy(arms: Arms) -> bool:
    return any(arm.first_run.privacy == "simulation" for arm in arms.values())


def is_imbalanced(arms: Arms) -> bool:
    """Return True if accuracy and balanced accuracy differ by over one point in any arm."""
    for arm in arms.values():
        accuracy, balanced = map(arm.summary.scores.get, ("accuracy", "balanced_accuracy"))
        if accuracy and balanced and abs(accuracy.mean - balanced.mean) > 1:
            return True
    return False

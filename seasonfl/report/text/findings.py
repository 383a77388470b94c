"""Findings: sentences computed from the final scores of arms."""

from itertools import pairwise, takewhile
from typing import NamedTuple

from seasonfl.report.alarms import AlarmTotals, count_alarms_by_rule
from seasonfl.report.arms import (
    Arms,
    find_matched_controls,
    get_first_arm,
    group_by_scenario,
    is_imbalanced,
    rank_arms,
    select_candidates,
)
from seasonfl.report.figures.style import truncate_text
from seasonfl.report.scale import Scale
from seasonfl.report.tables import NumericCell
from seasonfl.report.text.formatting import format_count, format_list
from seasonfl.report.text.labels import quote_label
from seasonfl.report.trends import MAJORITY_SHARE, TrendAxis, TrendLine, find_main_trend
from seasonfl.results.estimates import Estimate, compute_estimate
from seasonfl.results.experiment_result import ArmResult
from seasonfl.results.forgetting import get_metric_sign

_MAX_NAMED = 6


class Finding(NamedTuple):
    answer: str
    detail: str = ""


def create_findings(arms: Arms) -> list[Finding]:
    """Return the findings for `arms` without forward scores. The first is the main result."""
    if totals := count_alarms_by_rule(arms):
        first, *others = (
            _describe_alarms(rule, rule_totals) for rule, rule_totals in totals.items()
        )
        return [Finding(first, " ".join(others))]
    groups = group_by_scenario(select_candidates(arms))
    if trend := find_main_trend(arms, MAJORITY_SHARE if len(groups) > 1 else 1):
        first, *others = _describe_trend(arms, *trend)
        trend_names = {name for line in trend[1] for name in line.points}
        others += [
            _describe_ranking(arms, group)
            for group in groups
            if group[1:] and not trend_names >= set(group)
        ]
        return [Finding(first, " ".join(others))]
    candidates = [_describe_ablation(arms) or _describe_best_arm(arms), _describe_drift_cost(arms)]
    if len(groups) > 1:
        candidates = [_describe_scenarios(arms, groups)]
    return [*filter(None, [*candidates, _describe_balanced_accuracy(arms)])]


def describe_difference(difference: Estimate | None, scale: Scale, name: str) -> str:
    """Describe `difference` from `name`, as in "1.2 points better than FedAvg"."""
    if difference is None:
        return f"not comparable with {name}, which has other seeds"
    if difference.mean == 0:
        return f"equal to {name}"
    direction = "better" if get_metric_sign(scale.score) * difference.mean > 0 else "worse"
    size = scale.format_difference(abs(difference.mean))
    text = f"{direction} than {name}"
    text = f"{size} {text}" if scale.is_percent else f"{text} by {size}"
    difference = difference.clip_interval(*scale.difference_limits)
    if difference.ci95 is None:
        return text
    low, high = sorted(bound if difference.mean > 0 else -bound for bound in difference.ci95)
    noise = ", not significant" if difference.contains_zero else ""
    return f"{text} (95% CI {scale.format_number(low)} to {scale.format_number(high)}{noise})"


def describe_final_difference(arm: ArmResult, other: ArmResult, scale: Scale, name: str) -> str:
    """Describe the difference of the mean final scores, with an interval if the seeds match."""
    difference = arm.estimate_final_difference(other)
    if {run.seed for run in arm.runs} != {run.seed for run in other.runs}:
        difference = compute_estimate([arm.summary.final.mean - other.summary.final.mean])
    return describe_difference(difference, scale, name)


def _describe_final_score(arm: ArmResult, scale: Scale) -> str:
    epsilon_text = f" at ε = {arm.summary.epsilon.mean:.2f}" if arm.summary.epsilon else ""
    return f"a final {scale.name} of {scale.format_value(arm.summary.final)}{epsilon_text}"


def _describe_best_arm(arms: Arms) -> Finding:
    order = rank_arms(arms)
    scale = Scale.from_arms(arms)
    best = arms[order[0]]
    first = get_first_arm(select_candidates(arms))
    verb = "ranks first, with" if order[1:] else "has"
    answer = f"{quote_label(best.label)} {verb} {_describe_final_score(best, scale)}"
    if first is not best:
        first_score = scale.format_value(first.summary.final)
        answer += f", against {first_score} for {quote_label(first.label)}"
    runners_up = [arms[name] for name in order[1:3]]
    # Without an interval, a difference from the first arm repeats the answer.
    if min(len(best.runs), len(first.runs)) == 1:
        runners_up = [other for other in runners_up if other is not first]
    parts = [
        describe_final_difference(best, other, scale, quote_label(other.label))
        for other in runners_up
    ]
    detail = [f"It is {format_list(parts)}."] if parts else []
    if lowest := best.summary.lowest_after_init:
        extreme = "minimum" if scale.score.higher_is_better else "maximum"
        detail.append(f"Its {extreme} after the first phase is {scale.format_value(lowest)}.")
    references = [
        f"{quote_label(arm.label)} reaches {scale.format_value(arm.summary.final)}"
        for name, arm in arms.items()
        if name not in select_candidates(arms) and arm.config.control != "matched"
    ]
    if references:
        detail.append(f"For reference, {format_list(references, _MAX_NAMED)}.")
    return Finding(f"{answer}.", " ".join(detail))


def _describe_ablation(arms: Arms) -> Finding | None:
    """Describe a cumulative ablation: consecutive arms whose labels start with "+"."""
    first, *others = arms.values()
    steps = list(takewhile(lambda arm: arm.label.startswith("+"), others))
    scale = Scale.from_arms(arms)
    if len(steps) < 2:
        return None
    changes = [
        f"{truncate_text(after.label[1:].strip())} "
        f"({after.summary.final.mean - before.summary.final.mean:+z.{scale.digits}f})"
        for before, after in pairwise([first, *steps])
    ]
    start = scale.format_value(first.summary.final)
    end = scale.format_value(steps[-1].summary.final)
    return Finding(
        f"The {len(steps)} components change the final {scale.name} from {start} to {end}.",
        f"Added cumulatively, they are: {', '.join(changes)}.",
    )


def _describe_drift_cost(arms: Arms) -> Finding | None:
    """Compare the best arm that has a matched control with that control.

    Another method's control would confound faster learning with less forgetting.
    """
    controls = find_matched_controls(arms)
    scale = Scale.from_arms(arms)
    name = next((name for name in rank_arms(arms) if name in controls), None)
    if name is None:
        return None
    arm = arms[name]
    control = arms[controls[name]]
    return Finding(
        "",
        f"On the same samples without drift, {quote_label(arm.label)} reaches "
        f"{scale.format_value(control.summary.final)}, which is "
        f"{describe_final_difference(control, arm, scale, 'its result under drift')}.",
    )


def _describe_balanced_accuracy(arms: Arms) -> Finding | None:
    balanced = {
        arm.label: spread
        for arm in select_candidates(arms).values()
        if (spread := arm.summary.scores.get("balanced_accuracy"))
    }
    if len(balanced) < 2 or not is_imbalanced(arms):
        return None
    best_label = max(balanced, key=lambda label: balanced[label].mean)
    return Finding(
        "The test set is class-imbalanced.",
        f"By balanced accuracy, {quote_label(best_label)} ranks first, with "
        f"{NumericCell(balanced[best_label])}%.",
    )


def _describe_scenarios(arms: Arms, groups: list[list[str]]) -> Finding:
    """Rank the arms within each of `groups`, starting with the group whose scores differ most."""

    def compute_score_range(group: list[str]) -> float:
        finals = [arms[name].summary.final.mean for name in group]
        return max(finals) - min(finals)

    first, *others = (
        _describe_ranking(arms, group)
        for group in sorted(groups, key=compute_score_range, reverse=True)
    )
    note = f"Methods are ranked within each of the {len(groups)} scenarios."
    return Finding(first, " ".join([*others[: _MAX_NAMED - 1], note]))


def _describe_ranking(arms: Arms, group: list[str]) -> str:
    scale = Scale.from_arms(arms)
    best, *others = (arms[name] for name in rank_arms({name: arms[name] for name in group}))
    scores = [
        f"{scale.format_value(arm.summary.final)} for {quote_label(arm.label)}" for arm in others
    ]
    if len(scores) > 2:
        scores = [
            scores[0],
            f"as {'low' if scale.score.higher_is_better else 'high'} as {scores[-1]}",
        ]
    comparison = f", against {format_list(scores)}" if scores else ""
    return f"{quote_label(best.label)} has {_describe_final_score(best, scale)}{comparison}."


def _describe_trend(arms: Arms, axis: TrendAxis, lines: list[TrendLine]) -> list[str]:
    """Describe the endpoints of each of `lines`, best line first."""
    scale = Scale.from_arms(arms)

    def compute_mean_score(line: TrendLine) -> float:
        return sum(arms[name].summary.final.mean for name in line.points) / len(line.points)

    sentences: list[str] = []
    for line in sorted(
        lines, key=lambda line: -get_metric_sign(scale.score) * compute_mean_score(line)
    ):
        scores = [scale.format_value(arms[name].summary.final) for name in line.points]
        first, *_, last = map(axis.format_position, line.points.values())
        endpoints = f"{scores[0]} with {first} and {scores[-1]} with {last}"
        if len(set(scores)) == 1:
            endpoints = f"{scores[0]} throughout, from {first} to {last}"
        verb = "reaches" if sentences else f"has a final {scale.name} of"
        sentences.append(f"{quote_label(line.label)} {verb} {endpoints}.")
    return sentences


def _describe_alarms(rule: str, totals: AlarmTotals) -> str:
    alarms = format_count(totals.false_alarm_count, "false alarm")
    false_alarms = f"{alarms} in {totals.round_count:,} rounds"
    if not totals.change_count:
        return f"{rule} raises {false_alarms} without drift."
    detected_count = totals.change_count - totals.missed_count
    detections = f"{detected_count} of {format_count(totals.change_count, 'change')}"
    if not totals.is_late and totals.missed_count < totals.change_count:
        detections += " without delay"
    return f"{rule} detects {detections}, and raises {false_alarms}."

"""Detection counts: drift alarms against the true schedule."""

from collections import defaultdict
from dataclasses import dataclass

from seasonfl.report.arms import Arms
from seasonfl.report.text.formatting import capitalize_first


@dataclass
class AlarmTotals:
    """Counts summed over all runs that use one detection rule."""

    round_count: int = 0
    change_count: int = 0
    missed_count: int = 0
    false_alarm_count: int = 0
    is_late: bool = False
    """Whether any change may have been detected after its first round."""


def count_alarms_by_rule(arms: Arms) -> dict[str, AlarmTotals]:
    """Sum the detection counts by rule, or return {} if any arm has no evaluated alarms."""
    totals: dict[str, AlarmTotals] = defaultdict(AlarmTotals)
    for arm in arms.values():
        summary = arm.summary.alarms
        settings = arm.config.to_flat_settings()
        if summary is None:
            return {}
        rule_names = {
            "tests": "the two-sample test",
            "accuracy-drop": f"an accuracy-drop threshold of {settings.get('detection.drop')}",
        }
        rule = str(settings.get("detection.rule"))
        rule_totals = totals[capitalize_first(rule_names.get(rule, f"the {rule}"))]
        rule_totals.round_count += sum(len(run.phase) for run in arm.runs)
        rule_totals.change_count += sum(len(run.changes or []) for run in arm.runs)
        rule_totals.missed_count += round(sum(summary.missed_changes.values))
        rule_totals.false_alarm_count += round(sum(summary.false_alarms.values))
        rule_totals.is_late |= bool(
            summary.alarm_delay.mean if summary.alarm_delay else summary.missed_changes.mean
        )
    return totals

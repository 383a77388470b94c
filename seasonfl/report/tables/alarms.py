"""The table of detection delays, missed changes and false alarms."""

from collections import Counter

from seasonfl.report.arms import Arms
from seasonfl.report.tables import Cell, NumericCell, Table


def create_alarms_table(arms: Arms) -> Table:
    rows: list[list[Cell]] = []
    for arm in arms.values():
        if arm.first_run.alarms is None:
            continue
        kinds = Counter(alarm.kind for run in arm.runs for alarm in run.alarms or [])
        kind_counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        if summary := arm.summary.alarms:
            measures = [summary.alarm_delay, summary.missed_changes, summary.false_alarms]
        else:
            measures = [None, None, None]
        rows.append([arm.label, *map(NumericCell, measures), kind_counts or "none"])
    header = ["Method", "Delay (rounds)", "Missed changes", "False alarms", "Alarms in all seeds"]
    return Table(
        "alarms", "Drift alarms per run, compared with the true change points.", header, rows
    )

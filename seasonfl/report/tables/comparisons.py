"""Tables that compare arms by phase change, paired difference, client and sweep trial."""

import math

from seasonfl.report.arms import Arms, get_first_arm
from seasonfl.report.scale import Scale
from seasonfl.report.tables import Cell, Table
from seasonfl.report.text.settings import format_settings
from seasonfl.results.estimates import compute_estimate_if_complete
from seasonfl.results.forgetting import get_metric_sign

_MAX_CHANGES = 8
_MAX_CLIENTS = 30


def create_changes_table(arms: Arms) -> Table:
    run = get_first_arm(arms).first_run
    scale = Scale.from_arms(arms)
    names = [span.phase for span in run.phase_spans[1:]]
    rows = []
    for arm in arms.values():
        if arm.first_run.phase == run.phase and len(names) <= _MAX_CHANGES:
            row: list[Cell] = [arm.label]
            for drop, recovery_rounds in zip(
                arm.summary.drops, arm.summary.rounds_to_recover, strict=True
            ):
                recovery = f"{recovery_rounds.mean:.2g}" if recovery_rounds else "–"
                row.append(f"{scale.format_number(drop.mean)} ({recovery})" if drop else "–")
            rows.append(row)
    direction = "drop" if scale.score.higher_is_better else "rise"
    unit = "points" if scale.is_percent else scale.name
    caption = (
        f"The {direction} in {unit} at each phase change. In parentheses: rounds to "
        "recover, or a dash if a seed did not recover within the phase. "
        f"A negative {direction} is a gain."
    )
    return Table("changes", caption, ["Method", *names], rows)


def create_differences_table(arms: Arms) -> Table:
    baseline, *others = arms.values()
    scale = Scale.from_arms(arms)
    rows: list[list[Cell]] = [
        [
            arm.label,
            scale.create_cell(arm.summary.final, interval=True),
            scale.create_difference_cell(arm.estimate_final_difference(baseline)),
        ]
        for arm in others
        if len(arm.runs) > 1
    ]
    caption = f"Final {scale.name} and its paired difference, with Student-t 95% CIs."
    return Table(
        "differences", caption, ["Method", "Final", f"Difference from {baseline.label}"], rows
    )


def create_final_clients_table(arms: Arms) -> Table:
    scale = Scale.from_arms(arms)
    scored_arms = [arm for arm in arms.values() if arm.first_run.client_accuracy]
    first_scores = (scored_arms[0].first_run.client_accuracy or {}) if scored_arms else {}

    def get_sort_key(client: str) -> float:
        value = first_scores[client]
        return math.inf if value is None else get_metric_sign(scale.score) * value

    rows = []
    for client in sorted(first_scores, key=get_sort_key)[:_MAX_CLIENTS]:
        row: list[Cell] = [client]
        for arm in scored_arms:
            by_seed = ((run.client_accuracy or {}).get(client) for run in arm.runs)
            row.append(scale.create_cell(compute_estimate_if_complete(by_seed)))
        rows.append(row)
    caption = f"Final {scale.name} by client, worst first ({_MAX_CLIENTS} at most)."
    return Table("clients", caption, ["Client", *(arm.label for arm in scored_arms)], rows)


def create_sweep_table(arms: Arms, tuning_periods: int) -> Table:
    scale = Scale.from_arms(arms)
    rows: list[list[Cell]] = [
        [
            arm.label,
            format_settings(trial.values),
            scale.format_number(score)
            if (score := trial.validation_accuracy) is not None
            else ("failed" if trial.error else "diverged"),
            "selected" if trial.chosen else "",
        ]
        for arm in arms.values()
        for trial in arm.sweep
    ]
    caption = f"Tuning trials, with the final validation {scale.name} of the first seed."
    if tuning_periods:
        caption = (
            f"Tuning trials, with the first seed's prequential {scale.name} on the earliest "
            f"{tuning_periods} periods, which the results exclude."
        )
        if not all(arm.forward for arm in arms.values() if arm.sweep):
            caption += f" Methods without one show their final validation {scale.name}."
    header = ["Method", "Trial", "Earliest periods" if tuning_periods else "Validation", ""]
    return Table("sweep", caption, header, rows, is_text=True)

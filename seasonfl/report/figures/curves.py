"""Score curves over rounds. Lines are unsmoothed means over seeds, and bands span the seeds."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seasonfl.report.arms import Arms, group_by_scenario, has_forward_scores, has_tasks
from seasonfl.report.figures.style import (
    FIGURE_WIDTH,
    Styles,
    count_legend_columns,
    mark_phases,
    wrap_text,
)
from seasonfl.report.scale import Scale
from seasonfl.report.trends import find_trends
from seasonfl.results.experiment_result import ArmResult

MAX_CURVES_PER_PANEL = 6


def get_score_curves(arm: ArmResult) -> np.ndarray:
    """Return the main score as an array of shape (seeds, rounds)."""
    return np.array([run.get_curve(arm.score) for run in arm.runs])


def get_class_curves(arm: ArmResult) -> np.ndarray:
    """Return accuracies of shape (seeds, rounds, classes), NaN where a class has no test rows."""
    return np.array([run.per_class_accuracy for run in arm.runs], float)


def plot_curves(arms: Arms, styles: Styles, height: float = 3.5) -> Figure:
    panels = _split_into_panels(arms)
    legend_on_right = len(arms) > 4
    figure = Figure((FIGURE_WIDTH, height if len(panels) == 1 else 2.0 * len(panels)))
    for axes, names in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        panel_arms = {name: arms[name] for name in names}
        draw_curves(
            axes, panel_arms, styles, legend_on_right, max_characters=58 if legend_on_right else 75
        )
    axes.set_xlabel("Round")
    return figure


def format_curves_caption(arms: Arms) -> str:
    sentences = [f"{Scale.from_arms(arms).heading} after every round."]
    if any(len(arm.runs) > 1 for arm in arms.values()):
        sentences.append("Lines are means over seeds, and bands show the range.")
    if has_forward_scores(arms):
        sentences.append("Rounds before the last may use a fixed subset of the held-out samples.")
    if any(arm.first_run.alarms for arm in arms.values()):
        sentences.append("Triangles mark the first seed's drift alarms.")
    return " ".join(sentences)


def compute_percent_limit(max_value: float) -> int:
    """Return the upper limit of a percent axis: a multiple of 10 above `max_value`, at most 100."""
    return min(100, 10 * math.ceil(1.1 * max_value / 10)) or 10


def _split_into_panels(arms: Arms) -> list[list[str]]:
    """Split the names of `arms` into panels, by trend or scenario if that gives balanced panels."""
    if len(arms) <= MAX_CURVES_PER_PANEL:
        return [list(arms)]
    by_trend = [
        [[name for name in arms if name in line.points] for line in lines]
        for lines in find_trends(arms).values()
    ]
    for groups in [*by_trend, group_by_scenario(arms)]:
        sizes = [len(group) for group in groups]
        if sum(sizes) == len(arms) and min(sizes) >= 3 and max(sizes) <= MAX_CURVES_PER_PANEL:
            return groups
    panel_count = math.ceil(len(arms) / MAX_CURVES_PER_PANEL)
    return [part.tolist() for part in np.array_split(np.array(list(arms), object), panel_count)]


def draw_curves(
    axes: Axes, arms: Arms, styles: Styles, legend_on_right: bool = False, max_characters: int = 75
) -> None:
    """Draw the score curves of `arms` on `axes`, with a legend to the right or below the figure."""
    lines = []
    scale = Scale.from_arms(arms)
    for position, (name, arm) in enumerate(arms.items()):
        values = get_score_curves(arm)
        color = styles[name]["color"]
        rounds = np.arange(1, values.shape[1] + 1)
        lines += axes.plot(rounds, values.mean(0), markevery=len(rounds) // 30 + 1, **styles[name])
        axes.fill_between(rounds, values.min(0), values.max(0), color=color, alpha=0.18, lw=0)
        alarms = [alarm.round for alarm in arm.first_run.alarms or []]
        heights = [0.04 + 0.07 * position] * len(alarms)
        axes.plot(alarms, heights, "^", color=color, ms=4, transform=axes.get_xaxis_transform())
    schedules = [arm.first_run.phase for arm in arms.values()]
    drift_schedules = [phases for phases in schedules if len(set(phases)) > 1]
    if drift_schedules and all(phases == drift_schedules[0] for phases in drift_schedules):
        mark_phases(axes, drift_schedules[0], max_characters=max_characters)
    if scale.is_percent and scale.score.higher_is_better:
        values = np.concatenate([get_score_curves(arm).ravel() for arm in arms.values()])
        axes.set_ylim(70 if values.min() > 72 else 0, compute_percent_limit(values.max()))
    axes.set(xlim=(0.5, max(map(len, schedules)) + 0.5), ylabel=scale.format_axis_label())
    if has_tasks(arms):
        axes.set_ylabel(f"{scale.format_axis_label()}\non the classes seen so far")
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    labels = [wrap_text(arm.label, 22 if legend_on_right else 30) for arm in arms.values()]
    if legend_on_right:
        axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
    else:
        axes.figure.legend(
            lines, labels, loc="outside lower center", ncols=count_legend_columns(labels)
        )

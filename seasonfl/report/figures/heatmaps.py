"""Heatmaps of each arm's score by class or by phase, over the rounds."""

import math
import warnings

import numpy as np
from matplotlib.figure import Figure

from seasonfl.report.arms import Arms, get_first_arm
from seasonfl.report.figures.curves import compute_percent_limit, get_class_curves
from seasonfl.report.figures.style import FIGURE_WIDTH, label_rows, mark_phases, truncate_text
from seasonfl.report.scale import Scale
from seasonfl.results.experiment_result import ArmResult

_MAX_CLASSES = 20


def select_heatmap_arms(arms: Arms) -> Arms:
    """Select the arms that have a heatmap with the same row type, class or phase, as the first."""
    eligible = {
        name: arm
        for name, arm in arms.items()
        if _uses_phase_rows(arm) or arm.first_run.per_class_accuracy
    }
    return {
        name: arm
        for name, arm in eligible.items()
        if _uses_phase_rows(arm) == _uses_phase_rows(get_first_arm(eligible))
    }


def format_heatmaps_caption(arms: Arms) -> str:
    if _uses_phase_rows(get_first_arm(arms)):
        score_name = Scale.from_arms(arms).name
        return f"The {score_name} on each phase's test samples, at the end of every phase."
    return "Per-class accuracy after every round."


def plot_heatmaps(arms: Arms, classes: list[str]) -> Figure:
    scale = Scale.from_arms(arms)
    panels = [
        _compute_phase_matrix(arm) if _uses_phase_rows(arm) else _compute_class_matrix(arm, classes)
        for arm in arms.values()
    ]
    low = np.nanmin([np.nanmin(values) for _, values, _ in panels])
    high = np.nanmax([np.nanmax(values) for _, values, _ in panels])
    if scale.is_percent:
        low = 0
        high = compute_percent_limit(high)
    colormap = "viridis" if scale.score.higher_is_better else "viridis_r"
    column_count = 1 if len(arms) < 4 else 2
    row_count = math.ceil(len(arms) / column_count)
    figure = Figure((FIGURE_WIDTH, 0.3 + row_count * min(2.3, 0.8 + 0.15 * len(panels[0][0]))))
    for index, (arm, (names, values, last_rounds)) in enumerate(
        zip(arms.values(), panels, strict=True)
    ):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        edges = np.r_[0, last_rounds] + 0.5, np.arange(len(names) + 1) - 0.5
        image = axes.pcolormesh(*edges, values, cmap=colormap, vmin=low, vmax=high, rasterized=True)
        axes.invert_yaxis()
        label_rows(axes, names, 12)
        if index % column_count and names == panels[index - 1][0]:
            axes.set_yticks([])
        mark_phases(axes, arm.first_run.phase, "white", max_characters=76 // column_count)
        axes.set_title(truncate_text(arm.label, 70 // column_count))
        if index + column_count >= len(arms):
            axes.set_xlabel("Round")
    figure.colorbar(image, ax=figure.axes, label=scale.format_axis_label(), aspect=20 * row_count)
    return figure


def _uses_phase_rows(arm: ArmResult) -> bool:
    """Return True if the rows are phases: with covariate shift, or with no or too many classes."""
    run = arm.first_run
    if (
        arm.config.has_pooled_phases
        or not any(run.phase_matrix or [])
        or len(run.phase_classes) < 2
    ):
        return False
    if not run.per_class_accuracy or len(run.per_class_accuracy[0]) > _MAX_CLASSES:
        return True
    transforms = {
        (phase.rotation, phase.noise, phase.brightness, phase.permutation)
        for phase in arm.config.phases
    }
    return len(transforms) > 1


def _compute_class_matrix(
    arm: ArmResult, classes: list[str]
) -> tuple[list[str], np.ndarray, list[int]]:
    """Return the class names, accuracies of shape (classes, rounds), and the round numbers."""
    values = _average_over_seeds(get_class_curves(arm)).T
    if len(classes) > _MAX_CLASSES:
        order = np.argsort(-values[:, -1])
        classes = [classes[label] for label in order]
        values = values[order]
    return classes, values, list(range(1, values.shape[1] + 1))


def _compute_phase_matrix(arm: ArmResult) -> tuple[list[str], np.ndarray, list[int]]:
    by_seed = [[run.get_phase_scores(phase) for phase in run.phase_classes] for run in arm.runs]
    values = _average_over_seeds(np.array(by_seed, float))
    last_rounds = [span.stop for span in arm.first_run.phase_spans]
    return list(arm.first_run.phase_classes), values, last_rounds


def _average_over_seeds(values: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # a class or a phase may have no test rows
        return np.nanmean(values, 0)

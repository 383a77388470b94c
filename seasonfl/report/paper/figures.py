"""The radar chart and the buffer ablation figure of the paper."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from seasonfl.report.arms import Arms
from seasonfl.report.figures.curves import draw_curves, get_class_curves
from seasonfl.report.figures.style import FIGURE_WIDTH, Styles, truncate_text, wrap_text

_MAX_CLASS_LABELS = 20


def plot_radar(arms: Arms, classes: list[str], styles: Styles) -> Figure:
    figure = Figure((FIGURE_WIDTH, 2.8))
    axes: Any = figure.add_subplot(projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    angles = np.linspace(0, 2 * np.pi, len(classes) + 1)
    lines = []
    for name, arm in arms.items():
        final = get_class_curves(arm)[:, -1]
        polygon = np.hstack([final, final[:, :1]])
        lines += axes.plot(angles, polygon.mean(0), **styles[name])
        axes.fill_between(
            angles, polygon.min(0), polygon.max(0), color=styles[name]["color"], alpha=0.18, lw=0
        )
    step = math.ceil(len(classes) / _MAX_CLASS_LABELS)
    axes.set_xticks(angles[:-1:step], [truncate_text(name, 16) for name in classes[::step]])
    for angle, label in zip(angles[:-1:step], axes.get_xticklabels(), strict=True):
        # Align each label so that it extends away from the circle.
        label.set_ha(["center", "left", "right"][int(np.sign(round(np.sin(angle), 6)))])
    axes.set_yticks([25, 50, 75, 100], [])
    axes.set_ylim(0, 100)
    axes.tick_params(axis="x", pad=1)
    axes.grid(color="0.88")
    labels = [wrap_text(arm.label, 26) for arm in arms.values()]
    figure.legend(lines, labels, loc="outside right center")
    return figure


def plot_ablation(arms: Arms, styles: Styles) -> Figure:
    figure = Figure((FIGURE_WIDTH, 3.0))
    curve_axes, bar_axes = figure.subplots(1, 2, width_ratios=[5, 3])
    draw_curves(curve_axes, arms, styles, max_characters=50)
    curve_axes.set_xlabel("Round")
    for position, (name, arm) in enumerate(arms.items()):
        final = arm.summary.final
        bar_axes.bar(position, final.mean, color=styles[name]["color"])
        bar_axes.vlines(position, min(final.values), max(final.values), color="black")
        bar_axes.text(position, max(final.values) + 2, f"{final.mean:.1f}", ha="center", size=8)
    sizes = [arm.summary.buffer_bytes for arm in arms.values()]
    bar_axes.set_xticks(
        range(len(arms)), [f"{size.mean / 1000:,.0f}" if size else "–" for size in sizes]
    )
    bar_axes.set(ylim=(0, 100), xlabel="Buffer size per client (KB)", ylabel="Final accuracy (%)")
    return figure

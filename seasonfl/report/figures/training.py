"""The training loss, and the values that methods log, by round."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from seasonfl.report.arms import Arms
from seasonfl.report.figures.style import (
    FIGURE_WIDTH,
    Styles,
    count_legend_columns,
    truncate_text,
    wrap_text,
)

_MAX_PANELS = 6
_MAX_ARMS = 12
TRAINING_CAPTION = "Each method's own local training loss, and any logged values; mean over seeds."


def collect_training_curves(arms: Arms) -> dict[str, dict[str, np.ndarray]]:
    """Return the mean curve over seeds, by quantity and arm name."""
    curves: dict[str, dict[str, np.ndarray]] = {}
    for name, arm in list(arms.items())[:_MAX_ARMS]:
        records = [{"Training loss": run.train_loss} | (run.logged or {}) for run in arm.runs]
        for quantity in records[0]:
            if values := [record[quantity] for record in records if record.get(quantity)]:
                curves.setdefault(quantity, {})[name] = np.array(values, float).mean(0)
    return dict(list(curves.items())[:_MAX_PANELS])


def plot_training_curves(arms: Arms, styles: Styles) -> Figure:
    curves = collect_training_curves(arms)
    column_count = min(2, len(curves))
    row_count = math.ceil(len(curves) / column_count)
    figure = Figure((FIGURE_WIDTH, 0.7 + 1.6 * row_count))
    lines = {}
    for index, (quantity, curve_by_arm) in enumerate(curves.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for name, curve in curve_by_arm.items():
            rounds = np.flatnonzero(~np.isnan(curve))
            [lines[name]] = axes.plot(
                rounds + 1, curve[rounds], markevery=len(rounds) // 30 + 1, **styles[name]
            )
        axes.set(xlabel="Round", ylabel=truncate_text(quantity, 24))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    labels = [wrap_text(arms[name].label, 30) for name in lines]
    figure.legend(
        lines.values(), labels, loc="outside lower center", ncols=count_legend_columns(labels)
    )
    return figure

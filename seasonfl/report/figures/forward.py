"""The figure of forward (prequential) scores by period, for the best arms and baselines."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seasonfl.report.figures.style import (
    FIGURE_WIDTH,
    Styles,
    count_legend_columns,
    label_columns,
    wrap_text,
)
from seasonfl.report.ranking import Ranking
from seasonfl.results.forward import ForwardScores

_MAX_ARMS = 5
_MAX_MARKED_PERIODS = 24
_MIN_DENSE_PERIODS = 200
_BASELINE_STYLE = {"color": "0.4", "dashes": (5, 2), "marker": "+", "linewidth": 1.1}
_LOCAL_STYLE = {"color": "0.15", "dashes": (1, 1.3), "marker": "|", "linewidth": 1.1}
_StyledScores = list[tuple[ForwardScores, dict[str, Any]]]


def plot_forward_scores(ranking: Ranking, styles: Styles) -> Figure:
    """Plot the forward scores by period.

    A lower panel subtracts the best baseline, since periods differ far more than methods do.
    """
    best = ranking.best
    series = _assign_styles(ranking, styles)
    periods = np.flatnonzero(~np.isnan(best.curves).any(0))
    heights = [3, 2] if ranking.simple_baselines else [1]
    figure = Figure((FIGURE_WIDTH, 3.7 if ranking.simple_baselines else 3.0))
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    lines = [_draw_line(panels[0], periods, scores.curves, style) for scores, style in series]
    panels[0].set_ylabel(ranking.scale.format_axis_label())
    if ranking.simple_baselines:
        for scores, style in series:
            _draw_line(
                panels[1], periods, scores.curves - ranking.simple_baselines[0].curves, style
            )
        panels[1].set_ylabel("Difference")
    for axes in panels:
        if best.tuning_periods > periods[0]:
            axes.axvspan(periods[0] - 0.5, best.tuning_periods - 0.5, color="0.94", lw=0, zorder=0)
        axes.yaxis.set_major_formatter("{x:z,.10g}")
        axes.grid(axis="y", color="0.9")
        axes.set_axisbelow(True)
    label_columns(panels[-1], best.periods, range(periods[0], periods[-1] + 1), max_characters=72)
    panels[-1].set_xlabel(ranking.period_unit.capitalize())
    labels = [wrap_text(scores.label, 30) for scores, _ in series]
    column_count = count_legend_columns(labels)
    figure.legend(
        lines, labels, loc="outside lower center", ncols=column_count, handlelength=3, fontsize=8
    )
    return figure


def format_forward_caption(ranking: Ranking) -> str:
    best = ranking.best
    scale = ranking.scale
    sentences = [f"Prequential {scale.name} by {ranking.period_unit}."]
    if not scale.score.higher_is_better:
        sentences.append("Lower is better.")
    if len(ranking.order) > _MAX_ARMS:
        sentences.append(f"The best {_MAX_ARMS} methods are shown.")
    if ranking.simple_baselines:
        label = ranking.simple_baselines[0].label
        sentences.append(f"Bottom: the difference from the baseline “{label}”.")
    if len(best.runs) > 1:
        sentences.append("Lines are means over seeds, and bands show the range.")
    if best.tuning_periods:
        sentences.append("The shaded periods were used for tuning.")
    if provisional := ranking.provisional_periods:
        sentences.append(f"From {provisional[0]}, scores are provisional: new data can alter them.")
    return " ".join(sentences)


def _assign_styles(ranking: Ranking, styles: Styles) -> _StyledScores:
    series = _StyledScores()
    for name in ranking.order[:_MAX_ARMS]:
        zorder = 4 if name == ranking.best_name else 3
        series.append((ranking.paired_arms[name], styles[name] | {"zorder": zorder}))
    for baseline in ranking.strongest_baselines:
        series.append(
            (baseline, _LOCAL_STYLE if baseline is ranking.local_baseline else _BASELINE_STYLE)
        )
    return series


def _draw_line(axes: Axes, periods: np.ndarray, curves: np.ndarray, style: dict[str, Any]) -> Any:
    """Draw the mean and range of `curves`, of shape (seeds, periods), and return the line."""
    if len(periods) > _MAX_MARKED_PERIODS:
        style = style | {
            "marker": "",
            "linewidth": 1.1 if len(periods) < _MIN_DENSE_PERIODS else 0.6,
        }
    values = curves[:, periods]
    if len(values) > 1:
        band = values.min(0), values.max(0)
        axes.fill_between(periods, *band, color=style["color"], alpha=0.15, lw=0)
    [line] = axes.plot(periods, values.mean(0), **style)
    return line

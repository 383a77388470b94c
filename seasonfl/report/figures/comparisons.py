"""Figures that compare the arms' scores, directly or against one setting."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from seasonfl.report.arms import Arms
from seasonfl.report.figures.style import (
    FIGURE_WIDTH,
    Styles,
    count_legend_columns,
    truncate_text,
    wrap_text,
)
from seasonfl.report.scale import Scale
from seasonfl.report.trends import TrendAxis, TrendLine


def plot_final_scores(arms: Arms, styles: Styles) -> Figure:
    """Plot each arm's final score and its range over seeds, in the order of `arms`."""
    figure = Figure((FIGURE_WIDTH, 0.8 + 0.25 * len(arms)))
    scale = Scale.from_arms(arms)
    axes = figure.subplots()
    for row, (name, arm) in enumerate(arms.items()):
        final = arm.summary.final
        axes.hlines(row, min(final.values), max(final.values), color=styles[name]["color"])
        axes.plot(final.mean, row, ms=7, **styles[name])
        end = max(final.values), row
        text = str(scale.create_cell(final))
        axes.annotate(text, end, (8, 0), textcoords="offset points", va="center", size=8)
    axes.set_yticks(range(len(arms)), [truncate_text(arm.label) for arm in arms.values()])
    axes.set(xlabel=scale.format_axis_label("Final"), ylim=(len(arms) - 0.5, -0.5), xmargin=0.14)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    return figure


def _get_score_kind(arms: Arms, lines: list[TrendLine]) -> str:
    """Return "Prequential" if all arms on `lines` have forward scores, and "Final" otherwise."""
    is_forward = all(arms[name].forward for line in lines for name in line.points)
    return "Prequential" if is_forward else "Final"


def format_trend_caption(arms: Arms, lines: list[TrendLine]) -> str:
    seeds = (
        "error bars show the range over seeds"
        if any(len(arm.runs) > 1 for arm in arms.values())
        else "one seed"
    )
    return f"{_get_score_kind(arms, lines)} {Scale.from_arms(arms).name}; {seeds}."


def plot_trend(arms: Arms, axis: TrendAxis, lines: list[TrendLine], styles: Styles) -> Figure:
    """Plot the score against `axis` on a log scale, with zero and infinity clamped to its ends."""
    figure = Figure((FIGURE_WIDTH, 3.0))
    axes = figure.subplots()
    ticks = sorted({x for line in lines for x in line.points.values()})
    finite = [x for x in ticks if 0 < x < math.inf]
    positions = {x: min(max(x, finite[0] / 2.5), finite[-1] * 2.5) for x in ticks}
    names = [line.name for line in lines]
    handles = []
    kind = _get_score_kind(arms, lines)
    for line in lines:
        has_named_style = line.name in styles and names.count(line.name) == 1
        style = styles[line.name if has_named_style else next(iter(line.points))]
        summaries = [arms[name].summary for name in line.points]
        scores = [
            summary.forward if summary.forward and kind == "Prequential" else summary.final
            for summary in summaries
        ]
        xs = [positions[x] for x in line.points.values()]
        handles += axes.plot(xs, [score.mean for score in scores], **style)
        lows = [min(score.values) for score in scores]
        highs = [max(score.values) for score in scores]
        axes.vlines(xs, lows, highs, color=style["color"])
    axes.set(xscale="log", xlabel=axis.title, ylabel=Scale.from_arms(arms).format_axis_label(kind))
    axes.set_xticks(list(positions.values()), ["∞" if x == math.inf else f"{x:,g}" for x in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y", color="0.92")
    labels = [wrap_text(line.label, 32) for line in lines]
    figure.legend(handles, labels, loc="outside lower center", ncols=count_legend_columns(labels))
    return figure

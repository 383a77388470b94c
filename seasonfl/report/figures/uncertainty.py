"""Figures of predictive uncertainty: forecasts with their intervals, and a reliability diagram."""

import math

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from seasonfl.report.figures.style import FIGURE_WIDTH, Styles, truncate_text, wrap_text
from seasonfl.report.ranking import Ranking
from seasonfl.results.run_result import RunResult

_FORECAST_COLOR = "#0072B2"
_MAX_RELIABILITY_ARMS = 4
_MIN_BIN_ROWS = 20
RELIABILITY_CAPTION = (
    "Reliability diagram over all evaluated periods, for the {} class. Calibrated probabilities "
    f"lie on the diagonal. Bins with fewer than {_MIN_BIN_ROWS} samples are omitted."
)


def plot_example_forecasts(run: RunResult) -> Figure:
    examples = run.examples or []
    column_count = min(2, len(examples))
    row_count = math.ceil(len(examples) / column_count)
    figure = Figure((FIGURE_WIDTH, 0.4 + 1.7 * row_count))
    for index, example in enumerate(examples):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        time = np.array(example.time)
        if example.is_date:
            time = time.astype("datetime64[s]")
            locator = AutoDateLocator(minticks=3, maxticks=7)
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        bounds = np.array([example.lower, example.upper], float)
        handles = [
            *axes.plot(time, example.label, color="black", lw=0.8, zorder=3),
            *axes.plot(time, example.forecast, color=_FORECAST_COLOR, lw=1.1),
            axes.fill_between(time, *bounds, color=_FORECAST_COLOR, alpha=0.2, lw=0),
        ]
        name = example.client or ""
        if example.series is not None:
            name += f" (series {example.series + 1})"
        axes.set_title(truncate_text(name), size=8.5)
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.tick_params(labelsize=7.5)
    labels = ["Observed", "Forecast", "90% prediction interval"]
    figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize=8)
    return figure


def plot_reliability(ranking: Ranking, styles: Styles) -> Figure:
    figure = Figure((FIGURE_WIDTH, 2.9))
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.7", lw=0.8)
    names = ranking.order[:_MAX_RELIABILITY_ARMS]
    lines = []
    for name in names:
        bins = np.reshape(ranking.paired_arms[name].get_reliability(), (-1, 3))
        probability, frequency, _ = bins[bins[:, 2] >= _MIN_BIN_ROWS].T
        lines += axes.plot(probability, frequency, **styles[name])
    axes.set(xlabel="Predicted probability", ylabel="Observed frequency", aspect="equal")
    labels = [wrap_text(ranking.paired_arms[name].label, 30) for name in names]
    axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1.05, 0.5), fontsize=8)
    return figure

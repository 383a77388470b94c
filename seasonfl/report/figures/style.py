"""Shared figure styling: arm colors, phase axes and saving."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from seasonfl.report.figures.fonts import escape_missing_glyphs, find_font_families
from seasonfl.results.run_result import find_phase_spans
from seasonfl.utils.files import OutputDirectory

FIGURE_WIDTH = 7.0
_DPI = 170
_MAX_TICK_LENGTH = 16
_FORMATS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 3}},
    "pdf": {"metadata": {"CreationDate": None}},
}
# Okabe and Ito's palette, then Tol's. Markers distinguish the arms in grayscale.
_FIXED_STYLES = {
    "fedavg": ("#D55E00", "s"),
    "replay": ("#009E73", "o"),
    "no-drift": ("#E69F00", "^"),
    "centralized": ("#000000", "x"),
    "recommended": ("#0072B2", "D"),
    "closed-form": ("#CC79A7", "P"),
    "ensemble": ("#332288", ">"),
    "matched": ("#777777", "v"),
}
_FIXED_STYLES |= {"replay-0": _FIXED_STYLES["fedavg"], "replay-50": _FIXED_STYLES["replay"]}
_PALETTE = [
    *zip(["#56B4E9", "#882255", "#999933", "#332288", "#EE3377"], "*h<>X", strict=True),
    *zip(["#663300", "#44AA99", "#AA4499", "#225522", "#EE8866"], "pd^os", strict=True),
]
Styles = dict[str, dict[str, Any]]


def assign_styles(experiments: list[list[str]]) -> Styles:
    """Assign each arm name a color and marker that differ from others in the same experiment."""
    styles = dict(_FIXED_STYLES)
    for name in (name for arms in experiments for name in arms):
        if name not in styles:
            neighbors = {other for arms in experiments if name in arms for other in arms}
            use_counts = Counter(styles.get(other) for other in neighbors)
            styles[name] = min(_PALETTE, key=lambda style: use_counts[style])
    return {name: {"color": color, "marker": marker} for name, (color, marker) in styles.items()}


def truncate_text(text: str, max_length: int = 40) -> str:
    """Truncate `text` to `max_length` in the middle, since names often differ only at the end."""
    text = escape_missing_glyphs(text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def wrap_text(text: str, width: int) -> str:
    return "\n".join(textwrap.wrap(truncate_text(text, 2 * width), width))


@contextmanager
def use_figure_style(text: str) -> Iterator[None]:
    """Apply the report's matplotlib settings, with fonts for every character in `text`."""
    with matplotlib.rc_context(
        {
            "font.family": find_font_families(text),
            "font.size": 9,
            "axes.titlesize": 9.5,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "lines.linewidth": 1.4,
            "lines.markersize": 3.5,
            "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
            "text.parse_math": False,
            "text.usetex": False,
            "figure.autolayout": False,
            "figure.constrained_layout.use": True,
        }
    ):
        yield


def mark_phases(
    axes: Axes, phases: list[str], color: str = "0.8", max_characters: int = 80
) -> None:
    """Mark phase boundaries on the round axis, and label phases within `max_characters`."""
    spans = find_phase_spans(phases)
    axes.set_xlim(0.5, len(phases) + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    for _, start, _ in spans[1:] if len(spans) <= 60 else []:
        axes.axvline(start + 0.5, color=color, linewidth=0.7, zorder=1)
    labeled_spans = spans[:: _compute_label_step([span.phase for span in spans], max_characters)]
    top = axes.secondary_xaxis("top")
    centers = [(span.start + span.stop + 1) / 2 for span in labeled_spans]
    top.set_xticks(
        centers, [truncate_text(span.phase, _MAX_TICK_LENGTH) for span in labeled_spans], size=8
    )
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)


def label_columns(axes: Axes, names: list[str], indices: range, max_characters: int) -> None:
    """Label the x axis with the phase or period `names` at `indices`."""
    ticks = indices[:: _compute_label_step(names[indices.start : indices.stop], max_characters)]
    axes.set_xticks(
        ticks, [truncate_text(names[index], _MAX_TICK_LENGTH) for index in ticks], size=8
    )
    axes.set_xlim(indices.start - 0.5, indices.stop - 0.5)


def label_rows(axes: Axes, names: list[str], max_labels: int) -> None:
    step = math.ceil(len(names) / max_labels)
    axes.set_yticks(
        range(0, len(names), step), [truncate_text(name, 22) for name in names[::step]], size=8
    )


def count_legend_columns(labels: list[str]) -> int:
    """Return the number of legend columns for `labels` that fits the figure's width."""
    widths = sorted((max(map(len, label.split("\n"))) + 6 for label in labels), reverse=True)
    max_count = 3 if len(labels) > 4 else 4
    return next(count for count in range(max_count, 0, -1) if sum(widths[:count]) <= 100)


def _compute_label_step(names: list[str], max_characters: int) -> int:
    """Return the smallest stride at which horizontal `names` fit in `max_characters`."""
    max_length = max(len(truncate_text(name, _MAX_TICK_LENGTH)) for name in names)
    return math.ceil(len(names) * max(max_length + 1, 4) / max_characters)


def save_figure(
    figure: Figure, output_directory: OutputDirectory, name: str, group: str
) -> list[Path]:
    """Save `figure` under figures/, and return the paths of the PNG and the PDF."""
    figure.set_dpi(_DPI)
    FigureCanvasAgg(figure)  # caches one renderer for all layout measurements
    ConstrainedLayoutEngine().execute(figure)
    files = []
    # With any engine still set, even "none", each save would draw the figure twice.
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
        for extension, options in _FORMATS.items():
            figure.savefig(content := io.BytesIO(), format=extension, dpi=_DPI, **options)
            files.append(output_directory.path / "figures" / f"{name}.{extension}")
            output_directory.write_file(files[-1], content.getvalue(), group)
    return files

"""The partition figure: row counts by client, round and class."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from seasonfl.report.figures.style import (
    FIGURE_WIDTH,
    label_rows,
    mark_phases,
    save_figure,
    truncate_text,
    use_figure_style,
)
from seasonfl.utils.files import OutputDirectory


def plot_partition(
    counts: np.ndarray,
    clients: list[str],
    classes: list[str],
    phases: list[str],
    output_directory: Path,
) -> Path:
    """Plot the row `counts`, of shape (clients, rounds, classes), and return the PNG's path."""
    panels = [
        (
            f"Samples by class and round, for the {len(clients)} clients below",
            counts.sum(0).T,
            classes,
        ),
        ("Samples by client and round", counts.sum(2), clients),
        ("Samples by client and class, averaged over rounds", counts.mean(1), clients),
    ]
    with use_figure_style("".join([*clients, *classes, *phases])):
        figure = Figure((FIGURE_WIDTH, 8.5))
        for index, (axes, (title, values, names)) in enumerate(
            zip(figure.subplots(3), panels, strict=True)
        ):
            extent = (0.5, values.shape[1] + 0.5, len(names) - 0.5, -0.5)
            image = axes.imshow(
                values, "Blues", vmin=0, aspect="auto", extent=extent, interpolation="none"
            )
            figure.colorbar(image, ax=axes)
            label_rows(axes, names, 14)
            axes.set_title(title)
            if index < 2:
                mark_phases(axes, phases, "0.6", max_characters=70)
        step = len(classes) // 30 + 1
        axes.set_xticks(
            range(1, len(classes) + 1, step),
            [truncate_text(name, 16) for name in classes[::step]],
            rotation=90,
            size=8,
        )
        png, _ = save_figure(
            figure, OutputDirectory(output_directory), "holdings", group="holdings"
        )
        return png

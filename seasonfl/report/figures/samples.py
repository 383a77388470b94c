"""The figure of sample training images for each class, after preprocessing."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from seasonfl.report.figures.style import FIGURE_WIDTH, save_figure, truncate_text, use_figure_style
from seasonfl.utils.files import OutputDirectory


def plot_samples(images: list[np.ndarray], classes: list[str], output_directory: Path) -> Path:
    """Plot `images`, one (count, channels, height, width) array per class; return the PNG's path.

    All images share one intensity range, so that wrongly scaled inputs are visible.
    """
    min_value = min(0.0, *(float(class_images.min()) for class_images in images))
    max_value = max(1.0, *(float(class_images.max()) for class_images in images))
    names = [truncate_text(name, 24) for name in classes]
    with use_figure_style("".join(names)):
        figure = Figure((FIGURE_WIDTH, 0.5 + 0.55 * len(names)))
        axes = figure.subplots()
        for row, class_images in enumerate(images):
            for column, image in enumerate((class_images - min_value) / (max_value - min_value)):
                pixels = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
                extent = (column - 0.46, column + 0.46, row + 0.46, row - 0.46)
                axes.imshow(pixels, "gray", vmin=0, vmax=1, extent=extent, interpolation="nearest")
        axes.set(xlim=(-0.5, max(map(len, images)) - 0.5), ylim=(len(names) - 0.5, -0.5), xticks=[])
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.set_title(f"Training images of {len(names)} classes, after preprocessing")
        png, _ = save_figure(figure, OutputDirectory(output_directory), "samples", group="samples")
        return png

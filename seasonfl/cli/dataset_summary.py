"""A summary of a loaded data set, for the user to check before training."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from seasonfl.data.dataset import Dataset, format_count, format_list
from seasonfl.data.scaling import Scaling
from seasonfl.data.tasks import Task
from seasonfl.data.time_series.time_features import TimeFeatures

_MAX_PLOTTED_CLASSES = 20
_IMAGES_PER_CLASS = 10
_ROLE_HEADINGS = {
    "label": "Label",
    "time": "Time",
    "client": "Client",
    "series": "Series",
    "group": "Group",
    "number": "Numeric",
    "category": "Categorical",
    "text": "Text",
    "ignored": "Ignored",
    "left out": "Left out",
}


def describe_dataset(data: Dataset) -> str:
    """Return a multi-line summary of the rows, labels, periods, clients and columns of `data`."""
    splits = data.train, data.test
    # With a range of horizons, a row of the source gives several examples.
    dropped = max(0, data.rows_read - len(data.train) - len(data.test))
    lines = [
        f"Read {format_count(data.rows_read, 'row')}: {len(data.train):,} training and "
        f"{len(data.test):,} test samples{f', and {dropped:,} rows not used' if dropped else ''}; "
        f"input size {' x '.join(map(str, data.input_shape))}",
        _describe_labels(data),
    ]
    if data.periods:
        span = " to ".join(dict.fromkeys([data.periods[0], data.periods[-1]]))
        lines.append(f"{format_count(len(data.periods), 'period')}: {span}")
    if data.clients:
        client_codes = [rows.client for rows in splits if rows.client is not None]
        client_count = format_count(len(data.clients), "client")
        lines.append(f"{client_count}: {_format_counts(data.clients, client_codes)}")
    if pixel_range := data.input_options.get("pixel_range"):
        lines.append("Pixels: {:g} is black and {:g} is white".format(*pixel_range))
    columns = defaultdict(list)
    for name, role in data.roles.items():
        values = data.columns.get(name)
        if isinstance(values, list):
            name += f" ({format_count(len(values), 'value')})"
        elif values:
            name += f" ({values['kind']}, {values['width']:,} inputs)"
        columns[role].append(name)
    lines += [
        f"{_ROLE_HEADINGS[role]}: {format_list(columns[role], 30)}"
        for role in _ROLE_HEADINGS
        if role in columns
    ]
    if stored := data.input_options.get("time_features"):
        lines.append(f"Derived features: {'; '.join(TimeFeatures(**stored).describe_features())}")
    return "\n".join(lines)


def _describe_labels(data: Dataset) -> str:
    splits = [data.train.y, data.test.y]
    if data.classes:
        return f"{len(data.classes)} classes: {_format_counts(data.classes, splits)}"
    low, median, high = np.quantile(np.concatenate(splits), [0, 0.5, 1])
    return f"Regression target: from {low:,.7g} to {high:,.7g}, with a median of {median:,.7g}"


def plot_sample_images(data: Dataset, task: Task, output_directory: Path) -> Path:
    """Plot sample training images of each class, after scaling, and return the file's path."""
    from seasonfl.report.figures.samples import plot_samples

    strata = task.assign_strata(data.train.y)
    plotted_strata = _subsample_evenly(np.unique(strata), _MAX_PLOTTED_CLASSES)
    rows = [
        _subsample_evenly(np.flatnonzero(strata == label), _IMAGES_PER_CLASS)
        for label in plotted_strata
    ]
    images = [Scaling()(data.train.x[indices]).numpy() for indices in rows]
    return plot_samples(images, [task.strata[label] for label in plotted_strata], output_directory)


def _subsample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).round().astype(int)]


def _format_counts(names: list[str], codes: list[np.ndarray]) -> str:
    counts = np.bincount(np.concatenate(codes), minlength=len(names))
    return format_list(
        [f"{name} ({count:,})" for name, count in zip(names, counts, strict=False)], 20
    )

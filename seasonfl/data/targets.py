"""Task inference from the label column, and conversion of labels to targets."""

import re
from typing import NamedTuple

import numpy as np

from seasonfl.data.dataset import MAX_CLASSES, normalize_name
from seasonfl.data.tabular import labels, numbers
from seasonfl.data.tabular.columns import Column
from seasonfl.settings.data import DataSettings, TaskName
from seasonfl.utils.errors import InputError

_MAX_CODE_COUNT = 20
_MAX_PLAUSIBLE_CLASSES = 100
_CLASS_COLUMN_NAME = re.compile(r"\b(y|target|label|class|category|code|id)\b")
_STATE_COLUMN_NAME = re.compile(r"\b(label|class|category|code|id|state|status|type|kind|regime)$")


class TaskGuess(NamedTuple):
    task: TaskName
    unique_count: int = 0
    """The number of unique numeric labels, or 0 if the labels are clearly classes."""
    is_certain: bool = True


def guess_task(label: Column, is_forecast: bool = False) -> TaskGuess:
    """Infer classification or regression from the values of `label`.

    Many unique integers are ambiguous. They count as class codes if they are nearly consecutive
    from 0 or 1, and roughly balanced.
    """
    values, counts = _count_numeric_values(label)
    if label.is_text and 2 * len(values) < len(label.distinct[0]):
        return TaskGuess("classification")
    if is_forecast and len(values) > 2 and not _is_class_series(label, counts):
        return TaskGuess("regression", len(values))
    are_integers = not (values % 1).any()
    if len(values) <= _MAX_CODE_COUNT and (are_integers or 2 * len(values) <= counts.sum()):
        return TaskGuess("classification")
    if not are_integers or len(values) > MAX_CLASSES:
        return TaskGuess("regression", len(values))
    are_consecutive = values[0] in (0, 1) and values[-1] <= 1.05 * len(values)
    are_balanced = counts.max() <= 20 * counts.min() and counts.max() > 1
    has_class_name = _CLASS_COLUMN_NAME.search(normalize_name(label.name))
    is_plausible = len(values) <= _MAX_PLAUSIBLE_CLASSES or has_class_name
    are_codes = are_consecutive and are_balanced and is_plausible
    return TaskGuess("classification" if are_codes else "regression", len(values), is_certain=False)


def _is_class_series(label: Column, counts: np.ndarray) -> bool:
    """Return True if the numeric forecast target `label` may hold class codes, and not counts."""
    name = normalize_name(label.name)
    if name in ("y", "target"):  # generic names; count data has rare values
        return bool(counts.max() <= 5 * counts.min())
    return bool(_STATE_COLUMN_NAME.search(name))


def resolve_task(label: Column, settings: DataSettings, notes: list[str]) -> TaskName:
    """Return `settings.task`, or infer the task from `label` and report the guess in `notes`."""
    if settings.task:
        return settings.task
    task, unique_count, is_certain = guess_task(label, is_forecast=bool(settings.horizon))
    if task == "regression" and not is_certain and not settings.horizon:
        if unique_count > _MAX_PLAUSIBLE_CLASSES:
            raise InputError(
                f"{label.name!r} has {unique_count} distinct integers; set data.task to "
                '"regression" for a numeric target, or to "classification" for class codes'
            )
        if _CLASS_COLUMN_NAME.search(normalize_name(label.name)):  # long-tailed class codes
            task = "classification"
    if unique_count:
        meaning = "classes" if task == "classification" else "regression targets"
        other_task = "regression" if task == "classification" else "classification"
        notes.append(
            f"Treated the {unique_count:,} distinct values of {label.name!r} as {meaning}; if they "
            f'are not, set data.task = "{other_task}"'
        )
    return task


def parse_regression_targets(label: Column, mark: str | None) -> Column:
    """Parse `label` as float64 regression targets, with NaN for missing cells."""
    advice = 'correct it or empty it, or set data.task = "classification"'
    cells = numbers.read_numbers(label, mark or ".", f", as regression needs; {advice}")
    return Column(label.name, cells, label.locate_row)


def find_class_indices(label: Column, classes: list[str], spelling: str) -> np.ndarray:
    """Return each row's index in the training `classes`, or NaN if its `label` is missing.

    A numeric array named `y` may contain the class indices themselves.
    """
    indices = labels.find_category_indices(label, classes, spelling).astype(np.float64)
    if (indices < 0).all() and label.name == "y" and not label.is_text:
        indices = np.where(np.isin(label.array, np.arange(len(classes))), label.array, -1.0)
    if (is_unknown := (indices < 0) & labels.has_label(label, spelling)).any():
        raise InputError(
            f"{label.describe_cell(int(is_unknown.argmax()))} is not a class that the model knows"
        )
    return np.where(indices < 0, np.nan, indices)


def _count_numeric_values(label: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique numbers in `label`, under either decimal mark, and their counts.

    Values with leading zeros, such as 007, are codes and are excluded.
    """
    if label.is_datetime:
        return np.zeros(0), np.zeros(0)
    if not label.is_text:
        return np.unique(label.array[np.isfinite(label.array)], return_counts=True)

    if (parsed := numbers.parse_ungrouped_numbers(label)) is not None:
        finite_values = parsed[np.isfinite(parsed)]
        distinct_values, counts = np.unique(finite_values, return_counts=True)
        if len(distinct_values) > MAX_CLASSES:  # too many to be codes, or to parse in Python
            return distinct_values, counts
    has_units = numbers.is_numeric(label)

    def parse_cell(text: str) -> float | None:
        text = re.sub(r"^[$€£¥]\s*|[^\d.]+$", "", text) if has_units else text
        if re.match(r"0\d", text):
            return None
        return numbers.parse_number(text, ".") or numbers.parse_number(text, ",")

    values, index = label.distinct
    numeric_values = np.array([parse_cell(value) for value in values], float)[index]
    return np.unique(numeric_values[np.isfinite(numeric_values)], return_counts=True)

"""Detection and parsing of numeric columns, without loss of precision."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from seasonfl.data.tabular.columns import Column, pack_cells
from seasonfl.utils.errors import InputError

MISSING_NUMBER_MARKERS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"}
_FEATURE_ADVICE = (
    ", though most of the column is; "
    "correct it, empty it, or list the column in data.ignore or data.categorical"
)
_SAMPLE_SIZE = 200
_MAX_CODE_COUNT = 20
_GROUP_SEPARATORS = "'’ \u00a0\u202f"
_THOUSANDS_MARKS = {".": ",", ",": "."}
_NUMBER_LIKE = re.compile(
    rf"[-+−(]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,{_GROUP_SEPARATORS}]*"
    r"([eE][-+]?\d+)?\s*[-%$€£¥]?\)?|[-+]?inf"
)
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*([^\d\s]{1,6})")
_AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{thousands}{_GROUP_SEPARATORS}]\d{{2,3}})*"
        rf"[{thousands}{_GROUP_SEPARATORS}]\d{{3}})?"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, thousands in _THOUSANDS_MARKS.items()
}
_UNGROUPED_NUMBERS: WeakKeyDictionary[Column, dict[str, np.ndarray | None]] = WeakKeyDictionary()


def parse_number(text: str, mark: str) -> float | None:
    """Parse `text` with the decimal mark `mark`. Return None if it is not a number."""
    text = text.replace("−", "-")
    if _NUMBER_PATTERNS[mark].fullmatch(text):
        with suppress(ValueError):
            digits = re.sub(f"[{_THOUSANDS_MARKS[mark]}{_GROUP_SEPARATORS}]", "", text)
            return float(digits.replace(",", "."))
    return None


def is_number_like(text: str) -> bool:
    """Return True if `text` is a number, possibly with a currency or percent sign.

    Values such as 12% match, so that they cause a parse error and never become categories.
    """
    return bool(_NUMBER_LIKE.fullmatch(text))


def is_numeric(column: Column) -> bool:
    """Return True if at least half of the non-missing cells in `column` are numbers."""
    if not column.is_text:
        return not column.is_datetime
    if all(map(is_number_like, column.sample_cells(20))):
        return True
    if (parsed := parse_ungrouped_numbers(column)) is not None and np.isfinite(parsed).any():
        return True
    values, index = column.distinct
    filled_counts = np.bincount(index) * [
        value.lower() not in MISSING_NUMBER_MARKERS for value in values
    ]
    if not filled_counts.any():  # two different markers, such as NA and None, are categories
        return len({value.lower() for value in values} - {""}) < 2
    if len(values) > _MAX_CODE_COUNT:  # numbers with a common unit, such as 12.5 kg
        units = (
            match[1]
            for value in values[:_SAMPLE_SIZE]
            if (match := _NUMBER_WITH_UNIT.fullmatch(value))
        )
        if any(2 * count > len(values[:_SAMPLE_SIZE]) for count in Counter(units).values()):
            return True
    return bool(2 * filled_counts[list(map(is_number_like, values))].sum() >= filled_counts.sum())


def read_numbers(column: Column, mark: str, advice: str = _FEATURE_ADVICE) -> np.ndarray:
    """Parse `column` as float64 with the decimal mark `mark`, and NaN for missing cells.

    Any other non-numeric cell raises an `InputError` whose message ends with `advice`.
    """
    values = _parse_column(column, mark) if column.is_text else column.array.astype(np.float64)
    if (is_invalid := np.abs(values) > np.finfo(np.float32).max).any():
        raise InputError(
            f"{column.describe_cell(int(is_invalid.argmax()))} is not a number{advice}"
        )
    return values


def parse_ungrouped_numbers(column: Column, mark: str = ".") -> np.ndarray | None:
    """Parse a text `column` of ungrouped numbers and missing cells, or return None. Cached."""
    results = _UNGROUPED_NUMBERS.setdefault(column, {})
    if mark not in results:
        results[mark] = _cast_cells(column, mark)
    return results[mark]


def _cast_cells(column: Column, mark: str) -> np.ndarray | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = column.text
    if mark == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    with suppress(pa.ArrowInvalid):
        cells = pc.ascii_trim_whitespace(cells)
        is_missing = pc.is_in(pc.ascii_lower(cells), pack_cells(list(MISSING_NUMBER_MARKERS)))
        return pc.if_else(is_missing, None, cells).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def _parse_column(column: Column, mark: str) -> np.ndarray:
    """Parse a text `column`, with infinity for each cell that is not a number."""
    if (parsed := parse_ungrouped_numbers(column, mark)) is not None:
        return parsed

    def parse_cell(text: str) -> float:
        if text.lower() in MISSING_NUMBER_MARKERS:
            return math.nan
        return math.inf if (value := parse_number(text, mark)) is None else value

    values, index = column.distinct
    return np.array([parse_cell(value) for value in values])[index]


def infer_decimal_mark(
    columns: Iterable[Column], default: str | None, required: bool
) -> str | None:
    """Return the decimal mark that the cells of `columns` determine, or else `default`.

    An ambiguous cell, such as 1,234, raises `InputError` if no other cell determines the mark and
    either `default` is None, or `required` is set and the cell has a comma.
    """
    text_columns = [column for column in columns if column.is_text]
    if default == ".":
        # This first parse of each column is cached, and Arrow releases the GIL during it.
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            if not any(executor.map(_has_comma, text_columns)):
                return default
    ambiguous_cell = ""
    votes = {".": 0, ",": 0}
    for column in text_columns:
        for value in column.distinct[0]:
            if _AMBIGUOUS_NUMBER.fullmatch(value):
                if not ambiguous_cell and (not default or (required and "," in value)):
                    ambiguous_cell = column.describe_first_match(value)
            elif "." in value or "," in value:
                for mark in votes:
                    votes[mark] += parse_number(value, mark) is not None
                if abs(votes["."] - votes[","]) > _SAMPLE_SIZE:
                    return max(votes, key=votes.__getitem__)
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if ambiguous_cell:
        raise InputError(f"{ambiguous_cell} may hold decimals or thousands; set data.decimal")
    return default


def _has_comma(column: Column) -> bool:
    return parse_ungrouped_numbers(column) is None and "," in "".join(column.distinct[0])


def depends_on_decimal_mark(columns: Iterable[Column]) -> bool:
    """Return True if a cell of `columns` is a valid number under both decimal marks."""
    texts = (column.distinct[0] for column in columns if column.is_text)
    return any(_AMBIGUOUS_NUMBER.fullmatch(value) for values in texts for value in values)


def needs_float64(x: np.ndarray) -> bool:
    """Return True if a column of `x` has an offset too large for its range to fit in float32."""
    if np.can_cast(x.dtype, np.float32):
        return False
    low = np.fmin.reduce(x).astype(np.float64)
    high = np.fmax.reduce(x).astype(np.float64)
    has_large_offset = (np.abs(high) > 100 * (high - low)) | (np.abs(high) > 2**24)
    return bool((has_large_offset & (high > low)).any())

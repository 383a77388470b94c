"""The `Column` type, the common input of the label, time and number parsers.

Text is held in Arrow arrays. Arrow is imported on first use, which spares runs on images its cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import Any, Self

import numpy as np

TextCells = Any
"""An Arrow array of strings without nulls, which may be chunked."""
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""The characters that `str.strip` removes."""
_NULL_STRINGS = {"None", "nan", "NaT", "<NA>"}


def pack_cells(cells: Sequence[str]) -> TextCells:
    """Convert `cells` to an Arrow array, which is faster and smaller than a string for each."""
    import pyarrow as pa

    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError:  # a lone surrogate, such as half of an emoji in JSON
        return pack_cells([cell.encode(errors="replace").decode() for cell in cells])


def concatenate_cells(parts: Sequence[TextCells]) -> TextCells:
    import pyarrow as pa

    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    is_large = any(chunk.type == pa.large_string() for chunk in chunks)
    cell_type = pa.large_string() if is_large else pa.string()
    return pa.chunked_array([chunk.cast(cell_type) for chunk in chunks], cell_type)


def merge_chunks(cells: TextCells) -> TextCells:
    """Return `cells` as one array, with 64-bit offsets so that it may exceed 2 GiB."""
    merged = cells.cast("large_string")
    return merged.combine_chunks() if hasattr(merged, "chunks") else merged


def factorize_cells(cells: TextCells) -> tuple[list[str], np.ndarray]:
    """Return the distinct `cells` in order of appearance, and each cell's index into them."""
    import pyarrow.compute as pc

    cells = merge_chunks(cells)
    if pc.all(pc.less(cells[:-1], cells[1:])).as_py():  # as in a log, where hashing is slowest
        return cells.to_numpy(zero_copy_only=False).tolist(), np.arange(len(cells))
    encoded = cells.dictionary_encode()
    values = encoded.dictionary.to_numpy(zero_copy_only=False).tolist()
    return values, encoded.indices.to_numpy().astype(np.int64)


def _format_row_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass(frozen=True, eq=False)
class Column:
    """A named sequence of numbers, datetimes or text cells."""

    name: str
    cells: np.ndarray | TextCells
    """Numbers or datetimes, or text from `pack_cells`. An empty cell is NaN, NaT or ""."""
    locate_row: Callable[[int], str] = _format_row_number
    """A function that formats a row's location in the source, for error messages."""
    utc_offsets: np.ndarray | None = None
    """For zone-aware times, each row's UTC offset in seconds. `cells` is then in UTC."""
    time_zone: str | tzinfo | None = None

    @classmethod
    def from_values(cls, name: str, values: Any) -> Self:
        """Create a column from `values`, a one-dimensional array or series of any dtype."""
        if time_zone := getattr(getattr(values, "dtype", None), "tz", None):  # pandas
            return cls.from_instants(name, values.to_numpy("M8[us]"), time_zone)
        if time_zone := getattr(getattr(values, "dtype", None), "time_zone", None):  # Polars
            return cls.from_instants(name, values.to_numpy(), time_zone)
        cells = np.asarray(values)
        if cells.dtype.kind in "iufM":
            return cls(name, cells)
        if cells.dtype.kind == "S":
            cells = np.strings.decode(cells, errors="replace")
        return cls(name, pack_cells([_format_value(value) for value in cells]))

    @classmethod
    def from_instants(cls, name: str, instants: np.ndarray, time_zone: str | tzinfo) -> Self:
        """Create a column in `time_zone` from the UTC datetimes `instants`."""
        import pandas as pd

        instants = instants.astype("M8[us]")
        local = pd.DatetimeIndex(instants, tz="UTC").tz_convert(time_zone).tz_localize(None)
        offsets = (local.to_numpy() - instants) / np.timedelta64(1, "s")
        offsets = np.nan_to_num(offsets).astype(np.int64)
        return cls(name, instants, utc_offsets=offsets, time_zone=time_zone)

    @classmethod
    def concatenate(cls, parts: Sequence["Column"]) -> "Column":
        """Concatenate the rows of `parts`. Columns of different types are converted to text."""
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *map(len, parts)])
        locators = [part.locate_row for part in parts]

        def locate_row(row: int) -> str:
            part_index = int(np.searchsorted(starts, row, "right")) - 1
            return locators[part_index](row - starts[part_index])

        offsets = [part.utc_offsets for part in parts if part.utc_offsets is not None]
        if len(offsets) == len(parts):
            instants = np.concatenate([part.array for part in parts])
            return cls(
                parts[0].name, instants, locate_row, np.concatenate(offsets), parts[0].time_zone
            )
        if offsets or any(
            part.is_text or part.is_datetime != parts[0].is_datetime for part in parts
        ):
            return cls(parts[0].name, concatenate_cells([part.text for part in parts]), locate_row)
        return cls(parts[0].name, np.concatenate([part.array for part in parts]), locate_row)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def is_text(self) -> bool:
        return not isinstance(self.cells, np.ndarray)

    @property
    def is_datetime(self) -> bool:
        return not self.is_text and self.array.dtype.kind == "M"

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self.cells)

    @property
    def text(self) -> TextCells:
        if self.is_text:
            return self.cells
        values, index = self.distinct
        return pack_cells(values).take(index)

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The unique values as stripped text, and each row's index into them."""
        if self.is_datetime:
            local_times, offsets, index = self.distinct_times
            texts = np.where(np.isnat(local_times), "", np.datetime_as_string(local_times)).tolist()
            if self.utc_offsets is not None:
                suffixes = {offset: _format_offset(offset) for offset in set(offsets.tolist())}
                pairs = zip(texts, offsets.tolist(), strict=True)
                texts = [text and text + suffixes[offset] for text, offset in pairs]
            return texts, index
        if not self.is_text:
            unique_values, index = np.unique(self.array, return_inverse=True)
            return [_format_value(value).removesuffix(".0") for value in unique_values], index
        return factorize_cells(self.get_stripped_text())

    def get_stripped_text(self) -> TextCells:
        import pyarrow.compute as pc

        return pc.utf8_trim(self.text, WHITESPACE)

    @cached_property
    def distinct_times(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The unique local times, their UTC offsets in seconds, and each row's index into them.

        The order is that of `distinct`. A column without a time zone has offsets of 0.
        """
        instants, index = np.unique(self.array, return_inverse=True)
        if self.utc_offsets is None:
            return instants, np.zeros(len(instants), np.int64), index
        keys = index * 2**18 + self.utc_offsets  # an offset is within a day, so below 2**17
        _, first_rows, index = np.unique(keys, return_index=True, return_inverse=True)
        offsets = self.utc_offsets[first_rows]
        return self.array[first_rows] + offsets.astype("m8[s]"), offsets, index

    def get_first_cells(self, max_count: int) -> list[str]:
        """Return the first `max_count` cells as stripped text."""
        cells = self.cells if self.utc_offsets is None else self.text
        return [_format_value(cell).strip() for cell in np.asarray(cells[:max_count])]

    def sample_cells(self, max_count: int) -> list[str]:
        """Return up to `max_count` evenly spaced cells as stripped text."""
        text = self.text
        rows = range(0, len(text), -(-len(text) // max_count) or 1)
        return [text[row].as_py().strip() for row in rows]

    def take_rows(self, rows: np.ndarray) -> "Column":
        """Select the ascending indices `rows`, ignoring those beyond the end of the column."""
        rows = rows[rows < len(self)]
        if len(rows) == len(self):
            return self
        return self.reindex_rows(rows)

    def reindex_rows(self, rows: np.ndarray) -> "Column":
        """Select `rows` in any order, with repetition."""
        cells = (merge_chunks(self.cells) if self.is_text else self.cells).take(rows)
        offsets = None if self.utc_offsets is None else self.utc_offsets[rows]
        return Column(
            self.name, cells, lambda row: self.locate_row(rows[row]), offsets, self.time_zone
        )

    def describe_cell(self, row: int) -> str:
        """Format the location and value of the cell in `row`, for an error message."""
        value = self.array[row]
        if self.utc_offsets is not None:
            value = self.distinct[0][self.distinct[1][row]]
        return f"column {self.name!r}, {self.locate_row(row)}: {_format_value(value).strip()!r}"

    def describe_first_match(self, value: str) -> str:
        """Format the location of the first cell equal to `value`, for an error message."""
        values, index = self.distinct
        return self.describe_cell(int(np.argmax(index == values.index(value))))


def _format_offset(seconds: int) -> str:
    hours, minutes = divmod(abs(seconds) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


def _format_value(value: Any) -> str:
    return "" if not isinstance(value, str) and str(value) in _NULL_STRINGS else str(value)

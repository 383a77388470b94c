"""CSV output in whole columns. Arrow's own writer would quote every text cell."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seasonfl.data.tabular.columns import TextCells, merge_chunks
from seasonfl.utils.csv_cells import escape_formula

_BLOCK_ROWS = 2**15
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_MAY_NEED_ESCAPING = _NEEDS_QUOTES.pattern + r"|^[^\w-]|^-.*[^0-9.]|^-\.*$"


def format_csv(columns: dict[str, Any]) -> bytes:
    """Format `columns` of text or numbers, with an empty cell for None and NaN.

    Text that a spreadsheet would evaluate as a formula is escaped.
    """
    table = pa.table(
        {
            name: pa.array(values, from_pandas=True)
            if isinstance(values, list | np.ndarray)
            else values
            for name, values in columns.items()
        }
    )
    header = ",".join(map(_escape_text, columns)) + "\r\n"
    blocks = (table.slice(start, _BLOCK_ROWS) for start in range(0, len(table), _BLOCK_ROWS))
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        return b"".join([header.encode(), *executor.map(_format_rows, blocks)])


def _format_rows(table: pa.Table) -> pa.Buffer:
    empty, comma, newline = pa.array(["", ",", "\r\n"], pa.large_string())
    *columns, last_column = (_format_cells(column).fill_null(empty) for column in table.columns)
    last_column = pc.binary_join_element_wise(last_column, newline, empty)
    return _get_bytes(pc.binary_join_element_wise(*columns, last_column, comma))


def _format_cells(column: pa.ChunkedArray) -> TextCells:
    cells = merge_chunks(column)
    if column.type not in (pa.string(), pa.large_string()) or _has_only_decimal_literals(cells):
        return cells
    is_special = pc.match_substring_regex(cells, _MAY_NEED_ESCAPING).fill_null(False)
    escaped = list(map(_escape_text, cells.filter(is_special).to_pylist()))
    return pc.replace_with_mask(cells, is_special, pa.array(escaped, cells.type))


def _has_only_decimal_literals(cells: TextCells) -> bool:
    """Return whether `cells` have only digits, points and leading signs. A regex is far slower."""
    other_bytes = _get_bytes(cells).to_pybytes().translate(None, b"0123456789.")
    is_negative = pc.and_(pc.starts_with(cells, "-"), pc.greater(pc.binary_length(cells), 1))
    return len(other_bytes) == is_negative.true_count


def _get_bytes(cells: TextCells) -> pa.Buffer:
    _, offsets, data = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return data[start:stop]


def _escape_text(text: str) -> str:
    text = escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text

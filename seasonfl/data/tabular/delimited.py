"""Parser for delimited text. Each line becomes a row, is reported as skipped, or is an error."""

import csv
import gzip
import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np

from seasonfl.data.dataset import check_memory_limit, format_count, normalize_name
from seasonfl.data.listing import File, translate_read_errors
from seasonfl.data.tabular.columns import (
    WHITESPACE,
    Column,
    TextCells,
    concatenate_cells,
    pack_cells,
)
from seasonfl.data.tabular.footers import Record, get_cell_shape, strip_footer
from seasonfl.data.tabular.wide import is_period_header
from seasonfl.settings.data import DataSettings
from seasonfl.utils.errors import InputError

MAX_COLUMNS = 10_000
MAX_LINE_LENGTH = 2**22
BYTES_PER_CELL = 24
_SAMPLE_LINE_COUNT = 100
_MAX_TITLE_ROWS = 30
_BLOCK_CELL_COUNT = 30_000
_CHUNK_SIZE = 2**22
_MIN_BLOCK_SIZE = 2**16
_MARGIN_LINE_COUNT = 128
_THREAD_COUNT = 2
"""More threads would wait for the one that reads and decodes the text."""
_SEPARATORS = "\t;|,"


class ModalWidth(NamedTuple):
    """The most frequent number of cells in a row, and the number of rows that have it."""

    cell_count: int
    row_count: int


class _Block(NamedTuple):
    """Lines with at most one record each, which Arrow parses ten times as fast as Python."""

    first_line: int
    data: bytes
    separator: str

    def parse_records(self) -> Iterator[Record]:
        lines = _read_lines(io.StringIO(self.data.decode()))
        return _parse_records(lines, self.separator, first_line=self.first_line)

    def parse_columns(self, names: list[str]) -> list[TextCells] | None:
        """Return the columns, or None if a row is ragged, has only empty cells, or is `names`."""
        import pyarrow as pa
        import pyarrow.compute as pc
        from pyarrow import csv as arrow_csv

        keys = list(map(str, range(len(names))))
        try:
            columns = arrow_csv.read_csv(
                pa.BufferReader(self.data),
                arrow_csv.ReadOptions(column_names=keys, use_threads=False),
                arrow_csv.ParseOptions(delimiter=self.separator),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.string()), check_utf8=False
                ),
            ).columns
        except pa.ArrowInvalid:
            return None
        for skipped_row in (names, [""] * len(names)):
            matches = np.ones(len(columns[0]), bool)
            for column, cell in zip(columns, skipped_row, strict=True):
                if matches.any():
                    matches &= pc.equal(pc.utf8_trim(column, WHITESPACE), cell).to_numpy()
            if matches.any():
                return None
        return columns


def read_delimited(
    file: File, settings: DataSettings, expected_column: str | None
) -> tuple[list[Column], list[str], str]:
    """Return the columns of `file`, notes on skipped lines, and the separator.

    `expected_column` is a column name that distinguishes the header from a title above it.
    """
    with open_text(file, settings.encoding) as stream:
        top_lines = list(islice(_read_lines(stream), _SAMPLE_LINE_COUNT))
        separator = _detect_separator(top_lines, expected_column)
        records = _read_body(stream, top_lines, separator)
        return *read_records(records, settings, expected_column, top_lines), separator


@contextmanager
def open_text(file: File, encoding: str) -> Iterator[IO[str]]:
    """Open `file` as text in `encoding`, decompressing it if its name ends in `.gz`."""
    try:
        with translate_read_errors(), file.open() as stream:
            decompressed: Any = gzip.open(stream) if file.name.lower().endswith(".gz") else stream  # noqa: SIM115
            yield io.TextIOWrapper(decompressed, encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f'the file is not {encoding} text; set data.encoding, such as "cp1252" or "utf-16"'
        ) from error


def read_records(
    records: Iterable[Record],
    settings: DataSettings,
    expected_column: str | None,
    top_lines: Sequence[str] = ("",),
) -> tuple[list[Column], list[str]]:
    """Return the columns between the header and the footer of `records`, and notes on the rest."""
    footer_notes: list[str] = []
    records = strip_footer(records, footer_notes)
    top_records = list(islice(records, _SAMPLE_LINE_COUNT))
    header_index = _find_header_index(top_records, expected_column) if settings.header else 0
    if settings.header:
        body = top_records[header_index + 1 :]
        names = _parse_header(
            top_records[header_index], body, top_lines, is_wide=bool(settings.wide)
        )
    else:
        body = top_records
        names = [""] * _compute_modal_width(top_records).cell_count
    columns, notes = _build_columns(names, chain(body, records))
    if header_index:
        title = " ".join(top_records[0][1]).strip()[:40]
        notes.append(
            f"Left out {format_count(header_index, 'line')} above the header, from {title!r}"
        )
    return columns, notes + footer_notes


def _read_lines(stream: IO[str]) -> Iterator[str]:
    size = 0
    while line := stream.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise InputError(f"a line is longer than the limit of {MAX_LINE_LENGTH:,} characters")
        size += len(line) + 100  # per-line overhead, so that empty lines count toward the limit
        if size > 2**28:
            check_memory_limit(size, "use fewer rows")
        yield line.removeprefix("\ufeff")


def _read_body(stream: IO[str], top_lines: list[str], separator: str) -> Iterator[Any]:
    """Yield the records of `top_lines` and `stream`, with a `_Block` for most of each chunk.

    Blocks are surrounded by enough records for the detection of the header and the footer.
    """
    line = 1
    size = 0
    lines = _read_lines(stream)
    head = [*top_lines, *islice(lines, _MARGIN_LINE_COUNT)]
    while True:
        text = stream.read(_CHUNK_SIZE) + next(lines, "")
        tail = list(islice(lines, _MARGIN_LINE_COUNT))
        if len(tail) < _MARGIN_LINE_COUNT:  # the end of the file
            text, *tail = "".join([text, *tail]).rsplit("\n", _MARGIN_LINE_COUNT)
            text, *tail = [f"{part}\n" for part in (text, *tail)]
        margins = (_parse_records(margin, separator, strict=False) for margin in (head, tail))
        parts = ("".join(head), text, "".join(tail))
        if (
            len(text) < _MIN_BLOCK_SIZE
            or not all(_has_simple_quoting(part, separator) for part in parts)
            or not all(len(list(margin)) >= _SAMPLE_LINE_COUNT for margin in margins)
        ):
            break
        check_memory_limit(size := size + len(text), "use fewer rows")
        yield from _parse_records(head, separator, first_line=line)
        yield _Block(line + len(head), data := text.encode(), separator)
        # NumPy counts several times as fast as `str.count`.
        line += len(head) + int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        head = tail
    remaining_lines = chain(_read_lines(io.StringIO("".join(parts))), lines)
    yield from _parse_records(remaining_lines, separator, first_line=line)


def _has_simple_quoting(text: str, separator: str) -> bool:
    """Return True if Arrow and `_parse_records` split `text` alike, with one record on a line."""
    import pyarrow.compute as pc

    if separator == " " or "\ufeff" in text:
        return False
    cell = rf'("([^"\n]|"")*"|[^"\n{separator}]*)'
    pattern = rf"^({cell}[\n{separator}])*{cell}$"
    return '"' not in text or pc.match_substring_regex(pack_cells([text]), pattern)[0].as_py()


def _parse_records(
    lines: Iterable[str], separator: str, strict: bool = True, first_line: int = 1
) -> Iterator[Record]:
    """Yield the non-empty records in `lines`. With `strict`, raise on malformed quoting."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if first_line + reader.line_num > line + 1 and strict:
                # An unbalanced quote merges all rows up to the next quote into one cell.
                merged_lines = separator.join(cells).split("\n")
                if all(part.count(separator) == len(cells) - 1 for part in merged_lines if part):
                    raise csv.Error("the quoted cell would contain whole rows")
            if any(map(str.strip, cells)):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if strict:
            raise InputError(f"line {line}: a quote is left open or misplaced ({error})") from error


def _compute_modal_width(records: Iterable[Record]) -> ModalWidth:
    """Return the most frequent width among `records` with more than one cell."""
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    return ModalWidth(*widths.most_common(1)[0]) if widths else ModalWidth(1, 0)


def _detect_separator(lines: list[str], expected_column: str | None) -> str:
    """Return the separator that splits the most `lines` into the same number of cells.

    The space has the lowest priority, because it also occurs within cells.
    """
    records = {
        separator: list(_parse_records(lines, separator, strict=False))
        for separator in _SEPARATORS + " "
    }
    widths = {
        separator: _compute_modal_width(candidate_records)
        for separator, candidate_records in records.items()
    }
    best = max(_SEPARATORS, key=lambda separator: widths[separator].row_count)
    if expected_column and any(
        _contains_name(cells, expected_column) for _, cells in records[best][:_MAX_TITLE_ROWS]
    ):
        return best
    space_width = widths[" "]
    best_width = widths[best]
    prefers_space = space_width.row_count > best_width.row_count and (
        bool(expected_column) or space_width.cell_count > best_width.cell_count
    )
    return " " if prefers_space or space_width.row_count > 2 * best_width.row_count else best


def _contains_name(cells: list[str], name: str) -> bool:
    return len(cells) > 1 and normalize_name(name) in map(normalize_name, cells)


def _count_filled_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header_index(records: list[Record], expected_column: str | None) -> int:
    """Return the index of the first full record with `expected_column`, or of the first full one.

    A record is full if it has nearly the median number of non-empty cells.
    """
    if not records:
        raise InputError("the table is empty: it has no columns")
    filled_counts = [_count_filled_cells(cells) for _, cells in records]
    median_count = int(np.median(filled_counts))
    min_count = min(median_count, max(2, min(median_count - 1, 0.75 * median_count)))
    full_indices = [index for index, count in enumerate(filled_counts) if count >= min_count]
    matching_indices = (
        index
        for index in full_indices[:_MAX_TITLE_ROWS]
        if expected_column and _contains_name(records[index][1], expected_column)
    )
    header_index = next(matching_indices, full_indices[0])
    names = set(map(normalize_name, records[header_index][1])) - {""}
    for index, (_, cells) in enumerate(records[:header_index]):
        if len(names.intersection(map(normalize_name, cells))) > 1:  # an earlier, narrower header
            return index
    wide_title_count = sum(
        count > max(2, filled_counts[header_index] / 2) for count in filled_counts[:header_index]
    )
    if wide_title_count > 2 or header_index > _MAX_TITLE_ROWS:
        raise InputError(
            f"line {records[header_index][0]} looks like the header, but data rows precede it; "
            "remove them, or give all rows the same columns"
        )
    return header_index


def _parse_header(
    header: Record, body: list[Record], lines: Sequence[str], is_wide: bool
) -> list[str]:
    """Return the column names in `header`, after checking them against the `body` records."""
    line, cells = header
    rows = [row for _, row in body if row != cells]
    is_wide = is_wide or is_period_header(cells)
    if not is_wide and _is_data_row(cells, [row for row in rows if len(row) == len(cells)]):
        raise InputError(
            f"line {line} looks like data, not like a header; add a header, or set "
            f"data.header = false and call the columns column1 to column{len(cells)}"
        )
    names = [cell.strip() for cell in cells]
    # R writes quoted row names in a first column that has no header cell.
    is_wider = all(len(row) == len(names) + 1 for row in rows) and any(row[-1] for row in rows)
    has_row_names = len({row[0] for row in rows}) == len(rows)
    if is_wider and has_row_names and lines[min(line, len(lines) - 1)].startswith('"'):
        return ["", *names]
    while not names[-1] and any(len(row) < len(names) for row in rows):
        names.pop()
    return names


def _is_data_row(header: list[str], rows: list[list[str]]) -> bool:
    """Return True if the cells of `header` have the same patterns as the `rows` below it."""
    if not rows or header == [str(i) for i in range(len(header))]:  # pandas' default names
        return False
    match_count = 0
    for name, *cells in zip(header, *rows, strict=True):
        shapes = set(map(get_cell_shape, cells))
        if get_cell_shape(name) in shapes:
            match_count += 1
        elif shapes == {"0"} or 2 * len(shapes) <= len(cells):
            return False
    return 2 * match_count > len(header)


def _parse_ahead(records: Iterable[Any], names: list[str]) -> Iterator[tuple[Any, Future | None]]:
    """Yield each of `records`, and for a `_Block` its columns, which other threads parse."""
    queue: deque[tuple[Any, Future | None]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for record in records:
            is_block = isinstance(record, _Block)
            queue.append(
                (record, executor.submit(record.parse_columns, names) if is_block else None)
            )
            if len(queue) > (_THREAD_COUNT + 1) * _MARGIN_LINE_COUNT:
                yield queue.popleft()
        yield from queue


def _build_columns(
    names: list[str], records: Iterable[Record | _Block]
) -> tuple[list[Column], list[str]]:
    """Transpose `records` into columns called `names`, and return notes on repeated headers."""
    width = len(names)
    if width > MAX_COLUMNS:
        raise InputError(f"the table has {width} columns; the limit is {MAX_COLUMNS}")
    row_count = 0
    repeated_header_lines = []
    block_size = max(_BLOCK_CELL_COUNT, 50 * width)
    blocks: list[list[TextCells]] = [[] for _ in names]
    pending_cells: list[str] = []

    def flush_pending_cells() -> None:
        check_memory_limit(row_count * width * BYTES_PER_CELL, "use fewer rows")
        for index, column_blocks in enumerate(blocks):
            column_blocks.append(pack_cells(pending_cells[index::width]))
        pending_cells.clear()

    def expand_blocks() -> Iterator[Record]:
        """Append each regular block to the columns, and yield all other records."""
        nonlocal row_count
        for record, parsed in _parse_ahead(records, names):
            if parsed is None:
                yield record
            elif (parts := parsed.result()) is None:
                yield from record.parse_records()
            else:
                row_count += len(parts[0])
                flush_pending_cells()
                for column_blocks, part in zip(blocks, parts, strict=True):
                    column_blocks.append(part)

    for line, cells in expand_blocks():
        if len(cells) != width:
            if len(cells) < width or _count_filled_cells(cells[width:]):
                raise InputError(
                    f"data row {row_count + 1} (line {line}) has "
                    f"{format_count(len(cells), 'cell')} and the header has {width}; "
                    "give all rows the same columns"
                )
            del cells[width:]
        if cells[-1].strip() == names[-1] and [cell.strip() for cell in cells] == names:
            repeated_header_lines.append(line)
            continue
        row_count += 1
        pending_cells += cells
        if len(pending_cells) >= block_size:
            flush_pending_cells()
    flush_pending_cells()
    notes = []
    if repeated_header_lines:
        count_text = format_count(len(repeated_header_lines), "repeat")
        notes.append(f"Left out {count_text} of the header, from line {repeated_header_lines[0]}")
    columns = [
        Column(name, concatenate_cells(parts)) for name, parts in zip(names, blocks, strict=True)
    ]
    return columns, notes

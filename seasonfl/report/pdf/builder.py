"""The PDF builder. All text passes through `_to_markup`, which escapes it."""

import base64
import io
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

from matplotlib import font_manager
from matplotlib.figure import Figure
from reportlab import rl_config
from reportlab.lib import colors, enums, pagesizes
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.platypus import (
    CondPageBreak,
    Flowable,
    Image,
    KeepTogether,
    PageBreakIfNotEmpty,
    Paragraph,
    SimpleDocTemplate,
    Spacer,
)
from reportlab.platypus import Table as Grid
from reportlab.platypus.tableofcontents import TableOfContents

from seasonfl.report.figures.fonts import BASE_FONT, escape_missing_glyphs, is_base_font_text
from seasonfl.report.figures.style import FIGURE_WIDTH, Styles, save_figure, truncate_text
from seasonfl.report.tables import Table
from seasonfl.utils.files import OutputDirectory

_FILE_GROUP = "report"
_MARGIN = 50
_FRAME_PADDING = 6
_WIDTH = pagesizes.A4[0] - 2 * _MARGIN - 2 * _FRAME_PADDING
_HEIGHT = pagesizes.A4[1] - 2 * _MARGIN - 2 * _FRAME_PADDING
_MIN_FIGURE_SCALE = 0.5
_MAX_FIGURE_INCHES = 4.6
_HEIGHT_TOLERANCE = 10
_HEADER_INDENT = 4
_TABLE_FONT_SIZE = 7.6
_MIN_TABLE_FONT_SIZE = 6.4
_CELL_PADDING = 7
# Longer text is truncated so that a row and the header fit on a page. The CSV is complete.
_MAX_HEADER_LENGTH = 60
_MAX_CELL_LENGTH = 400
_FONTS: dict[str, dict[str, Any]] = {
    "body": {"family": BASE_FONT},
    "bold": {"family": BASE_FONT, "weight": "bold"},
    "italic": {"family": BASE_FONT, "style": "oblique"},
    "code": {"family": "DejaVu Sans Mono"},
}


def _create_style(font: str, size: float, **options: Any) -> ParagraphStyle:
    return ParagraphStyle(font, fontName=font, fontSize=size, leading=1.38 * size, **options)


_HEADINGS = [
    _create_style("bold", 17, spaceAfter=8),
    _create_style("bold", 13, spaceBefore=14, spaceAfter=5),
    _create_style("bold", 10.5, spaceBefore=10, spaceAfter=3),
]
_BODY = _create_style("body", 9.3, spaceAfter=6)
_QUESTION = _create_style("italic", 9.3, spaceAfter=4)
_ENTRY = _create_style("body", 7.9, spaceBefore=3.5, rightIndent=18)
_BULLET = _create_style("body", 9.3, spaceAfter=3, leftIndent=12, bulletFontName="body")
_CAPTION = _create_style(
    "body", 8.2, spaceBefore=7, spaceAfter=4, textColor=colors.HexColor("#444444")
)
_SMALL = _create_style("body", 7.6, spaceAfter=2)
_SETUP = _create_style("body", 6.8, spaceAfter=3)
_WARNING = _create_style("bold", 9.3, spaceAfter=6, textColor=colors.HexColor("#B00020"))
_CODE = _create_style("code", 7.6, leftIndent=12, spaceAfter=1)


class _Bookmark(Spacer):
    def __init__(self, title: str, entry: str) -> None:
        super().__init__(0, 0)
        self.title = title
        self.entry = entry

    def draw(self) -> None:
        key = str(id(self))
        self.canv.bookmarkHorizontal(key, 0, 40)
        self.canv.addOutlineEntry(self.title, key)


class _Float(KeepTogether):
    """A figure or a table with its caption."""

    def __init__(self, kind: str, parts: list[Flowable]) -> None:
        super().__init__(parts)
        self.kind = kind
        self.required_height = _estimate_height(parts)


class _DeferredFigure(NamedTuple):
    figure: Figure
    name: str
    caption: Paragraph


class _Document(SimpleDocTemplate):
    def afterFlowable(self, flowable: Any) -> None:
        if isinstance(flowable, _Bookmark) and flowable.entry:
            self.notify("TOCEntry", (0, flowable.entry, self.page, str(id(flowable))))

    def filterFlowables(self, flowables: list[Any]) -> None:
        """Swap an adjacent figure and table if only the second fits on the current page."""
        first = flowables[0]
        if not isinstance(first, _Float):
            return
        free_height = self.frame._y - self.frame._y1p
        if first.required_height > free_height:
            second = flowables[min(1, len(flowables) - 1)]
            if (
                isinstance(second, _Float)
                and {first.kind, second.kind} == {"figure", "table"}
                and second.required_height <= free_height
            ):
                flowables[:2] = second, first


class PdfBuilder:
    """Collects the report's flowables, and writes the PDF, figure and table files."""

    def __init__(self, output_directory: OutputDirectory, styles: Styles) -> None:
        for name, properties in _FONTS.items():
            file = font_manager.findfont(font_manager.FontProperties(**properties))
            pdfmetrics.registerFont(ttfonts.TTFont(name, file))
        self.output_directory = output_directory
        self.styles = styles
        self._story: list[Any] = []
        self._figure_count = 0
        self._table_count = 0
        self._files: list[Path] = []

    def start_page(self) -> None:
        self._story.append(PageBreakIfNotEmpty())

    def add_heading(self, text: str, level: int, min_height: int = 130, summary: str = "") -> None:
        """Add a heading, on a new page if less than `min_height` points remain.

        The table of contents lists each heading of `level` 1 with its `summary`.
        """
        self._story += [CondPageBreak(min_height), _create_paragraph(text, _HEADINGS[level])]
        if level < 2:
            entry = (
                _format_run_in_heading(f"{text}." if summary else text, summary) if level else ""
            )
            self._story.append(_Bookmark(text, entry))

    def add_contents(self) -> None:
        contents = TableOfContents(levelStyles=[_ENTRY], dotsMinLevel=0)
        edges = ("LEFT", "RIGHT", "TOP", "BOTTOM")
        contents.tableStyle = [(f"{edge}PADDING", (0, 0), (-1, -1), 0) for edge in edges]
        self._story += [Spacer(0, 4), contents]
        self.start_page()

    def add_question(self, text: str) -> None:
        self._story.append(_create_paragraph(text, _QUESTION))

    def add_text(self, text: str) -> None:
        self._story.append(_create_paragraph(text, _BODY))

    def add_bullets(self, texts: list[str]) -> None:
        self._story += [_create_paragraph(text, _BULLET, bulletText="•") for text in texts]

    def add_small_print(self, texts: list[str]) -> None:
        self._story += [_create_paragraph(text, _SMALL) for text in texts]

    def add_setup(self, parts: Iterable[tuple[str, str]]) -> None:
        """Add one paragraph of (heading, text) pairs in small print, with the headings in bold."""
        markup = " ".join(_format_run_in_heading(*part) for part in parts)
        self._story.append(_Float("setup", [Paragraph(markup, _SETUP)]))

    def add_findings(self, findings: Iterable[tuple[str, str]]) -> None:
        """Add a paragraph for each (answer, detail) pair in `findings`, with the answer in bold."""
        self._story += [Paragraph(_format_run_in_heading(*texts), _BODY) for texts in findings]

    def add_warning(self, text: str) -> None:
        self._story.append(_create_paragraph(text, _WARNING))

    def add_warnings(self, texts: list[str]) -> None:
        for text in texts:
            self.add_warning(text)

    def add_title_notice(self, warnings: list[str], details: list[str]) -> None:
        """Insert paragraphs directly below the document's title, which must exist already."""
        index = next(i for i, part in enumerate(self._story) if isinstance(part, _Bookmark)) + 1
        self._story[index:index] = [
            *(_create_paragraph(text, _WARNING) for text in warnings),
            *(_create_paragraph(text, _BULLET, bulletText="•") for text in details),
        ]

    def add_commands(self, text: str, commands: list[str]) -> None:
        lines = [_create_paragraph(command, _CODE) for command in commands]
        self._story.append(_Float("commands", [_create_paragraph(text, _SMALL), *lines]))

    def add_figure(
        self, figure: Figure, name: str, caption: str, quick: bool, fill: bool = False
    ) -> None:
        """Add `figure` and save it under figures/. With `fill`, it takes the page's free height."""
        self._figure_count += 1
        if quick:
            figure.suptitle("Quick run: not a result", color="#B00020", size=9)
        deferred = _DeferredFigure(
            figure, name, _create_paragraph(f"Figure {self._figure_count}. {caption}", _CAPTION)
        )
        self._story.append(deferred if fill else self._render_figure(deferred))

    def export_table(self, table: Table, prefix: str) -> None:
        self._write_file(f"tables/{prefix}{table.name}.csv", table.to_csv())
        self._write_file(f"tables/{prefix}{table.name}.tex", table.to_latex())

    def add_table(self, table: Table, prefix: str = "", max_rows: int | None = None) -> None:
        """Add up to `max_rows` rows of `table`, and export all of it under tables/."""
        self.export_table(table, prefix)
        if max_rows and len(table.rows) > max_rows:
            file_name = f"{prefix}{table.name}.csv"
            note = f"The first {max_rows} of {len(table.rows):,} rows; {file_name} has all."
            table = replace(table, caption=f"{table.caption} {note}", rows=table.rows[:max_rows])
        self._table_count += 1
        header = [truncate_text(cell, _MAX_HEADER_LENGTH) for cell in table.header]
        rows = [[truncate_text(cell, _MAX_CELL_LENGTH) for cell in row] for row in table.cells[1:]]
        cells = [header, *rows]
        fonts = ["bold", *("body" if len(row) > 1 else "italic" for row in table.rows)]
        full_rows = [row for row, font in zip(cells, fonts, strict=True) if font != "italic"]
        size, widths = _fit_columns(full_rows)
        grid = Grid(
            [
                _create_row(row, font, size, table.is_text)
                for row, font in zip(cells, fonts, strict=True)
            ],
            widths,
            repeatRows=1,
            splitInRow=1,
            spaceAfter=8,
            style=[
                ("LINEBELOW", (0, 0), (-1, 0), 0.6, colors.black),
                ("ROWBACKGROUNDS", (0, 1), (-1, -1), [colors.white, colors.HexColor("#F3F3F3")]),
                *(
                    ("SPAN", (0, index), (-1, index))
                    for index, font in enumerate(fonts)
                    if font == "italic"
                ),
                ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
                ("VALIGN", (0, 1), (-1, -1), "TOP"),
                *((f"{edge}PADDING", (0, 0), (-1, -1), 1.5) for edge in ("TOP", "BOTTOM")),
                *((f"{edge}PADDING", (0, 0), (-1, -1), 3) for edge in ("LEFT", "RIGHT")),
            ],
        )
        caption = _create_paragraph(f"Table {self._table_count}. {table.caption}", _CAPTION)
        block = _Float("table", [caption, grid])
        self._story += (
            [block] if block.required_height < _HEIGHT / 3 else [CondPageBreak(90), caption, grid]
        )

    def save_pdf(self, title: str, name: str, prune: bool) -> Path:
        """Write the PDF. With `prune`, delete the files of earlier reports that this one lacks."""

        def draw_page_number(canvas: Any, document: Any) -> None:
            canvas.setFont("body", 8)
            canvas.drawCentredString(pagesizes.A4[0] / 2, 30, str(document.page))

        self._render_deferred_figures()
        margins: Any = {f"{edge}Margin": _MARGIN for edge in ("left", "right", "top", "bottom")}
        content = io.BytesIO()
        document = _Document(
            content, pagesize=pagesizes.A4, title=title, author="", invariant=1, **margins
        )
        # By default, reportlab ASCII85-encodes every image in a slow Python loop.
        previous_use_a85 = rl_config.useA85
        rl_config.useA85 = 0
        try:
            document.multiBuild(
                self._story, onFirstPage=draw_page_number, onLaterPages=draw_page_number
            )
        finally:
            rl_config.useA85 = previous_use_a85
        report = self._write_file(name, content.getvalue())
        if prune:
            self.output_directory.prune_group(_FILE_GROUP, keep=self._files)
        return report

    def _render_figure(self, deferred: _DeferredFigure) -> _Float:
        png, pdf = save_figure(deferred.figure, self.output_directory, deferred.name, _FILE_GROUP)
        self._files += [png, pdf]
        image = Image(io.BytesIO(png.read_bytes()), _WIDTH, 640, kind="proportional", mask=None)
        return _Float("figure", [Spacer(0, 4), image, deferred.caption])

    def _render_deferred_figures(self) -> None:
        """Resize each deferred figure to the free height of its page, and render it."""
        story = self._story
        entries = [
            Paragraph(flowable.entry, _ENTRY)
            for flowable in story
            if getattr(flowable, "entry", "")
        ]
        for _, page in groupby(story.copy(), lambda part: isinstance(part, PageBreakIfNotEmpty)):
            parts = list(page)
            for deferred in (part for part in parts if isinstance(part, _DeferredFigure)):
                other_parts = [
                    part
                    for part in parts
                    if not isinstance(part, _DeferredFigure | TableOfContents)
                ]
                other_parts += (
                    entries if any(isinstance(part, TableOfContents) for part in parts) else []
                )
                free_height = (
                    _HEIGHT - _estimate_height([*other_parts, deferred.caption]) - _HEIGHT_TOLERANCE
                )
                inches = free_height * FIGURE_WIDTH / _WIDTH
                # If the page overflows anyway, the figure keeps its own height.
                if inches >= _MIN_FIGURE_SCALE * deferred.figure.get_figheight():
                    deferred.figure.set_figheight(min(inches, _MAX_FIGURE_INCHES))
                story[story.index(deferred)] = self._render_figure(deferred)

    def _write_file(self, name: str, content: bytes | str) -> Path:
        file = self.output_directory.path / name
        self.output_directory.write_file(file, content, _FILE_GROUP)
        self._files.append(file)
        return file


def _estimate_height(parts: list[Any]) -> float:
    """Return an upper bound on the height of `parts`, whose adjacent spacings overlap."""
    return sum(
        part.required_height
        if isinstance(part, _Float)
        else part.wrap(_WIDTH, _HEIGHT)[1] + part.getSpaceBefore() + part.getSpaceAfter()
        for part in parts
        if not isinstance(part, CondPageBreak)
    )


def _format_run_in_heading(heading: str, text: str) -> str:
    bold = _to_markup(escape_missing_glyphs(heading), _BODY.fontSize)
    regular = _to_markup(escape_missing_glyphs(text), _BODY.fontSize)
    markup = f'<font name="bold">{bold}</font> {regular}'
    return markup.replace(" = ", "&nbsp;=&nbsp;")  # keeps "ε = 3" on one line


def _create_row(cells: list[str], font: str, size: float, is_text: bool) -> list[Paragraph]:
    first, *others = cells
    alignment = enums.TA_LEFT if is_text else enums.TA_RIGHT
    is_indented = font == "bold" and not is_text  # separates adjacent headers
    style = _create_style(font, size, alignment=alignment, leftIndent=_HEADER_INDENT * is_indented)
    return [
        _create_paragraph(first, _create_style(font, size)),
        *(_create_paragraph(cell, style) for cell in others),
    ]


def _fit_columns(cells: list[list[str]]) -> tuple[float, list[float]]:
    """Return a font size and column widths that fit the page. The widest columns wrap if needed."""
    widths = []
    for header, *body in zip(*cells, strict=True):
        word_widths = [pdfmetrics.stringWidth(word, "bold", 1) for word in ["-", *header.split()]]
        cell_widths = [
            pdfmetrics.stringWidth(cell, "body", 1) * (1 if is_base_font_text(cell) else 1.8)
            for cell in body
        ]
        widths.append(max([_HEADER_INDENT / _MIN_TABLE_FONT_SIZE + max(word_widths), *cell_widths]))
    size = min((_WIDTH - 1 - _CELL_PADDING * len(widths)) / sum(widths), _TABLE_FONT_SIZE)
    size = size if size >= _MIN_TABLE_FONT_SIZE else _TABLE_FONT_SIZE
    widths = [_CELL_PADDING + size * width for width in widths]
    while sum(widths) > _WIDTH:
        widths[widths.index(max(widths))] *= 0.95
    return size, [width + (_WIDTH - sum(widths)) / len(widths) for width in widths]


def _create_paragraph(text: str, style: ParagraphStyle, **options: Any) -> Paragraph:
    return Paragraph(_to_markup(escape_missing_glyphs(text), style.fontSize), style, **options)


def _to_markup(text: str, size: float) -> str:
    """Escape `text`. Words that need another font or shaping become inline images."""
    if is_base_font_text(text):
        return escape(text)
    parts = re.split(r"([^\x00-\u058f]{1,20}(?: [^\x00-\u058f]{1,20}){0,3})", text)
    return "".join(
        escape(part) if is_base_font_text(part) else _render_text_image(part, size)
        for part in parts
    )


def _render_text_image(text: str, size: float) -> str:
    figure = Figure()
    content = io.BytesIO()
    figure.set_layout_engine("none")
    figure.text(0, 0, text, size=size)
    figure.savefig(
        content, format="png", dpi=432, bbox_inches="tight", pad_inches=0, transparent=True
    )
    width, height = (pixels / 6 for pixels in ImageReader(content).getSize())
    source = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    return f'<img src="{source}" width="{width}" height="{height}" valign="-2"/>'

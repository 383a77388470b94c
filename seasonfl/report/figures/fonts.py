"""Font fallback for text in any script."""

import unicodedata
from contextlib import suppress
from functools import cache

from matplotlib import font_manager, ft2font

BASE_FONT = "DejaVu Sans"


@cache
def _load_code_points(path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):
        font = ft2font.FT2Font(path)
        if font.scalable:
            return frozenset(font.get_charmap())
    return frozenset()


@cache
def find_font_family(character: str) -> str | None:
    """Return the name of an installed font that has a glyph for `character`, or None."""
    if character.isascii() or ord(character) in _load_code_points(font_manager.findfont(BASE_FONT)):
        return BASE_FONT
    return next(
        (font.name for font in _list_fonts() if ord(character) in _load_code_points(font.fname)),
        None,
    )


@cache
def _list_fonts() -> list[font_manager.FontEntry]:
    """List the regular fonts, including those installed after matplotlib cached its list."""
    fonts = font_manager.fontManager.ttflist
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in fonts}):
        with suppress(OSError, RuntimeError):
            font_manager.fontManager.addfont(path)
    regular_fonts = (font for font in fonts if font.style == "normal" and "Last" not in font.name)
    return sorted(regular_fonts, key=lambda font: ("Sans" not in font.name, font.name))


def describe_missing_fonts(text: str) -> list[str]:
    """Return a sentence that names the fonts to install, if `text` has characters without one."""
    names = set()
    for character in {character for character in set(text) if not find_font_family(character)}:
        if unicodedata.category(character) == "So":
            names.add("Noto Emoji")
        elif unicodedata.east_asian_width(character) in "WFH":
            names.add("Noto Sans CJK")
        elif character.isalpha():
            names.add(f"Noto Sans {unicodedata.name(character, 'CJK').split()[0].title()}")
    message = (
        "Characters that no installed font has are shown as code points. To draw them, install "
        f"{' and '.join(sorted(names))}, and run seasonfl report."
    )
    return [message] if names else []


def find_font_families(text: str) -> list[str]:
    return list(dict.fromkeys([BASE_FONT, *filter(None, map(find_font_family, sorted(set(text))))]))


def escape_missing_glyphs(text: str) -> str:
    """Collapse whitespace in `text`, and replace characters that no font has with code points."""
    return "".join(
        character if find_font_family(character) else f"[U+{ord(character):04X}]"
        for character in " ".join(text.split())
    )


def is_base_font_text(text: str) -> bool:
    """Return True if `text` is left-to-right and the base font has all its glyphs."""
    return all(
        find_font_family(character) == BASE_FONT
        and unicodedata.bidirectional(character) not in ("R", "AL")
        for character in text
    )

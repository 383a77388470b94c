"""Arm styles and font fallback."""

from seasonfl.report.figures.fonts import escape_missing_glyphs, find_font_family
from seasonfl.report.figures.style import assign_styles


def test_missing_glyph_is_replaced_by_code_point():
    assert find_font_family("Ж") and escape_missing_glyphs("Ж\U0010fffd") == "Ж[U+10FFFD]"


def test_arm_colors_are_unique_per_experiment():
    experiments = [["fedavg", "a"], ["b", "replay"], ["a", "b", "c", "fedavg"]]
    arm_styles = assign_styles(experiments)
    assert all(len({arm_styles[arm]["color"] for arm in arms}) == len(arms) for arms in experiments)

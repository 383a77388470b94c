"""The notice on missing fonts."""

from seasonfl.report.figures import fonts


def test_notice_names_the_font_of_every_missing_script(monkeypatch):
    monkeypatch.setattr(fonts, "_list_fonts", list)
    monkeypatch.setattr(fonts, "find_font_family", fonts.find_font_family.__wrapped__)
    [notice] = fonts.describe_missing_fonts("北京，서울 मुंबई")
    assert "install Noto Sans CJK and Noto Sans Devanagari," in notice
    assert fonts.describe_missing_fonts("Zürich القاهرة Київ") == []

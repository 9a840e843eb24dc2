from mmfruit.visualization import fonts


def test_select_font_never_renders_missing_glyphs():
    font_file, display_names = fonts.select_font(["ripe", "未成熟"])
    assert display_names in (["ripe", "未成熟"], ["ripe", "class 1"])
    font = fonts.load_font(font_file, 16)
    glyphs = {bytes(font.getmask(character)) for character in display_names[1]}
    assert len(glyphs) == len(set(display_names[1]))


def test_select_font_names_font_to_install(monkeypatch):
    messages = []
    monkeypatch.setattr(fonts, "_list_installed_fonts", list)
    monkeypatch.setattr(fonts.logger, "warning", lambda template, *values: messages.append(template % values))
    assert fonts.select_font(["成熟"])[1] == ["class 0"]
    assert "class 0 is 成熟" in messages[0]
    assert "fonts-noto-cjk" in messages[0]

from pathlib import Path

import pytest

from mmfruit import InputError
from mmfruit.counting.config import CountingConfig, apply_overrides, read_config, save_lines

PATH = Path("line.toml")
LINES = {'出口 "B"\\ = [1]': [1.5, 2, 3, 4], "a.b": [5, 6, 7, 8], "1": [9, 0, 9, 9]}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_read_config_accepts_bom_and_crlf(encoding, newline):
    text = 'size_bands = [25, 30.5]\ndefects = ["裂果"]\n[lines]\n"入口" = [9, 0, 9, 96]\n'
    PATH.write_text(text, encoding, newline=newline)
    assert read_config(PATH) == CountingConfig(lines={"入口": [9, 0, 9, 96]}, size_bands=(25, 30.5), defects=["裂果"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"pixel_per_mm = 2", "unknown key 'pixel_per_mm'"),
        (b"pixels_per_mm = 2,5", "not valid TOML"),
        (b'pixels_per_mm = "2"', "pixels_per_mm"),
        (b"pixels_per_mm = nan", "pixels_per_mm"),
        (b"wait = inf", "wait"),
        (b"score = 50", "score"),
        (b'direction = "north"', "one of left, right, up, down for `direction`"),
        (b"size_bands = [30, 20]", "expected ascending"),
        (b'rule = "vote"\ndefects = ["rotten"]', "does not take"),
        (b"lines = [1, 2, 3, 4]", "expected a table"),
        (b"lines.a = [1, 2, 3]", "line 'a': expected four numbers"),
        (b"lines.a = [1, 2, 1, 2]", "length 0"),
        (b"[lines]\na = [1, 2, 3, 4]\nsize_bands = [10, 20, 30, 40]", "move the setting above"),
        (b'publish = ["mqtt://user:secret@127.0.0.1"]', "publish URL 1"),
        (b'publish = "mqtt://user:secret@127.0.0.1/fruit"', "publish"),
        ("wait = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_read_config_names_file_and_cause(content, message):
    PATH.write_bytes(content)
    with pytest.raises(InputError, match=rf"^line\.toml: .*{message}") as error_info:
        read_config(PATH)
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    "old_lines",
    [
        "",
        "lines = { old = [1, 1, 2, 2] }",
        "lines.old = [1, 1, 2, 2]\nscore = 0.5\nlines.1 = [1, 1, 2, 2]",
        "[lines]\nold = [1, 1, 2, 2]",
    ],
)
def test_save_lines_keeps_other_settings_and_comments(old_lines):
    PATH.write_text(f"# 二号线\npixels_per_mm = 2.9  # with a ruler\n{old_lines}", "utf-8-sig", newline="\r\n")
    expected = apply_overrides(read_config(PATH), lines=LINES)
    for _ in range(2):
        save_lines(PATH, LINES)
        assert (read_config(PATH), list(read_config(PATH).lines)) == (expected, list(LINES))
    assert PATH.read_text("utf-8").startswith("# 二号线\npixels_per_mm = 2.9  # with a ruler\n")


def test_save_lines_creates_file_that_takes_appended_setting():
    save_lines(PATH, LINES)
    PATH.write_text(PATH.read_text("utf-8") + "wait = 5\n", "utf-8")
    assert read_config(PATH) == CountingConfig(lines=LINES, wait=5)


@pytest.mark.parametrize(
    ("text", "lines"), [("[project]", LINES), ("", {"a\nb": [1, 2, 3, 4]}), ("", {"a": [1, 2, 3, float("nan")]})]
)
def test_save_lines_leaves_file_unchanged_on_error(text, lines):
    PATH.write_text(text)
    with pytest.raises(InputError):
        save_lines(PATH, lines)
    assert PATH.read_text() == text

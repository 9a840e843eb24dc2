"""Selecting a font that has a glyph for every character of the class names."""

import os
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont

from mmfruit.utils.logging import logger

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Those of Linux, macOS and Windows.
_FONT_DIRECTORIES = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.fonts",
    "~/.local/share/fonts",
    "/System/Library/Fonts",
    "/Library/Fonts",
    "~/Library/Fonts",
    "$WINDIR/Fonts",
    "$LOCALAPPDATA/Microsoft/Windows/Fonts",
)
# No font has this code point, so each renders its missing-character glyph.
_NONCHARACTER = "\U0010ffff"


def select_font(class_names: Iterable[str]) -> tuple[str | None, list[str]]:
    """Select a font for captions.

    Args:
        class_names: The names to draw.

    Returns:
        A font file, or None for Pillow's built-in font, and the text to draw for each class. That is `class ID`
        for a name that no installed font can render.
    """
    return _select_font_cached(tuple(class_names))


@lru_cache(16)
def load_font(font_file: str | None, size: int) -> Font:
    """Load `font_file`, as `select_font` returns it, at `size` pixels."""
    return ImageFont.truetype(font_file, size) if font_file else ImageFont.load_default(size)


@cache
def _select_font_cached(class_names: tuple[str, ...]) -> tuple[str | None, list[str]]:
    characters = "".join(class_names)
    if _has_glyphs(None, characters):
        return None, list(class_names)
    for font_file in _list_installed_fonts():
        # Captions also hold Latin letters and digits.
        if _has_glyphs(font_file, characters + "Aa0"):
            return font_file, list(class_names)
    display_names = [name if _has_glyphs(None, name) else f"class {index}" for index, name in enumerate(class_names)]
    substitutions = ", ".join(
        f"{display_name} is {name}"
        for display_name, name in zip(display_names, class_names, strict=True)
        if display_name != name
    )
    logger.warning(
        "no installed font can render the class names, so in images %s; for Chinese, install fonts-noto-cjk",
        substitutions,
    )
    return None, display_names


def _list_installed_fonts() -> list[str]:
    """Return the font files, with regular faces first."""
    directories = [Path(os.path.expandvars(directory)).expanduser() for directory in _FONT_DIRECTORIES]
    if (matplotlib_spec := find_spec("matplotlib")) and matplotlib_spec.origin:
        directories.append(Path(matplotlib_spec.origin).with_name("mpl-data"))
    paths = [path for directory in directories for path in directory.rglob("*.[ot]t[fc]", case_sensitive=False)]
    paths.sort(key=lambda path: (path.stem != "DejaVuSans", "regular" not in path.stem.lower(), path))
    return [str(path) for path in paths]


def _has_glyphs(font_file: str | None, text: str) -> bool:
    try:
        font = load_font(font_file, 16)
    except OSError:
        return False
    # A last-resort font, such as Matplotlib's, has one glyph for all the characters of a script.
    if bytes(font.getmask("A")) == bytes(font.getmask("B")):
        return False
    missing_glyph = bytes(font.getmask(_NONCHARACTER))
    return all(character.isspace() or bytes(font.getmask(character)) != missing_glyph for character in set(text))

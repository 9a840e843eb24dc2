"""The style and the files of every plot: a PNG, with a PDF and an SVG beside it. Only drawing imports Matplotlib.

A command calls `validate_plot_files` before it starts its work, and then draws inside `open_figure`.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.PngImagePlugin import PngImageFile

from mmfruit.utils.atomic_write import atomic_write
from mmfruit.utils.logging import logger
from mmfruit.utils.output_guard import validate_output_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The width of a journal's column, in inches. At this `width`, `open_figure` gives text its printed size.
COLUMN_WIDTH = 3.5
# The width of two columns, in inches.
PAGE_WIDTH = 7.2
# Okabe and Ito's color-blind-safe palette, without its yellow, which is faint on white. These are `C0` to `C6`.
PLOT_COLORS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000")
# The minimum resolution of a PNG. It is not a common one, so it identifies the plots of release 0.3.0.
PLOT_DPI = 130
# The resolution of a PNG that is one column wide, and of the raster images inside a PDF or an SVG.
_PRINT_DPI = 300
# By suffix, the metadata key of the date, which is omitted so that equal plots have equal files.
_VECTOR_DATE_KEYS = {".pdf": "CreationDate", ".svg": "Date"}
_PNG_SOURCE = "mmfruit"
# The creator of a PDF or an SVG holds the file's checksum, because an editor such as Inkscape keeps the metadata.
_CREATOR_TEMPLATE = b"mmfruit, checksum %08x"
_CREATOR_PATTERN = re.compile(rb"mmfruit, checksum [0-9a-f]{8}")
_STYLE: dict[Any, Any] = {
    # A "$" in a class name is text, not the start of a formula.
    "text.parse_math": False,
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 8,
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "svg.hashsalt": _PNG_SOURCE,
}


def can_plot() -> bool:
    """Return whether Matplotlib is installed, which a runtime-only install lacks, and log it if not."""
    if not (is_installed := find_spec("matplotlib") is not None):
        logger.warning("the plots need Matplotlib: pip install matplotlib")
    return is_installed


def list_plot_files(png_path: Path) -> list[Path]:
    """Return the files that `open_figure` writes for `png_path`."""
    return [png_path, *(png_path.with_suffix(suffix) for suffix in _VECTOR_DATE_KEYS)]


def validate_plot_files(png_path: Path, overwrite: bool = False) -> None:
    """Raise `InputError` unless `open_figure` may write each of its files for `png_path`, given `overwrite`."""
    for path in list_plot_files(png_path):
        validate_output_file(path, is_own_plot, overwrite)


def is_own_plot(path: Path) -> bool:
    """Return whether `path` is a PNG, PDF or SVG file as `open_figure` saves it."""
    if path.suffix in _VECTOR_DATE_KEYS:
        content = path.read_bytes()
        return _CREATOR_PATTERN.search(content) is not None and content == _insert_checksum(content)
    try:
        with PngImageFile(path) as image:
            metadata = image.info
    except OSError, SyntaxError, ValueError:
        return False
    horizontal_dpi, _ = metadata.get("dpi", (0, 0))
    is_marked = metadata.get("Source") == _PNG_SOURCE or round(horizontal_dpi) == PLOT_DPI
    return is_marked and metadata.get("Software", "").startswith("Matplotlib")


@contextmanager
def open_figure(output_path: Path, width: float, height: float) -> Iterator[Figure]:
    """Create a figure with 8-point text and `PLOT_COLORS`, and save it when the block ends.

    Args:
        output_path: The PNG file to write, beside a PDF and an SVG of the same stem. The caller checks it with
            `validate_plot_files`.
        width: In inches: `COLUMN_WIDTH` or `PAGE_WIDTH`, for a figure that is printed without scaling.
        height: In inches.

    Yields:
        The empty figure.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    with rc_context(_STYLE | {"axes.prop_cycle": cycler(color=PLOT_COLORS)}):
        figure = Figure((width, height), layout="constrained")
        yield figure
        with atomic_write(output_path) as temporary_path:
            dpi = max(PLOT_DPI, _PRINT_DPI * COLUMN_WIDTH / width)
            figure.savefig(temporary_path, dpi=dpi, metadata={"Source": _PNG_SOURCE})
        # Computing the layout again for each format would take longer than drawing it.
        figure.set_layout_engine(None)
        for vector_path in list_plot_files(output_path)[1:]:
            _save_vector_file(figure, vector_path)


def _save_vector_file(figure: Figure, path: Path) -> None:
    from matplotlib import rc_context

    buffer = BytesIO()
    metadata = {"Creator": (_CREATOR_TEMPLATE % 0).decode(), _VECTOR_DATE_KEYS[path.suffix]: None}
    with rc_context({"pdf.fonttype": _select_pdf_font_type(figure)}):
        figure.savefig(buffer, format=path.suffix[1:], dpi=_PRINT_DPI, metadata=metadata)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(_insert_checksum(buffer.getvalue()))


def _select_pdf_font_type(figure: Figure) -> int:
    """Publishers prefer Type 42, but that is valid only for TrueType outlines, which Noto Sans CJK lacks."""
    from matplotlib.text import Text

    font_files = {text.get_fontproperties().get_file() for text in figure.findobj(Text)} - {None}
    return 42 if all(str(font_file).lower().endswith(".ttf") for font_file in font_files) else 3


def _insert_checksum(content: bytes) -> bytes:
    """The length does not change, so a PDF's byte offsets stay valid."""
    checksum = zlib.crc32(_CREATOR_PATTERN.sub(b"", content))
    return _CREATOR_PATTERN.sub(_CREATOR_TEMPLATE % checksum, content)

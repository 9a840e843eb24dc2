"""CSV encoding and formula escaping."""

from pathlib import Path
from typing import TextIO


def open_record_file(path: Path, as_csv: bool) -> TextIO:
    """Open `path` for writing rows in UTF-8: as CSV if `as_csv`, or else as JSON lines."""
    # Excel reads UTF-8 only after a byte-order mark.
    return path.open("w", encoding="utf-8-sig" if as_csv else "utf-8", errors="backslashreplace", newline="")


def escape_formula(cell: str) -> str:
    """Return `cell`, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

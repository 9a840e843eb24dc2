"""The cells of a CSV file or a workbook, and the numbers in them."""

import csv
import re
from collections import Counter
from collections.abc import Set
from io import BytesIO, StringIO
from math import inf
from pathlib import Path
from unicodedata import normalize

from charset_normalizer import from_bytes

from mmfruit.errors import InputError

# A workbook's number, or text without surrounding spaces. An empty cell is "".
type Cell = float | str
type Sheet = list[list[Cell]]

# Those of xlsx and ods, and of xls.
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# The comma is last, because it is also the decimal separator of files with another delimiter.
_DELIMITERS = "\t;|,"
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# A thousands separator that is a space or an apostrophe, or is followed by a different decimal separator.
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"(?<=\d)([ ']|,(?=[\d,]*\.)|\.(?=[\d.]*,))(?=\d{3}(?!\d))")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_sheets(path: Path, expected_characters: Set[str] = frozenset()) -> dict[str, Sheet]:
    """Read a spreadsheet, whose content decides its format.

    Args:
        path: An xlsx, xls or ods workbook, or delimited text.
        expected_characters: Those of the names that the file is likely to hold, which select a text's encoding.

    Returns:
        The rows of each visible sheet from its first, by sheet name. Text is one sheet, named "".
    """
    content = path.read_bytes()
    if content.startswith(_WORKBOOK_SIGNATURES):
        return _read_workbook(content, path)
    # Names are too short for the library's statistics alone.
    matches = from_bytes(content, threshold=inf)
    text = max(map(str, matches), key=lambda text: len(expected_characters & set(normalize("NFC", text))), default="")
    try:
        rows = _split_text(text + "\r\n\r\n")
    except csv.Error as error:
        raise InputError(path, f"cannot be read as CSV: {error}") from None
    # The appended empty line is a row, unless it is inside a cell.
    if rows[-1]:
        raise InputError(path, f"row {len(rows)}: a quotation mark is never closed")
    return {"": rows}


def _read_workbook(content: bytes, path: Path) -> dict[str, Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    def convert_cell(value: object) -> Cell:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
        return value.value if isinstance(value, CellError) else str(value).strip()

    sheets = {}
    try:
        with CalamineWorkbook.from_filelike(BytesIO(content)) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                    rows = workbook.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False, preserve_errors=True)
                    sheets[sheet.name] = [list(map(convert_cell, row)) for row in rows]
    except CalamineError as error:
        raise InputError(path, f"not an xlsx, xls or ods workbook, or truncated or encrypted: {error}") from None
    return sheets


def _split_text(text: str) -> Sheet:
    """Use the delimiter that gives the most rows of one width. `csv.Sniffer` is misled by titles and decimal commas."""
    rows = max((_parse_csv(text, delimiter) for delimiter in _DELIMITERS), key=_count_aligned_rows)
    if _count_aligned_rows(rows) < 2:
        return max(rows, _parse_csv(text, " "), key=_count_aligned_rows)
    return rows


def _parse_csv(text: str, delimiter: str) -> Sheet:
    reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader]


def _count_aligned_rows(rows: Sheet) -> int:
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def format_cell(cell: Cell) -> str:
    """Return `cell` as a spreadsheet shows it: a whole number has no decimal point."""
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")


def parse_number(cell: Cell) -> float | None:
    """Return the number in `cell`, written with a decimal point or comma, or None if it holds no number."""
    if not isinstance(cell, str):
        return cell
    text = _THOUSANDS_SEPARATOR_PATTERN.sub("", normalize("NFKC", cell))
    return float(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else None


def is_ambiguous_number(cell: Cell) -> bool:
    """Return whether the separator in `cell` may be a decimal or a thousands separator, as in 1,234."""
    return isinstance(cell, str) and _AMBIGUOUS_NUMBER_PATTERN.fullmatch(normalize("NFKC", cell)) is not None

"""Reading a spreadsheet of manual counts, and comparing it with detections."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from mmfruit.data.formats.spreadsheet import Cell, Sheet, format_cell, is_ambiguous_number, parse_number, read_sheets
from mmfruit.errors import InputError
from mmfruit.evaluation.count_columns import CountColumns, find_count_columns, find_first_sample_row, get_cell
from mmfruit.evaluation.count_metrics import CountComparison, CountPairs
from mmfruit.evaluation.sample_index import SampleIndex
from mmfruit.structures.detections import Detections
from mmfruit.utils.logging import logger

# A cell that says that nothing was counted.
_MISSING_VALUE_PATTERN = re.compile(r"[-\N{EN DASH}\N{EM DASH}.?]*|#?n[/.]?a\.?|nan", re.IGNORECASE)
# The name of a row that summarizes the others.
_SUMMARY_NAME_PATTERN = re.compile(r"((grand |sub)?totals?|sum|mean|average|合计|总计|平均值?)\W*", re.IGNORECASE)
# The rounding error allowed between a row's total and the sum of its classes.
_TOTAL_TOLERANCE = 0.25


class ManualCount(NamedTuple):
    """One row of a spreadsheet.

    Args:
        row_number: From 1, as a spreadsheet shows it.
        path: The image or the directory that it names.
        image_paths: The images that it covers.
        counts: The count of each counted class by its name and, if the sheet has a total, that by None.
    """

    row_number: int
    path: Path
    image_paths: list[Path]
    counts: dict[str | None, float]


@dataclass(frozen=True)
class ManualCounts:
    """The content of a spreadsheet.

    Args:
        rows: The rows that can be compared with detections. No two cover the same image.
        skipped_rows: By row number, why a row that has a count or an image cannot be compared.
    """

    rows: list[ManualCount]
    skipped_rows: dict[int, str]


def read_manual_counts(path: Path, root: Path, image_paths: Sequence[Path], classes: Sequence[str]) -> ManualCounts:
    """Read one row per image or directory, and log the columns and rows that hold no manual count.

    Args:
        path: A file that `read_sheets` reads.
        root: The directory of the images.
        image_paths: The images, each starting with `root`.
        classes: The detector's class names.

    Returns:
        The rows. `InputError` is raised for a name, a number or a layout that is ambiguous.
    """
    sample_index = SampleIndex(root, image_paths)
    names = normalize("NFC", "".join([*classes, *map(str, image_paths)]))
    expected_characters = {character for character in names + names.swapcase() if not character.isascii()}
    rows = _select_sheet(read_sheets(path, expected_characters), sample_index, path)
    columns = find_count_columns(rows, sample_index, classes, path)

    manual_counts = ManualCounts([], {})
    row_numbers_by_image: dict[Path, int] = {}
    other_rows = []
    for row_number, row in enumerate(rows[columns.first_row_index :], columns.first_row_index + 1):
        name = format_cell(get_cell(row, columns.name))
        paths = sample_index.find_paths(name, [format_cell(get_cell(row, column)) for column in columns.directories])
        count_cells = [get_cell(row, column) for column in columns.counts.values()]
        if not paths:
            if any(parse_number(cell) is not None for cell in count_cells) and not _is_summary_row(name, row):
                manual_counts.skipped_rows[row_number] = f"{name!r} is not an image or a directory in {root}"
            elif any(cell != "" for cell in row):
                other_rows.append(f"{row_number} ({name})" if name else str(row_number))
        elif all(map(_is_missing_value, count_cells)):
            manual_counts.skipped_rows[row_number] = f"{name!r} has no count; write 0 if it has no fruit"
        else:
            try:
                sample_path = _get_only_path(name, paths)
                counts = _parse_counts(row, columns, classes)
            except ValueError as error:
                raise InputError(path, f"row {row_number}: {error}") from None
            manual_count = ManualCount(row_number, sample_path, sample_index.list_images(sample_path), counts)
            _register_images(manual_count, row_numbers_by_image, path)
            manual_counts.rows.append(manual_count)
    _log_layout(columns, other_rows, classes, path)
    return manual_counts


def _select_sheet(sheets: Mapping[str, Sheet], sample_index: SampleIndex, path: Path) -> Sheet:
    sheet_names = [name for name, rows in sheets.items() if find_first_sample_row(rows, sample_index) is not None]
    if not sheet_names:
        example = sample_index.list_images(sample_index.root)[0].name
        cause = f"no row has a count and the name of an image or a directory in {sample_index.root}, such as {example}"
        raise InputError(path, cause)
    if len(sheet_names) > 1:
        raise InputError(path, f"the sheets {sheet_names} all have counts; save one as a file of its own")
    return sheets[sheet_names[0]]


def _is_summary_row(name: str, row: Sequence[Cell]) -> bool:
    return any(map(_SUMMARY_NAME_PATTERN.fullmatch, [name] if name else map(format_cell, row)))


def _is_missing_value(cell: Cell) -> bool:
    return _MISSING_VALUE_PATTERN.fullmatch(format_cell(cell)) is not None


def _get_only_path(name: str, paths: Sequence[Path]) -> Path:
    if len(paths) > 1:
        raise ValueError(f"{name!r} may be {paths[0]} or {paths[1]}; write its directory and its suffix too")
    return paths[0]


def _parse_counts(row: Sequence[Cell], columns: CountColumns, classes: Sequence[str]) -> dict[str | None, float]:
    if len(columns.titles) > 1 and any(parse_number(cell) is not None for cell in row[len(columns.titles) :]):
        raise ValueError(f"has {len(row)} cells and the header {len(columns.titles)}; put a decimal comma in quotes")
    counts = {
        target: _parse_count(get_cell(row, column), columns.describe_column(column))
        for target, column in columns.counts.items()
    }
    class_sum = sum(count for target, count in counts.items() if target is not None)
    total = counts.get(None, class_sum)
    # The total may include classes that have no column.
    has_every_class = counts.keys() >= set(classes)
    if total < class_sum - _TOTAL_TOLERANCE or (has_every_class and total > class_sum + _TOTAL_TOLERANCE):
        advice = "correct it, or remove the column"
        raise ValueError(f"the total is {total:g}, but the model's classes add up to {class_sum:g}; {advice}")
    return counts


def _parse_count(cell: Cell, column_description: str) -> float:
    count = parse_number(cell)
    if count is None or not 0 <= count < inf:
        raise ValueError(f"expected a count of 0 or more in {column_description}, got {format_cell(cell)!r}")
    if is_ambiguous_number(cell):
        advice = f"write {1000 * count:.0f} or {count:.2f}"
        raise ValueError(f"{cell!r} in {column_description} may have a thousands or a decimal separator; {advice}")
    return count


def _register_images(manual_count: ManualCount, row_numbers_by_image: dict[Path, int], path: Path) -> None:
    for image_path in manual_count.image_paths:
        first_row_number = row_numbers_by_image.setdefault(image_path, manual_count.row_number)
        if first_row_number != manual_count.row_number:
            rows = f"rows {first_row_number} and {manual_count.row_number}"
            expected = "expected one row per image or directory, with one column per class"
            raise InputError(path, f"{rows} both count {image_path}; {expected}")


def _log_layout(columns: CountColumns, other_rows: Sequence[str], classes: Sequence[str], path: Path) -> None:
    uncounted_classes = [name for name in classes if name not in columns.counts]
    if list(columns.counts) == [None]:
        logger.warning("%s: %s is the count over all classes", path, columns.describe_column(columns.counts[None]))
    elif uncounted_classes and None not in columns.counts:
        logger.warning("%s: has no counts of %s, so `all` leaves that out", path, ", ".join(uncounted_classes))
    if columns.ignored:
        logger.warning("%s: not read as counts: %s", path, ", ".join(map(columns.describe_column, columns.ignored)))
    if other_rows:
        logger.warning("%s: read as notes or summaries: row %s", path, ", ".join(other_rows))


def compare_manual_counts(rows: Sequence[ManualCount], detections: Mapping[Path, Detections]) -> CountComparison:
    """Pair manual counts with the numbers of detections.

    Args:
        rows: At least one row of a spreadsheet.
        detections: Those of each image that `rows` cover.

    Returns:
        One sample per row. Without a column for the total, the total is over the counted classes.
    """
    row_labels = [[label for path in row.image_paths for label in detections[path].labels] for row in rows]
    pairs = {}
    for target in rows[0].counts:
        expected = [row.counts[target] for row in rows]
        predicted = [len(labels) if target is None else labels.count(target) for labels in row_labels]
        pairs[target] = CountPairs(np.array(expected), np.array(predicted))
    class_pairs = {target: counts for target, counts in pairs.items() if target is not None}
    total = pairs[None] if None in pairs else CountPairs(*np.sum(list(class_pairs.values()), axis=0))
    return CountComparison([row.path.as_posix() for row in rows], total, class_pairs)

"""Finding the header, the column of names and the columns of counts in a sheet of manual counts."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from mmfruit.data.formats.spreadsheet import Cell, Sheet, format_cell, parse_number
from mmfruit.errors import InputError
from mmfruit.evaluation.sample_index import SampleIndex

# A title of these words names the count over all classes.
_TOTAL_WORDS = frozenset({"total", "count", "counts", "sum", "all", "fruit", "fruits", "总数", "数量", "合计", "总计"})
# These change no title's meaning, as in "No. of ripe fruit". Alone, they may title a column of row numbers.
_FILLER_WORDS = frozenset({"n", "no", "nr", "num", "number", "of", "per", "manual", "hand", "true", "observed"})
# A title with one of these words names images or directories.
_NAME_WORDS = frozenset(
    {"image", "img", "photo", "picture", "file", "filename", "name", "path", "folder", "directory", "plot", "tree"}
    | {"图片", "图像", "照片", "文件名"}
)


class CountColumns(NamedTuple):
    """The layout of a sheet. Columns are indices into a row.

    Args:
        first_row_index: The index of the first row below the header.
        titles: The header's cells, or none if the sheet has no header.
        name: The column that names each row's image or directory.
        directories: The other columns that name directories, such as a plot beside each file name.
        counts: The column of each counted class by its name, and of the total by None.
        ignored: The other columns that hold numbers.
    """

    first_row_index: int
    titles: list[str]
    name: int
    directories: list[int]
    counts: dict[str | None, int]
    ignored: list[int]

    def describe_column(self, column: int) -> str:
        """Return how a message names `column`."""
        return _describe_column(self.titles, column)


def get_cell[Value: Cell](row: Sequence[Value], column: int) -> Value | str:
    """Return the cell of `row` in `column`, which is empty beyond the row's end."""
    return row[column] if column < len(row) else ""


def find_first_sample_row(rows: Sheet, sample_index: SampleIndex) -> int | None:
    """Return the index of the first of `rows` with a name from `sample_index` and, in another cell, a number."""
    for row_index, row in enumerate(rows):
        number_columns = {column for column, cell in enumerate(row) if parse_number(cell) is not None}
        for column, cell in enumerate(row):
            if number_columns - {column} and sample_index.find_paths(format_cell(cell)):
                return row_index
    return None


def find_count_columns(rows: Sheet, sample_index: SampleIndex, classes: Sequence[str], path: Path) -> CountColumns:
    """Work out a sheet's layout.

    Args:
        rows: A sheet in which `find_first_sample_row` finds a row.
        sample_index: The images.
        classes: The detector's class names.
        path: The file, for error messages.

    Returns:
        The layout. `InputError` is raised if it is ambiguous.
    """
    header_index = _find_header(rows[: find_first_sample_row(rows, sample_index)], classes)
    titles = [] if header_index is None else [format_cell(cell) for cell in rows[header_index]]
    first_row_index = 0 if header_index is None else header_index + 1
    body = rows[first_row_index:]
    cells_by_column = {
        column: [cell for row in body if (cell := get_cell(row, column)) != ""] for column in range(max(map(len, body)))
    }
    number_columns = [
        column for column, cells in cells_by_column.items() if any(parse_number(cell) is not None for cell in cells)
    ]
    counts = _match_count_titles({column: get_cell(titles, column) for column in number_columns}, classes, path)
    other_cells = {column: cells for column, cells in cells_by_column.items() if column not in counts.values()}
    name_column = _select_name_column(other_cells, titles, sample_index, path)
    del other_cells[name_column]

    number_columns = [column for column in number_columns if column in other_cells]
    if not counts:
        # Beside a count column without numbers, the only numbers may be those of the rows.
        if len(number_columns) != 1 or any(_list_title_targets(title, classes) for title in titles):
            descriptions = ", ".join(_describe_column(titles, column) for column in number_columns) or "none"
            expected = f"expected numbers in columns titled `total` or with the model's classes ({', '.join(classes)})"
            raise InputError(path, f"{expected}; those with numbers are: {descriptions}")
        counts[None] = number_columns.pop()
        del other_cells[counts[None]]
    directory_columns = [column for column, cells in other_cells.items() if _is_directory_column(cells, sample_index)]
    ignored_columns = [column for column in number_columns if column not in directory_columns]
    return CountColumns(first_row_index, titles, name_column, directory_columns, counts, ignored_columns)


def _describe_column(titles: Sequence[str], column: int) -> str:
    title = get_cell(titles, column)
    return f"column {title!r}" if title else f"column {column + 1}"


def _split_words(title: str) -> list[str]:
    spaced_title = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", normalize("NFKC", title))
    return re.findall(r"[^\W_]+", spaced_title.casefold())


def _list_title_targets(title: str, classes: Sequence[str]) -> list[str | None]:
    """Return the classes that a column of this `title` may count, or [None] for the total."""
    if title in classes:
        return [title]
    words = _split_words(title)
    for optional_words in (frozenset(), _TOTAL_WORDS | _FILLER_WORDS):
        stem = "".join(word for word in words if word not in optional_words)
        targets: list[str | None] = [
            class_name
            for class_name in classes
            if stem and stem == "".join(word for word in _split_words(class_name) if word not in optional_words)
        ]
        if targets:
            return targets
    # A total may be "per image" or "per tree".
    other_words = set(words) - _FILLER_WORDS - (_NAME_WORDS if "per" in words else set())
    return [None] if other_words and other_words <= _TOTAL_WORDS else []


def _is_name_title(title: Cell) -> bool:
    return not _NAME_WORDS.isdisjoint(_split_words(format_cell(title)))


def _find_header(rows: Sheet, classes: Sequence[str]) -> int | None:
    """Return the index of the row of text that has the most known titles, and then the most cells."""
    ranks = {}
    for row_index, row in enumerate(rows):
        titles = [format_cell(cell) for cell in row if cell != ""]
        if titles and all(parse_number(title) is None or title in classes for title in titles):
            num_count_titles = sum(bool(_list_title_targets(title, classes)) for title in titles)
            ranks[row_index] = (len(titles) > 1, num_count_titles, any(map(_is_name_title, titles)), len(titles))
    return max(ranks, key=ranks.__getitem__, default=None)


def _match_count_titles(titles: Mapping[int, str], classes: Sequence[str], path: Path) -> dict[str | None, int]:
    columns: dict[str | None, int] = {}
    for column, title in titles.items():
        targets = _list_title_targets(title, classes)
        if len(targets) > 1:
            raise InputError(path, f"column {title!r} may count any of the classes {targets}; use the exact name")
        for target in targets:
            if target in columns:
                counted = "the total" if target is None else f"class {target!r}"
                cause = f"columns {titles[columns[target]]!r} and {title!r} both count {counted}; rename or remove one"
                raise InputError(path, cause)
            columns[target] = column
    return columns


def _select_name_column(
    cells_by_column: dict[int, list[Cell]], titles: Sequence[str], sample_index: SampleIndex, path: Path
) -> int:
    """Images take precedence over directories, and text over numbers, which can equal a file name by chance."""
    ranks = {}
    for column, cells in cells_by_column.items():
        matches = [(cell, paths[0]) for cell in cells if (paths := sample_index.find_paths(format_cell(cell)))]
        image_cells = [cell for cell, match in matches if sample_index.is_image(match)]
        num_text_cells = sum(parse_number(cell) is None for cell in image_cells)
        if matches:
            ranks[column] = (num_text_cells, _is_name_title(get_cell(titles, column)), len(image_cells), len(matches))
    if not ranks:
        raise InputError(path, f"expected a column titled `image` with the names of the images in {sample_index.root}")
    best_column, *tied_columns = (column for column, rank in ranks.items() if rank == max(ranks.values()))
    for column in tied_columns:
        first_paths, second_paths = (
            [sample_index.find_paths(format_cell(cell)) for cell in cells_by_column[index]]
            for index in (best_column, column)
        )
        if first_paths != second_paths:
            descriptions = f"{_describe_column(titles, best_column)} and {_describe_column(titles, column)}"
            raise InputError(path, f"{descriptions} both name images; title only the right one `image`")
    return best_column


def _is_directory_column(cells: Sequence[Cell], sample_index: SampleIndex) -> bool:
    """Nearly every cell must match, or row numbers would pass for numbered plots. A summary row does not."""
    names = {format_cell(cell) for cell in cells}
    unmatched_names = [name for name in names if all(map(sample_index.is_image, sample_index.find_paths(name)))]
    return len(unmatched_names) < len(names) and all(parse_number(name) is None for name in unmatched_names)

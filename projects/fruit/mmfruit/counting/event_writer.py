"""Events as JSON lines or CSV, each flushed at once."""

import csv
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from mmfruit.counting.counter import Event
from mmfruit.errors import InputError
from mmfruit.runtime.result_writers import is_csv
from mmfruit.utils.atomic_write import translate_disk_full_error
from mmfruit.utils.csv_writer import escape_formula, open_record_file

# The number of decimals of each field that holds floats.
_DECIMALS = {
    "time": 3,
    "confidence": 4,
    "position": 1,
    "box": 1,
    "diameter": 2,
    "velocity": 1,
    "ejector_delay": 3,
    "captured_at": 3,
}
# The CSV columns of each field that holds several numbers. `votes` has one per class.
_VECTOR_COLUMNS = {"position": ("x", "y"), "box": ("x0", "y0", "x1", "y1"), "velocity": ("velocity_x", "velocity_y")}
# The keys and columns that the event files of every release have.
_IDENTIFYING_KEYS = frozenset({"time", "frame", "id", "grade", "confidence", "direction"})
# The number of characters of a file's first line that identify it.
_MAX_LINE_LENGTH = 1 << 20


def is_event_file(path: Path) -> bool:
    """Return whether `path` holds events. A run without events leaves an empty JSON lines file."""
    with _open_for_reading(path) as file:
        first_line = file.readline(_MAX_LINE_LENGTH)
    if not first_line:
        return True
    try:
        keys = next(csv.reader([first_line])) if is_csv(path) else json.loads(first_line).keys()
    except csv.Error, ValueError, AttributeError:
        return False
    return _IDENTIFYING_KEYS.issubset(keys)


def scan_event_file(path: Path) -> tuple[int, int]:
    """Return the number of records in the event file at `path`, and its highest id, or 0 if it has no events."""
    record_count = 0
    max_id = 0
    with _open_for_reading(path) as file:
        as_csv = is_csv(path)
        records: Iterator[Any] = csv.DictReader(file) if as_csv else file
        for record in records:
            record_count += 1
            # A power cut can leave an incomplete line.
            with suppress(ValueError, TypeError, KeyError):
                max_id = max(max_id, int((record if as_csv else json.loads(record))["id"]))
    return record_count, max_id


@contextmanager
def open_event_writer(
    path: Path | None, classes: Sequence[str], append: bool = False
) -> Iterator[Callable[[Event], None]]:
    """Open the destination of events.

    Args:
        path: A .jsonl or .csv file, or None for JSON lines on standard output.
        classes: The model's class names, which name the CSV columns of the votes.
        append: Add to an existing event file, which is otherwise replaced.

    Returns:
        A context manager of a function that writes one event.
    """
    if path is None:
        yield partial(_write_json_line, sys.stdout)
        return
    as_csv = is_csv(path)
    columns = _get_csv_columns(classes)
    append = append and path.stat().st_size > 0
    if append and as_csv:
        _validate_csv_columns(path, columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_full_error(path),
        _open_for_appending(path) if append else open_record_file(path, as_csv) as file,
    ):
        if as_csv and not append:
            csv.writer(file).writerow(columns)
            file.flush()
        yield partial(_write_csv_row if as_csv else _write_json_line, file)


def _open_for_reading(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace", newline="")


def _open_for_appending(path: Path) -> TextIO:
    with path.open("rb+") as file:
        file.seek(-1, 2)
        # An incomplete last line must not swallow the next event.
        if file.read(1) != b"\n":
            file.write(b"\n")
    return path.open("a", encoding="utf-8", errors="backslashreplace", newline="")


def _get_csv_columns(classes: Sequence[str]) -> list[str]:
    columns_by_field = _VECTOR_COLUMNS | {"votes": tuple(f"votes_{name}" for name in classes)}
    return [column for name in Event._fields for column in columns_by_field.get(name, [name])]


def _validate_csv_columns(path: Path, columns: list[str]) -> None:
    with _open_for_reading(path) as file:
        if next(csv.reader(file)) != columns:
            raise InputError(path, "has the columns of another model or release; choose another path")


def to_record(event: Event) -> dict[str, Any]:
    """Return the fields of `event`, rounded as they are written."""
    fields = event._asdict()
    for name, decimals in _DECIMALS.items():
        if isinstance(value := fields[name], tuple):
            fields[name] = [round(component, decimals) for component in value]
        elif value is not None:
            fields[name] = round(value, decimals)
    return fields


def _write_json_line(file: TextIO, event: Event) -> None:
    file.write(json.dumps(to_record(event)) + "\n")
    file.flush()


def _write_csv_row(file: TextIO, event: Event) -> None:
    cells: list[object] = []
    for name, value in to_record(event).items():
        if name in _VECTOR_COLUMNS:
            cells += value or [None] * len(_VECTOR_COLUMNS[name])
        elif name == "votes":
            cells += value.values()
        else:
            cells.append(escape_formula(value) if isinstance(value, str) else value)
    csv.writer(file).writerow(cells)
    file.flush()

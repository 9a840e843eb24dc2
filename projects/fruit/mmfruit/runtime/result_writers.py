"""Writing detections as JSON lines or CSV."""

import csv
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mmfruit.errors import InputError
from mmfruit.structures.detections import Detection, Detections
from mmfruit.utils.atomic_write import atomic_write
from mmfruit.utils.csv_writer import escape_formula, open_record_file
from mmfruit.utils.output_guard import validate_output_file

# Takes an image's path and its detections.
type ResultWriter = Callable[[Path, Detections], None]

_IMAGE_COLUMNS = ("image", "width", "height")
_DETECTION_COLUMNS = ("label", "score", "x0", "y0", "x1", "y1")
# The last columns of a CSV file are this prefix followed by each class name.
_PROBABILITY_PREFIX = "probability_"
# Only this much of an existing file's first line is read, in case it has no line breaks.
_MAX_LINE_LENGTH = 2**26


@contextmanager
def open_result_writer(
    output_path: Path | None, with_frames: bool = False, overwrite: bool = False
) -> Iterator[ResultWriter]:
    """Open a result file, which appears only if the block succeeds.

    Args:
        output_path: A .jsonl or .csv file, or None for JSON lines on standard output.
        with_frames: Whether a CSV file has a `frame` column.
        overwrite: Allow replacing a file that is read-only, or is not a result file.

    Yields:
        A function that writes one image's result.
    """
    if output_path is None:
        yield partial(_write_json_line, sys.stdout)
        return
    validate_result_file(output_path, overwrite)
    as_csv = is_csv(output_path)
    with atomic_write(output_path) as temporary_path, open_record_file(temporary_path, as_csv) as file:
        yield _CsvResultWriter(file, with_frames) if as_csv else partial(_write_json_line, file)


def validate_result_file(output_path: Path, overwrite: bool = False) -> None:
    """Raise `InputError` unless `open_result_writer` may write `output_path`, given `overwrite`."""
    validate_output_file(output_path, _is_result_csv if is_csv(output_path) else _is_result_jsonl, overwrite)


def _is_result_csv(path: Path) -> bool:
    """A file to which the user has added a column is no longer ours."""
    try:
        header = next(csv.reader([_read_first_line(path)]))
    except csv.Error:
        return False
    fixed_columns = tuple(name for name in header if name != "frame" and not name.startswith(_PROBABILITY_PREFIX))
    return fixed_columns == _IMAGE_COLUMNS + _DETECTION_COLUMNS


def _is_result_jsonl(path: Path) -> bool:
    try:
        result = json.loads(_read_first_line(path))
    except ValueError, RecursionError:
        return False
    return isinstance(result, dict) and result.keys() - {"frame"} == {*_IMAGE_COLUMNS, "detections"}


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(_MAX_LINE_LENGTH).rstrip()


def is_csv(output_path: Path) -> bool:
    """Return True for a .csv file and False for a .jsonl file. Any other `output_path` raises `InputError`."""
    suffix = output_path.suffix.lower()
    if output_path.is_dir() or suffix not in {".csv", ".jsonl"}:
        raise InputError(output_path, "expected a file name that ends in .jsonl or .csv")
    return suffix == ".csv"


def round_detections(detections: Detections) -> list[Detection]:
    """Return `detections` as they are written: scores with 6 decimals, and coordinates with 2."""
    return [
        Detection(label, round(score, 6), [round(coordinate, 2) for coordinate in box])
        for label, score, box in detections
    ]


def _round_probabilities(detections: Detections) -> list[list[float]]:
    return detections.probabilities.astype(np.float64).round(6).tolist()


def build_result_record(image_name: str, detections: Detections) -> dict[str, Any]:
    """Build the object of one JSON line.

    Args:
        image_name: The value of its `image` key.
        detections: That image's detections.

    Returns:
        `image`, `width`, `height`, `detections` and, for a video, `frame`.
    """
    detection_records = [
        detection._asdict() | {"probabilities": dict(zip(detections.classes, probabilities, strict=True))}
        for detection, probabilities in zip(round_detections(detections), _round_probabilities(detections), strict=True)
    ]
    record = {
        "image": image_name,
        "width": detections.width,
        "height": detections.height,
        "detections": detection_records,
    }
    if detections.frame is not None:
        record["frame"] = detections.frame
    return record


def _write_json_line(file: TextIO, image_path: Path, detections: Detections) -> None:
    print(json.dumps(build_result_record(image_path.as_posix(), detections)), file=file, flush=True)


class _CsvResultWriter:
    """Writes one row per detection. The header is written with the first result, which has the class names."""

    def __init__(self, file: TextIO, with_frames: bool) -> None:
        self._writer = csv.writer(file)
        self._with_frames = with_frames
        self._has_header = False

    def __call__(self, image_path: Path, detections: Detections) -> None:
        if not self._has_header:
            self._write_header(detections.classes)
        image_cells = [escape_formula(image_path.as_posix()), detections.width, detections.height]
        frame_cells = [detections.frame] if self._with_frames else []
        rows = zip(round_detections(detections), _round_probabilities(detections), strict=True)
        for (label, score, box), probabilities in rows:
            self._writer.writerow([*image_cells, escape_formula(label), score, *box, *frame_cells, *probabilities])
        # An image without detections keeps a row, which distinguishes it from one that was not processed.
        if not len(detections):
            empty_detection = [""] * len(_DETECTION_COLUMNS)
            empty_probabilities = [""] * len(detections.classes)
            self._writer.writerow([*image_cells, *empty_detection, *frame_cells, *empty_probabilities])

    def _write_header(self, classes: Sequence[str]) -> None:
        frame_columns = ["frame"] if self._with_frames else []
        probability_columns = [_PROBABILITY_PREFIX + class_name for class_name in classes]
        self._writer.writerow([*_IMAGE_COLUMNS, *_DETECTION_COLUMNS, *frame_columns, *probability_columns])
        self._has_header = True

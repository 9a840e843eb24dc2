"""The table of `predict --counts`: the number and the size of the fruit in each image or directory."""

import csv
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from mmfruit.counting.measurement import Calibration
from mmfruit.counting.tracker import is_unclipped
from mmfruit.errors import InputError
from mmfruit.structures.detections import Detections
from mmfruit.utils.atomic_write import atomic_write
from mmfruit.utils.csv_writer import escape_formula, open_record_file
from mmfruit.utils.output_guard import validate_output_file

# The statistics of a row's diameters, in the order of their columns.
_DIAMETER_STATISTICS = ("mean", "median", "sd", "min", "max")
# A class of one of these names gets another title.
_RESERVED_TITLES = frozenset({"image", "total", "measured", "images"})
# Only this much of an existing file's first line is read, in case it has no line breaks.
_MAX_HEADER_LENGTH = 2**17


class CountTable:
    """Collects detections, and writes one row per image or directory.

    Args:
        classes: The detector's class names.
        by_directory: Sum the images of each directory into one row.
        pixels_per_mm: The images' scale. Without it, diameters are in pixels.
    """

    def __init__(self, classes: Sequence[str], by_directory: bool = False, pixels_per_mm: float | None = None) -> None:
        self.classes = classes
        self.by_directory = by_directory
        self.calibration = Calibration(pixels_per_mm)
        # By absolute path, so that an image or a directory that two sources name counts once.
        self._row_names: dict[str, str] = {}
        self._row_images: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = defaultdict(dict)

    def add_image(self, image_path: Path, detections: Detections) -> None:
        """Count and measure the `detections` of the image at `image_path`."""
        row_path = image_path.parent if self.by_directory else image_path
        row_key = os.path.normpath(row_path.absolute())
        boxes = detections.boxes.astype(np.float64)
        diameters = (boxes[:, 2:] - boxes[:, :2]).mean(1) / (self.calibration.pixels_per_mm or 1)
        diameters[~is_unclipped(boxes, (detections.width, detections.height))] = np.nan
        self._row_names.setdefault(row_key, row_path.as_posix())
        self._row_images[row_key][image_path.name] = (detections.class_ids, diameters)

    def write_csv(self, output_path: Path) -> None:
        """Write the table to `output_path`, which the caller checks with `validate_count_table`."""
        class_titles = [
            f"{name} (class)" if name in _RESERVED_TITLES else escape_formula(name) for name in self.classes
        ]
        with atomic_write(output_path) as temporary_path, open_record_file(temporary_path, as_csv=True) as file:
            writer = csv.writer(file)
            writer.writerow(_build_header(class_titles, self.calibration.unit, self.by_directory))
            writer.writerows(map(self._build_row, self._row_names))

    def _build_row(self, row_key: str) -> list[object]:
        images = self._row_images[row_key].values()
        class_ids, diameters = map(np.concatenate, zip(*images, strict=True))
        class_counts = np.bincount(class_ids, minlength=len(self.classes)).tolist()
        measured_mask = ~np.isnan(diameters)
        row = [escape_formula(self._row_names[row_key]), *class_counts, len(class_ids)]
        row += _summarize_diameters(diameters[measured_mask]).values()
        if len(self.classes) > 1:
            for class_id in range(len(self.classes)):
                row.append(_summarize_diameters(diameters[measured_mask & (class_ids == class_id)])["mean"])
        row.append(int(measured_mask.sum()))
        return [*row, len(images)] if self.by_directory else row


def _summarize_diameters(diameters: np.ndarray) -> dict[str, str]:
    """Return the cells of `_DIAMETER_STATISTICS`, which are empty where there are too few `diameters`."""
    cells = dict.fromkeys(_DIAMETER_STATISTICS, "")
    if len(diameters):
        values = {
            "mean": diameters.mean(),
            "median": np.median(diameters),
            "min": min(diameters),
            "max": max(diameters),
        }
        cells |= {name: f"{value:.2f}" for name, value in values.items()}
    if len(diameters) > 1:
        cells["sd"] = f"{diameters.std(ddof=1):.2f}"
    return cells


def _build_header(class_titles: Sequence[str], unit: str, by_directory: bool) -> list[str]:
    header = ["image", *class_titles, "total", *(f"{name}_diameter_{unit}" for name in _DIAMETER_STATISTICS)]
    if len(class_titles) > 1:
        header += [f"mean_diameter_{unit}_{title}" for title in class_titles]
    return [*header, "measured", "images"] if by_directory else [*header, "measured"]


def validate_count_table(output_path: Path, overwrite: bool = False) -> None:
    """Raise `InputError` unless `CountTable.write_csv` may write `output_path`, given `overwrite`."""
    if output_path.suffix.lower() != ".csv":
        raise InputError(output_path, "expected a file name that ends in .csv")
    validate_output_file(output_path, _is_count_table, overwrite)


def _is_count_table(path: Path) -> bool:
    """A sheet of manual counts, or a table to which the user has added a column, is not ours."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next(csv.reader([file.readline(_MAX_HEADER_LENGTH)]), [])
    if "total" not in header:
        return False
    class_titles = header[1 : header.index("total")]
    return any(header == _build_header(class_titles, *options) for options in product(("px", "mm"), (False, True)))

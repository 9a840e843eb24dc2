"""The rows of YOLO label files: a class id, then a box or a polygon, then optional key points or a confidence."""

import re
from collections.abc import Sequence
from itertools import batched
from math import dist
from pathlib import Path
from typing import NamedTuple

from mmfruit.data.formats.base import parse_numbers
from mmfruit.data.formats.shapes import enclose_points, make_centered_box
from mmfruit.data.formats.text_io import read_text
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

_SEPARATOR_PATTERN = re.compile(r"[\s;]*,?[\s;]+")
# Tools let a box exceed the image slightly. Beyond this value, the row is in pixels.
_MAX_COORDINATE = 1.5
# A key point may lie outside its box by this fraction of the box's size.
_KEY_POINT_MARGIN = 0.1
# Rows are taken for key points if at least this fraction of them has every point inside the box.
_MIN_KEY_POINT_ROW_FRACTION = 0.8
# A polygon's vertex lies within this fraction of their extent from the other vertices.
_VERTEX_MARGIN = 0.25
# Allows for corners that were rounded to pixels.
_MAX_MIDPOINT_DISTANCE = 0.005
# A box that exceeds the image by more than this fraction is evidence of another column order.
_MAX_OVERSHOOT = 0.05


class YoloRow(NamedTuple):
    """The `class_id` and the other `values` of the row at `line_number`."""

    line_number: int
    class_id: float
    values: list[float]


def read_rows(file: Path) -> list[YoloRow]:
    """Return the rows of `file`, without blank lines and comments."""
    rows = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        if text := line.partition("#")[0].strip().strip(" \t;,"):
            # A comma separates the values unless spaces do; between spaces it is a decimal separator.
            fields = _SEPARATOR_PATTERN.split(text) if _SEPARATOR_PATTERN.search(text) else text.split(",")
            class_id, *values = parse_numbers(fields, file, f"line {line_number}")
            rows.append(YoloRow(line_number, class_id, values))
    return rows


def convert_rows(rows: Sequence[YoloRow], class_names: Sequence[str], has_key_points: bool, file: Path) -> list[Box]:
    """Return the normalized box of each row.

    Args:
        rows: The rows of `file`.
        class_names: The name of each class id.
        has_key_points: Whether the values after the box are key points.
        file: The label file, for error messages.
    """
    # One polygon with an odd number of values is truncated. In every row, the extra value is a confidence.
    all_rows_are_odd = all(len(row.values) % 2 for row in rows)
    boxes = []
    for line_number, class_id, values in rows:
        location = f"line {line_number}"
        if not class_id.is_integer() or not 0 <= class_id < len(class_names):
            raise InputError(file, f"{location}: class {class_id:g} is beyond the list of {len(class_names)} names")
        if has_key_points or len(values) == 5:
            values = values[:4]
        elif all_rows_are_odd and len(values) > 6:
            values = values[:-1]
        if len(values) != 4 and (len(values) < 6 or len(values) % 2):
            raise InputError(file, f"{location}: expected a class and a box or a polygon, got {len(values) + 1} values")
        if (max_coordinate := max(map(abs, values))) > _MAX_COORDINATE:
            raise InputError(file, f"{location}: expected normalized coordinates in [0, 1], got {max_coordinate:g}")
        label = class_names[int(class_id)]
        if len(values) == 4:
            boxes.append(make_centered_box(label, *values))
        else:
            boxes.append(enclose_points(label, zip(values[::2], values[1::2], strict=True)))
    return boxes


def has_key_point_layout(rows: Sequence[YoloRow]) -> bool:
    """Return whether `rows`, those of one directory, are boxes with key points rather than polygons.

    Such rows have one length and their points lie in their boxes. So may those of small polygons with a fixed number
    of vertices, such as oriented boxes, but in these the second point is a vertex like the others.
    """
    value_counts = {len(row.values) for row in rows}
    if len(value_counts) != 1 or value_counts.pop() < 6 or all(_is_outline(row.values) for row in rows):
        return False
    matching_count = sum(_has_key_points(row.values, 2) or _has_key_points(row.values, 3) for row in rows)
    return matching_count >= _MIN_KEY_POINT_ROW_FRACTION * len(rows)


def has_leading_confidence(rows: Sequence[YoloRow]) -> bool:
    """Return whether the boxes of `rows` lie in the image only if the confidence precedes the box."""
    if not all(len(row.values) == 5 for row in rows):
        return False
    fits_when_trailing = all(_is_inside_image(row.values[:4]) for row in rows)
    return not fits_when_trailing and all(_is_inside_image(row.values[1:]) for row in rows)


def _is_inside_image(box_values: Sequence[float]) -> bool:
    center_x, center_y, width, height = box_values
    return max(abs(center_x - 0.5) + width / 2, abs(center_y - 0.5) + height / 2) <= 0.5 + _MAX_OVERSHOOT


def _has_key_points(values: Sequence[float], dimension_count: int) -> bool:
    """Return whether `values` are a box and points in it: (x, y), or (x, y, visibility) for 3 dimensions."""
    center_x, center_y, width, height, *point_values = values
    if len(point_values) % dimension_count or not _is_inside_image(values[:4]):
        return False
    max_offset = 0.5 + _KEY_POINT_MARGIN
    for x, y, *visibility in batched(point_values, dimension_count, strict=True):
        is_inside = abs(x - center_x) <= max_offset * width and abs(y - center_y) <= max_offset * height
        is_unlabeled = x == y == 0 or visibility == [0]
        if not (is_inside or is_unlabeled):
            return False
    return True


def _is_outline(values: Sequence[float]) -> bool:
    """Return whether the second pair of `values` lies among the others, as a vertex does and a box's size seldom does.

    Two other points span too little to tell, so a triangle gives False.
    """
    if len(values) < 8:
        return False
    if len(values) == 8 and _is_parallelogram(values):
        return True
    for first, second, *remaining in (values[::2], values[1::2]):
        low = min(first, *remaining)
        high = max(first, *remaining)
        margin = _VERTEX_MARGIN * (high - low)
        if not low - margin <= second <= high + margin:
            return False
    return True


def _is_parallelogram(values: Sequence[float]) -> bool:
    """Return whether the diagonals have the same midpoint, as those of a normalized oriented box do."""
    x0, y0, x1, y1, x2, y2, x3, y3 = values
    return dist((x0 + x2, y0 + y2), (x1 + x3, y1 + y3)) <= _MAX_MIDPOINT_DISTANCE * 2

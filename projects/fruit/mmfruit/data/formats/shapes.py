"""The axis-aligned boxes that enclose annotated shapes. Angles are in degrees, clockwise on the screen."""

from collections.abc import Hashable, Iterable, Sequence
from math import cos, hypot, radians, sin
from pathlib import Path

from mmfruit.data.formats.base import parse_number
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

type Point = tuple[float, float]


def parse_points(pairs: Iterable[Sequence[object]], file: Path, location: str) -> list[Point]:
    """Return at least two (x, y) points from `pairs`. `file` and `location` name them in the error."""
    points = [(parse_number(x, file, location), parse_number(y, file, location)) for x, y in pairs]
    if len(points) < 2:
        raise InputError(file, f"{location}: expected at least 2 points, got {len(points)}")
    return points


def enclose_points(label: str, points: Iterable[Point]) -> Box:
    """Return the box of class `label` around `points`."""
    xs, ys = zip(*points, strict=True)
    return Box(label, min(xs), min(ys), max(xs), max(ys))


def enclose_ellipse(label: str, center: Point, radius_x: float, radius_y: float, angle: float = 0) -> Box:
    """Return the box of class `label` around an ellipse that is rotated by `angle` about its `center`."""
    cosine = cos(radians(angle))
    sine = sin(radians(angle))
    half_width = hypot(radius_x * cosine, radius_y * sine)
    half_height = hypot(radius_x * sine, radius_y * cosine)
    x, y = center
    return Box(label, x - half_width, y - half_height, x + half_width, y + half_height)


def make_centered_box(label: str, center_x: float, center_y: float, width: float, height: float) -> Box:
    """Return the box of class `label` with the given center and size."""
    return Box(label, center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2)


def rotate_box(box: Box, angle: float, pivot: Point | None = None) -> Box:
    """Return the box around `box` rotated by `angle` about `pivot`, by default its center."""
    if not angle:
        return box
    pivot_x, pivot_y = pivot or ((box.x0 + box.x1) / 2, (box.y0 + box.y1) / 2)
    cosine = cos(radians(angle))
    sine = sin(radians(angle))
    offsets = [(x - pivot_x, y - pivot_y) for x in (box.x0, box.x1) for y in (box.y0, box.y1)]
    corners = [(pivot_x + x * cosine - y * sine, pivot_y + x * sine + y * cosine) for x, y in offsets]
    return enclose_points(box.label, corners)


def merge_grouped_boxes(grouped_boxes: Iterable[tuple[Hashable | None, Box]]) -> list[Box]:
    """Merge the parts of one object, such as a fruit that a leaf divides.

    Args:
        grouped_boxes: Pairs of a group id, which is None for a complete object, and a box.

    Returns:
        One box for each complete object, and one for each group id and label.
    """
    merged_boxes: dict[Hashable, Box] = {}
    for index, (group_id, box) in enumerate(grouped_boxes):
        key = index if group_id is None else (box.label, group_id)
        other = merged_boxes.get(key, box)
        corners = [(box.x0, box.y0), (box.x1, box.y1), (other.x0, other.y0), (other.x1, other.y1)]
        merged_boxes[key] = enclose_points(box.label, corners)._replace(ignored=box.ignored, crowd=box.crowd)
    return list(merged_boxes.values())

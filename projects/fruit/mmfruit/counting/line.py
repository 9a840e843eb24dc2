"""The line at which fruit is counted."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from mmfruit.errors import InputError

# A line must reach this fraction of the frame's size into the frame.
_MIN_MARGIN_FRACTION = 0.01
# The directions of a crossing, by the axis nearest to the line's normal, and then by the side on which it ends.
_DIRECTIONS = ({-1: "left", 1: "right"}, {-1: "up", 1: "down"})

# One line's x0, y0, x1, y1; or several lines, in a sequence or by name.
type LineSpec = Sequence[float] | Sequence[Sequence[float]] | Mapping[str, Sequence[float]]


class Line:
    """A line segment. Its positive side is to the right of it, or below it.

    Args:
        endpoints: x0, y0, x1, y1 in pixels.
        name: The line's name in events.
    """

    def __init__(self, endpoints: Sequence[float], name: str) -> None:
        self.name = name
        self.description = f"line {','.join(f'{value:g}' for value in endpoints)}"
        if len(endpoints) != 4 or not (np.abs(endpoints) < 2**30).all():
            raise InputError(self.description, "expected X0,Y0,X1,Y1 in pixels")
        self.start, self.end = np.reshape(endpoints, (2, 2)).astype(float)
        self.length = float(np.linalg.norm(self.end - self.start))
        if not self.length:
            raise InputError(self.description, "has length 0, so nothing can cross it")
        self.tangent = (self.end - self.start) / self.length
        normal = self.tangent[::-1] * [1, -1]
        axis = int(np.abs(normal).argmax())
        self.normal = normal * np.sign(normal[axis])
        self.directions = _DIRECTIONS[axis]

    def validate_inside_frame(self, width: int, height: int) -> None:
        """Raise `InputError` unless a part of the line is inside a frame of `width` by `height` pixels."""
        margin_x = max(2, round(_MIN_MARGIN_FRACTION * width))
        margin_y = max(2, round(_MIN_MARGIN_FRACTION * height))
        interior = (margin_x, margin_y, width - 2 * margin_x, height - 2 * margin_y)
        start, end = np.rint([self.start, self.end]).astype(int).tolist()
        is_inside, _, _ = cv2.clipLine(interior, start, end)
        if not is_inside:
            raise InputError(self.description, f"is not inside the {width}x{height} frame, so nothing can cross it")

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distances in pixels of (..., 2) `points` from the line."""
        return (points - self.start) @ self.normal

    def compute_offsets(self, points: np.ndarray) -> np.ndarray:
        """Return the positions in pixels of (..., 2) `points` along the line, from its start."""
        return (points - self.start) @ self.tangent

    def find_crossing_offset(self, origin: np.ndarray, destination: np.ndarray) -> float | None:
        """Return where the path between points on opposite sides crosses the line, or None if it passes an end."""
        origin_distance = self.compute_distances(origin)
        path_fraction = origin_distance / (origin_distance - self.compute_distances(destination))
        offset = float(self.compute_offsets(origin + (destination - origin) * path_fraction))
        return offset if 0 <= offset <= self.length else None


def create_lines(spec: LineSpec) -> list[Line]:
    """Create the lines that `spec` describes. Lines without names are named by their position, from "1"."""
    if isinstance(spec, Mapping) and spec:
        return [Line(endpoints, name) for name, endpoints in spec.items()]
    items: list = list(spec)
    all_endpoints = items if items and np.ndim(items[0]) else [items]
    return [Line(endpoints, str(number)) for number, endpoints in enumerate(all_endpoints, 1)]

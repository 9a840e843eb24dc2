"""Box geometry. Boxes are (..., 4) arrays of x0, y0, x1, y1, and two such arrays broadcast against each other."""

from typing import Literal

import numpy as np

type IoUType = Literal["iou", "diou", "ciou"]

# Prevents division by zero.
_EPSILON = 1e-9


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Compute the area of each box.

    Args:
        boxes: Shape (..., 4).

    Returns:
        The areas (...).
    """
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_centers(boxes: np.ndarray) -> np.ndarray:
    """Compute the center of each box.

    Args:
        boxes: Shape (..., 4).

    Returns:
        The centers (..., 2), as x and y.
    """
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_intersections(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Compute the intersection area of each pair of boxes.

    Args:
        boxes1: Shape (..., 4).
        boxes2: A shape (..., 4) that broadcasts against `boxes1`.

    Returns:
        The areas (...), 0 for disjoint boxes.
    """
    top_left = np.maximum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = np.minimum(boxes1[..., 2:], boxes2[..., 2:])
    sizes = np.maximum(bottom_right - top_left, 0)
    return sizes[..., 0] * sizes[..., 1]


def compute_iou(boxes1: np.ndarray, boxes2: np.ndarray, iou_type: IoUType = "iou") -> np.ndarray:
    """Compute the IoU, or a variant of it, of each pair of boxes.

    Args:
        boxes1: Shape (..., 4). Pass (N, 1, 4) against (M, 4) for an (N, M) matrix.
        boxes2: A shape (..., 4) that broadcasts against `boxes1`.
        iou_type: "diou" subtracts a penalty for the distance between the centers, and "ciou" also one for the
            difference in aspect ratio.

    Returns:
        The values (...), at most 1. DIoU and CIoU can be negative.
    """
    intersections = compute_intersections(boxes1, boxes2)
    unions = compute_areas(boxes1) + compute_areas(boxes2) - intersections
    iou = intersections / np.maximum(unions, _EPSILON)
    if iou_type == "iou":
        return iou

    corner_offsets = boxes1 - boxes2
    # The sum of the two corners' offsets is twice the offset of the centers, hence the factor of 4 below.
    doubled_center_offsets = corner_offsets[..., :2] + corner_offsets[..., 2:]
    enclosing_box_sizes = np.maximum(boxes1[..., 2:], boxes2[..., 2:]) - np.minimum(boxes1[..., :2], boxes2[..., :2])
    squared_diagonals = _compute_squared_norms(enclosing_box_sizes)
    distance_penalty = _compute_squared_norms(doubled_center_offsets) / (4 * squared_diagonals + _EPSILON)
    diou = iou - distance_penalty
    if iou_type == "diou":
        return diou

    aspect_angle_offsets = _compute_aspect_angles(boxes1) - _compute_aspect_angles(boxes2)
    aspect_penalty = np.square(aspect_angle_offsets * (2 / np.pi))
    return diou - np.square(aspect_penalty) / (1 - iou + aspect_penalty + _EPSILON)


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    # Faster than `sum` over an axis of length 2.
    squares = np.square(vectors)
    return squares[..., 0] + squares[..., 1]


def _compute_aspect_angles(boxes: np.ndarray) -> np.ndarray:
    return np.arctan2(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])

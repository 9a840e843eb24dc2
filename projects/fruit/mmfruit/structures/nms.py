"""Greedy non-maximum suppression by IoU, DIoU or CIoU, in memory that is linear in the number of boxes."""

import numpy as np

from mmfruit.structures.box_ops import IoUType, compute_iou

# Each iteration compares about this many pairs: enough to amortize NumPy's call overhead, few enough to fit the cache.
_PAIRS_PER_ITERATION = 64_000
# Each iteration decides at least this many of the top-scoring boxes.
_MIN_TOP_COUNT = 48


def run_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: float,
    iou_type: IoUType = "iou",
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Run greedy NMS.

    Each iteration decides the top-scoring remaining boxes, and removes all the boxes that those suppress.

    Args:
        boxes: The candidates (N, 4).
        scores: Their scores (N,).
        iou_threshold: A box is suppressed if its IoU with a kept box of higher score exceeds this.
        iou_type: The variant of IoU.
        groups: An id (N,) for each box, such as its class. A box then suppresses only boxes with the same id.

    Returns:
        The indices of the kept boxes, by descending score.
    """
    remaining_indices = np.argsort(-scores, kind="stable")
    kept_chunks = [remaining_indices[:0]]
    while num_remaining := len(remaining_indices):
        top_count = min(num_remaining, max(_MIN_TOP_COUNT, _PAIRS_PER_ITERATION // num_remaining))
        coordinates = boxes.T.take(remaining_indices, axis=1)
        higher_indices, lower_indices = _find_overlapping_pairs(coordinates, top_count, iou_threshold, iou_type)
        if groups is not None:
            same_group = groups[remaining_indices[higher_indices]] == groups[remaining_indices[lower_indices]]
            higher_indices = higher_indices[same_group]
            lower_indices = lower_indices[same_group]

        # The top boxes depend on each other, so they are decided in sequence. Those kept then suppress the rest.
        keep_mask = np.ones(num_remaining, bool)
        is_top_pair = lower_indices < top_count
        keep_mask[_find_suppressed_indices(higher_indices[is_top_pair], lower_indices[is_top_pair])] = False
        keep_mask[lower_indices[keep_mask[higher_indices]]] = False

        kept_chunks.append(remaining_indices[:top_count][keep_mask[:top_count]])
        remaining_indices = remaining_indices[top_count:][keep_mask[top_count:]]
    return np.concatenate(kept_chunks)


def _find_overlapping_pairs(
    coordinates: np.ndarray, top_count: int, iou_threshold: float, iou_type: IoUType
) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs of one of the first `top_count` boxes and a later box whose IoU exceeds `iou_threshold`.

    Args:
        coordinates: The transposed boxes (4, N), by descending score.
        top_count: The number of boxes to compare with all the others.
        iou_threshold: As in `run_nms`.
        iou_type: As in `run_nms`.

    Returns:
        The index of each pair's higher-scoring box, in ascending order, and that of its lower-scoring box.
    """
    # No variant exceeds IoU, and IoU above the threshold requires centers within this fraction of a box's size.
    max_offset_fraction = (1 - iou_threshold) * max(1, 0.5 / max(iou_threshold, 1e-9)) + 0.01
    # Centers and radii are both doubled, which saves a division.
    x, y = coordinates[:2] + coordinates[2:]
    top_sizes = coordinates[2:, :top_count, None] - coordinates[:2, :top_count, None]
    radius_x, radius_y = 2 * max_offset_fraction * top_sizes
    top_x = x[:top_count, None]
    top_y = y[:top_count, None]
    is_near = (x >= top_x - radius_x) & (x <= top_x + radius_x) & (y >= top_y - radius_y) & (y <= top_y + radius_y)

    higher_indices, lower_indices = np.divmod(np.flatnonzero(is_near), len(x))
    is_ordered = lower_indices > higher_indices
    higher_indices = higher_indices[is_ordered]
    lower_indices = lower_indices[is_ordered]

    higher_boxes = coordinates.take(higher_indices, axis=1).T
    lower_boxes = coordinates.take(lower_indices, axis=1).T
    exceeds_threshold = compute_iou(higher_boxes, lower_boxes, iou_type) > iou_threshold
    return higher_indices[exceeds_threshold], lower_indices[exceeds_threshold]


def _find_suppressed_indices(higher_indices: np.ndarray, lower_indices: np.ndarray) -> list[int]:
    """Apply greedy NMS to overlapping pairs in ascending order of `higher_indices`."""
    suppressed: set[int] = set()
    for higher_index, lower_index in zip(higher_indices.tolist(), lower_indices.tolist(), strict=True):
        if higher_index not in suppressed:
            suppressed.add(lower_index)
    return list(suppressed)

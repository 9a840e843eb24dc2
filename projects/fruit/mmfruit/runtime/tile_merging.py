"""Merging the detections of overlapping windows of an image into one box per object.

In shapes, N is the number of detections and V of windows. Window 0 is the whole image, and the rest are tiles.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmfruit.structures.box_ops import compute_areas, compute_centers, compute_intersections, compute_iou
from mmfruit.structures.detections import Detections

# A box this close to an inner edge of its tile is truncated. A fraction of the tile's short edge.
_TRUNCATION_MARGIN = 0.01
# A box whose center is this close to an inner edge is left to the adjacent tile. The same unit.
_CENTER_MARGIN = 0.08
# The whole image contributes only boxes that are longer than this. The same unit.
_MIN_WHOLE_IMAGE_BOX_SIZE = 0.5
# Boxes are duplicates above this IoU, within the intersection of their windows.
_DUPLICATE_IOU_THRESHOLD = 0.5
# A duplicate below this fraction of the top score is suppressed without affecting the merged box.
_MIN_RELATIVE_SCORE = 0.5


def merge_window_detections(
    window_detections: Sequence[Detections], windows: np.ndarray, tile_short_edge: int, class_agnostic: bool
) -> Detections:
    """Merge the detections of the whole image and of its tiles.

    Args:
        window_detections: The detections of each window, in that window's coordinates.
        windows: The xyxy boxes of the windows, of shape (V, 4).
        tile_short_edge: The nominal short edge of a tile, in pixels.
        class_agnostic: Whether boxes of different classes can be duplicates.

    Returns:
        The detections in image coordinates, in descending order of score.
    """
    window_indices = np.repeat(np.arange(len(windows)), [len(detections) for detections in window_detections])
    detections = _concat_in_image_coordinates(window_detections, windows[window_indices])

    kept_indices = _select_candidates(detections, windows, window_indices, tile_short_edge)
    detections = detections[kept_indices]
    window_indices = window_indices[kept_indices]

    truncation_margin = _TRUNCATION_MARGIN * tile_short_edge
    truncated_mask = _is_near_inner_edge(detections.boxes, windows, window_indices, truncation_margin)
    group_ids = np.zeros(len(detections)) if class_agnostic else detections.class_ids
    duplicates = _find_duplicates(detections.boxes, group_ids, windows, window_indices)
    return merge_duplicates(detections, duplicates, truncated_mask)


def _concat_in_image_coordinates(window_detections: Sequence[Detections], box_windows: np.ndarray) -> Detections:
    """`box_windows` (N, 4) is the window of each box."""
    offsets = np.tile(box_windows[:, :2], 2)
    detections = Detections.concatenate(window_detections)
    return replace(detections, boxes=(detections.boxes + offsets).astype(np.float32))


def _select_candidates(
    detections: Detections, windows: np.ndarray, window_indices: np.ndarray, tile_short_edge: int
) -> np.ndarray:
    """Return the indices of the boxes that no other window sees better, in descending order of score."""
    boxes = detections.boxes
    # The adjacent tile shows as much of such an object, with more context.
    centers = np.tile(compute_centers(boxes), 2)
    marginal_mask = _is_near_inner_edge(centers, windows, window_indices, _CENTER_MARGIN * tile_short_edge)
    # Tiles resolve small objects better than the whole image does.
    long_edges = (boxes[:, 2:] - boxes[:, :2]).max(1)
    resolved_mask = (window_indices > 0) | (long_edges > _MIN_WHOLE_IMAGE_BOX_SIZE * tile_short_edge)
    indices = np.flatnonzero(~marginal_mask & resolved_mask)
    return indices[np.argsort(-detections.scores[indices], kind="stable")]


def _is_near_inner_edge(
    boxes: np.ndarray, windows: np.ndarray, window_indices: np.ndarray, margin: float
) -> np.ndarray:
    """Return which of `boxes` (N, 4) come within `margin` pixels of a window edge that is not an image edge."""
    box_windows = windows[window_indices]
    inner_edge_mask = box_windows != windows[0]
    near_edge_mask = np.abs(boxes - box_windows) < margin
    return (near_edge_mask & inner_edge_mask).any(1)


def _find_duplicates(
    boxes: np.ndarray, group_ids: np.ndarray, windows: np.ndarray, window_indices: np.ndarray
) -> dict[int, list[int]]:
    """Map each box's index to those of the boxes of its group that show the same object in other windows.

    Boxes are compared within the intersection of their windows, so that a truncated box matches its own object
    and not an adjacent one.
    """
    indices_by_window = [np.flatnonzero(window_indices == index) for index in range(len(windows))]

    def select_visible(window_index: int, region: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        indices = indices_by_window[window_index]
        return indices[compute_areas(boxes[indices].clip(*region)) > 0]

    duplicates = defaultdict(list)
    intersecting_mask = compute_intersections(windows[:, None], windows) > 0
    for window_pair in np.argwhere(np.triu(intersecting_mask, 1)):
        top_left = windows[window_pair, :2].max(0)
        bottom_right = windows[window_pair, 2:].min(0)
        region = (np.tile(top_left, 2), np.tile(bottom_right, 2))
        first_indices = select_visible(window_pair[0], region)
        second_indices = select_visible(window_pair[1], region)
        ious = compute_iou(boxes[first_indices, None].clip(*region), boxes[second_indices].clip(*region))
        same_group_mask = group_ids[first_indices, None] == group_ids[second_indices]
        for row, column in np.argwhere((ious > _DUPLICATE_IOU_THRESHOLD) & same_group_mask):
            duplicates[first_indices[row]].append(second_indices[column])
            duplicates[second_indices[column]].append(first_indices[row])
    return duplicates


def merge_duplicates(
    detections: Detections, duplicates: dict[int, list[int]], truncated_mask: np.ndarray
) -> Detections:
    """Keep the top-scoring detection of each object, and give it the object's full box.

    Args:
        detections: Detections in descending order of score.
        duplicates: For the index of each box that has duplicates, their indices.
        truncated_mask: Which boxes a tile edge truncates, of shape (N,).

    Returns:
        One detection per object. Its box is the best one that is not truncated, or else the union of the parts.
    """
    boxes = detections.boxes.copy()
    keep_mask = np.ones(len(detections), bool)
    for top_index in sorted(duplicates):
        if not keep_mask[top_index]:
            continue
        min_score = _MIN_RELATIVE_SCORE * detections.scores[top_index]
        members = [top_index]
        # `members` grows during the loop, which follows an object that spans many tiles from part to part.
        for member in members if truncated_mask[top_index] else [top_index]:
            suppressed = [index for index in duplicates[member] if index > top_index and keep_mask[index]]
            keep_mask[suppressed] = False
            members += [index for index in suppressed if detections.scores[index] >= min_score]
        if complete_members := [member for member in members if not truncated_mask[member]]:
            boxes[top_index] = boxes[min(complete_members)]
        else:
            boxes[top_index] = *boxes[members, :2].min(0), *boxes[members, 2:].max(0)
    return replace(detections, boxes=boxes)[keep_mask]

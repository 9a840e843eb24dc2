"""Labels that no fruit can have, found from their geometry alone."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.issues import DatasetIssue
from mmfruit.structures.box_ops import compute_areas, compute_iou

# Two boxes with this IoU mark the same object.
_MIN_SAME_OBJECT_IOU = 0.9
# A box that covers this fraction of its image marks the image, not an object.
_MIN_WHOLE_IMAGE_FRACTION = 0.95
# A box whose short edge is below this many pixels is a stray click or drag.
_MIN_EDGE_LENGTH = 2
# A box whose long edge is this many times its short edge is a sliver.
_MAX_ASPECT_RATIO = 20
# So is one with this ratio, unless the image's border cuts it or its class is elongated, as cucumbers are.
_MAX_INTERIOR_ASPECT_RATIO = 8
# A box of an elongated class may have this many times the median ratio of the class.
_MAX_RELATIVE_ASPECT_RATIO = 4
# A box within this many pixels of the image's border is cut by it.
_BORDER_MARGIN = 2


def find_impossible_labels(dataset: AnnotatedDataset) -> list[DatasetIssue]:
    """Find slivers, boxes over a whole image, and objects with two boxes. Ignored boxes are exempt.

    Args:
        dataset: The dataset.

    Returns:
        A note for each, with its image as `file`, and its `box`.
    """
    entries = [(index, box) for index, record in enumerate(dataset.records) for box in record.boxes if not box.ignored]
    if not entries:
        return []
    image_indices = np.array([index for index, _ in entries])
    labels = [box.label for _, box in entries]
    boxes = np.array([box[1:5] for _, box in entries], np.float64)
    image_sizes = np.array([(record.width, record.height) for record in dataset.records])[image_indices]

    causes = []
    for first, second in _iter_coincident_pairs(boxes, image_indices):
        first_label, second_label = sorted([labels[first], labels[second]])
        if first_label == second_label:
            causes.append((first, f"one object has two boxes of {first_label}"))
        else:
            causes.append((first, f"one box has two classes, {first_label} and {second_label}"))
    sliver_mask = _find_slivers(boxes, np.array(labels), image_sizes)
    causes += [(index, f"a box of {labels[index]} is a sliver") for index in np.flatnonzero(sliver_mask).tolist()]
    whole_indices = np.flatnonzero(compute_areas(boxes) >= _MIN_WHOLE_IMAGE_FRACTION * image_sizes.prod(1)).tolist()
    causes += [(index, f"a box of {labels[index]} covers the whole image") for index in whole_indices]
    return [
        DatasetIssue(dataset.records[image_indices[index]].path, f"{cause}; used as it is", box=entries[index][1][1:5])
        for index, cause in sorted(causes)
    ]


def _iter_coincident_pairs(boxes: np.ndarray, image_indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """Sweep each image from left to right, so that the time is not quadratic in its number of boxes."""
    order = np.lexsort((boxes[:, 0], image_indices))
    max_offsets = (1 - _MIN_SAME_OBJECT_IOU) * (boxes[:, 2] - boxes[:, 0])
    positions = np.arange(len(order))
    for lag in count(1):
        positions = positions[positions + lag < len(order)]
        first = order[positions]
        second = order[positions + lag]
        is_same_image = image_indices[first] == image_indices[second]
        is_near = is_same_image & (boxes[second, 0] - boxes[first, 0] <= max_offsets[first])
        if not is_near.any():
            return
        is_coincident = is_near & (compute_iou(boxes[first], boxes[second]) >= _MIN_SAME_OBJECT_IOU)
        yield from zip(first[is_coincident].tolist(), second[is_coincident].tolist(), strict=True)
        positions = positions[is_near]


def _find_slivers(boxes: np.ndarray, labels: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return (N,) bool, from `boxes` (N, 4), their `labels` (N,) and their images' widths and heights (N, 2)."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    aspect_ratios = sizes.max(1) / sizes.min(1)
    max_ratios = np.empty(len(boxes))
    for label in np.unique(labels):
        class_mask = labels == label
        max_ratios[class_mask] = _MAX_RELATIVE_ASPECT_RATIO * np.median(aspect_ratios[class_mask])
    is_at_border = (boxes[:, :2] <= _BORDER_MARGIN) | (boxes[:, 2:] >= image_sizes - _BORDER_MARGIN)
    # Only a border along the long edge makes a box thin.
    max_ratios[is_at_border[np.arange(len(boxes)), sizes.argmin(1)]] = _MAX_ASPECT_RATIO
    max_ratios = max_ratios.clip(_MAX_INTERIOR_ASPECT_RATIO, _MAX_ASPECT_RATIO)
    return (sizes.min(1) < _MIN_EDGE_LENGTH) | (aspect_ratios >= max_ratios)

"""A second pass at half the input size, for objects that are larger than any that a model was trained on.

An object's size is the square root of its box's area, in pixels of the network's input.
"""

import numpy as np

from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.inputs import Source
from mmfruit.structures.box_ops import compute_areas
from mmfruit.structures.detections import Detections
from mmfruit.structures.nms import run_nms

# The input size of the first pass, over that of the coarse pass.
_SCALE_RATIO = 2
# The coarse pass contributes objects from this fraction of the largest trained size on.
_MIN_SIZE_FRACTION = 1 / 3
# Boxes of the two passes show the same object above this IoU.
_DUPLICATE_IOU_THRESHOLD = 0.5


class CoarsePass:
    """Replaces the oversized boxes of a first pass, which often cover only a part of their object.

    Args:
        detector: The detector of the first pass.
        max_size: The largest object size that it was trained on.
    """

    def __init__(self, detector: Detector, max_size: float) -> None:
        self.input_size = detector.input_size
        self.max_size = max_size
        self.coarse_detector = detector.with_input_size(detector.input_size // _SCALE_RATIO)

    def is_needed(self, candidates: Detections) -> bool:
        """Return whether the first pass's `candidates` are none, or include one above `max_size`."""
        return not len(candidates) or bool((compute_object_sizes(candidates, self.input_size) > self.max_size).any())

    def refine(self, source: Source, detections: Detections, score_threshold: float) -> Detections:
        """Run the coarse pass.

        Args:
            source: The image.
            detections: The result of the first pass.
            score_threshold: The minimum score of a detection.

        Returns:
            The detections of both passes, one per object.
        """
        coarse = self.coarse_detector(source, score_threshold)
        coarse_mask = (
            compute_object_sizes(coarse, self.coarse_detector.input_size) >= _MIN_SIZE_FRACTION * self.max_size
        )
        fine_mask = compute_object_sizes(detections, self.input_size) <= self.max_size
        merged = Detections.concatenate([detections[fine_mask], coarse[coarse_mask]])
        groups = None if self.coarse_detector.class_agnostic_nms else merged.class_ids
        return merged[run_nms(merged.boxes, merged.scores, _DUPLICATE_IOU_THRESHOLD, groups=groups)]


def compute_object_sizes(detections: Detections, input_size: int, window_edge: float | None = None) -> np.ndarray:
    """Return the sizes (N,) of `detections` when `window_edge` pixels, by default the image, become `input_size`."""
    window_edge = window_edge or max(detections.width, detections.height)
    return np.sqrt(compute_areas(detections.boxes).clip(1)) * input_size / window_edge

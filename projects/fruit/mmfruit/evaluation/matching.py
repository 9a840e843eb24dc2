"""Matching detections to ground truth by COCO's rules."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmfruit.structures.annotations import ImageRecord
from mmfruit.structures.box_ops import compute_areas, compute_intersections, compute_iou
from mmfruit.structures.detections import Detections

# The thresholds that COCO's AP averages over.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# The match of a false positive.
NO_MATCH = -1
# The match of a detection on an ignored ground-truth box.
IGNORED = -2


def compute_iou_matrix(
    pred_bboxes: np.ndarray, gt_bboxes: np.ndarray, crowd_mask: np.ndarray | bool = False
) -> np.ndarray:
    """Compute the IoU of every pair of boxes.

    Args:
        pred_bboxes: xyxy boxes of shape (D, 4).
        gt_bboxes: xyxy boxes of shape (G, 4).
        crowd_mask: Which of `gt_bboxes` are crowds, of shape (G,).

    Returns:
        The IoUs, of shape (D, G). Against a crowd, the value is the fraction of the detection that lies inside it.
    """
    pred_bboxes = pred_bboxes[:, None].astype(np.float64)
    gt_bboxes = gt_bboxes.astype(np.float64)
    ious = compute_iou(pred_bboxes, gt_bboxes)
    if not np.any(crowd_mask):
        return ious
    inside_fractions = compute_intersections(pred_bboxes, gt_bboxes) / compute_areas(pred_bboxes).clip(1e-9)
    return np.where(crowd_mask, inside_fractions, ious)


def match_detections(
    ious: np.ndarray, ignore_mask: np.ndarray, crowd_mask: np.ndarray, iou_thresholds: np.ndarray
) -> np.ndarray:
    """Match detections greedily, in descending order of score.

    Args:
        ious: Of shape (D, G).
        ignore_mask: Which ground-truth boxes are ignored, of shape (G,).
        crowd_mask: Which can match any number of detections, of shape (G,).
        iou_thresholds: In ascending order, of shape (T,).

    Returns:
        The index of each detection's ground-truth box, `NO_MATCH` or `IGNORED`, of shape (T, D).
    """
    num_detections, num_gts = ious.shape
    matches = np.full((len(iou_thresholds), num_detections), NO_MATCH, np.int32)
    available_mask = np.ones((len(iou_thresholds), num_gts), bool)
    for detection_index in np.flatnonzero((ious >= iou_thresholds[0]).any(1)):
        candidate_mask = available_mask & (ious[detection_index] >= iou_thresholds[:, None])
        # A valid box has priority over any ignored one.
        priorities = np.where(candidate_mask, ious[detection_index] + ~ignore_mask, 0)
        threshold_indices = np.flatnonzero(candidate_mask.any(1))
        gt_indices = priorities.argmax(1)[threshold_indices]
        matches[threshold_indices, detection_index] = np.where(ignore_mask[gt_indices], IGNORED, gt_indices)
        available_mask[threshold_indices, gt_indices] = crowd_mask[gt_indices]
    return matches


@dataclass(frozen=True, eq=False)
class ImageEvaluation:
    """One image's ground truth and detections.

    Args:
        record: The annotated image.
        detections: Its detections, in descending order of score.
    """

    record: ImageRecord
    detections: Detections

    @cached_property
    def gt_labels(self) -> np.ndarray:
        """The class id of each ground-truth box, of shape (G,)."""
        return self.record.get_labels(self.detections.classes)

    @cached_property
    def valid_mask(self) -> np.ndarray:
        """Which ground-truth boxes are not ignored, of shape (G,)."""
        return ~self.record.get_ignore_flags()

    @cached_property
    def matches(self) -> np.ndarray:
        """The result of `match_detections` within each class, at `IOU_THRESHOLDS`, of shape (T, D)."""
        same_class_mask = self.detections.class_ids[:, None] == self.gt_labels
        return self._match_pairs(same_class_mask, IOU_THRESHOLDS)

    def match_across_classes(self, score_threshold: float) -> np.ndarray:
        """Match at IoU 0.5, first within each class, and then the remaining boxes regardless of class.

        Args:
            score_threshold: The minimum score of a detection.

        Returns:
            For each detection that reaches it, the index of its ground-truth box, `NO_MATCH` or `IGNORED`.
        """
        same_class_matches = self.matches[0, self.detections.scores >= score_threshold]
        unmatched_mask = same_class_matches == NO_MATCH
        remaining_mask = np.zeros((len(self.detections), len(self.gt_labels)), bool)
        remaining_mask[np.ix_(np.flatnonzero(unmatched_mask), self.find_false_negatives(same_class_matches))] = True
        remaining_matches = self._match_pairs(remaining_mask, IOU_THRESHOLDS[:1])[0, : len(same_class_matches)]
        return np.where(unmatched_mask, remaining_matches, same_class_matches)

    def find_false_negatives(self, matches: np.ndarray) -> np.ndarray:
        """Return the indices of the valid ground-truth boxes that are not in `matches`."""
        return np.setdiff1d(np.flatnonzero(self.valid_mask), matches)

    def _match_pairs(self, allowed_mask: np.ndarray, iou_thresholds: np.ndarray) -> np.ndarray:
        """`allowed_mask` (D, G) says which pairs may match."""
        crowd_mask = np.array([box.crowd for box in self.record.boxes], bool)
        ious = compute_iou_matrix(self.detections.boxes, self.record.get_xyxy(), crowd_mask)
        return match_detections(ious * allowed_mask, ~self.valid_mask, crowd_mask, iou_thresholds)

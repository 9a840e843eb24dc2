"""Average precision, and the score threshold with the best F1."""

from collections.abc import Sequence

import numpy as np

from mmfruit.evaluation.matching import IGNORED, IOU_THRESHOLDS, ImageEvaluation

# The recall values at which COCO samples precision.
RECALLS = np.linspace(0, 1, 101)
# The score threshold when there is no true positive to select one with.
UNTUNED_THRESHOLD = 0.5


class RankedDetections:
    """Every detection of a set of images, in descending order of score, with no limit per image.

    Args:
        evaluations: The images' ground truth and detections.

    Attributes:
        scores: Of shape (D,).
        class_ids: Of shape (D,).
        image_indices: The index in `evaluations` of each detection's image, of shape (D,).
        matches: As `ImageEvaluation.matches`, of shape (T, D).
        gt_counts: The number of ground-truth boxes of each class that are not ignored, of shape (K,).
    """

    def __init__(self, evaluations: Sequence[ImageEvaluation]) -> None:
        scores = np.concatenate([evaluation.detections.scores for evaluation in evaluations])
        class_ids = np.concatenate([evaluation.detections.class_ids for evaluation in evaluations])
        detection_counts = [len(evaluation.detections) for evaluation in evaluations]
        image_indices = np.repeat(np.arange(len(evaluations)), detection_counts)
        matches = np.concatenate([evaluation.matches for evaluation in evaluations], 1)
        gt_labels = np.concatenate([evaluation.gt_labels[evaluation.valid_mask] for evaluation in evaluations])

        order = np.argsort(-scores, kind="stable")
        self.scores = scores[order]
        self.class_ids = class_ids[order]
        self.image_indices = image_indices[order]
        self.matches = matches[:, order]
        self.gt_counts = np.bincount(gt_labels, minlength=len(evaluations[0].detections.classes))

    def compute_curves(self) -> dict[int, np.ndarray]:
        """Compute COCO's interpolated precision-recall curves.

        Returns:
            For the id of each class that has ground truth, the precision at `RECALLS`, of shape (T, 101).
        """
        return {class_id: self._compute_class_curves(class_id) for class_id in np.flatnonzero(self.gt_counts).tolist()}

    def _compute_class_curves(self, class_id: int) -> np.ndarray:
        curves = np.zeros((len(IOU_THRESHOLDS), len(RECALLS)))
        num_gts = self.gt_counts[[class_id]]
        for threshold_index, matches in enumerate(self.matches[:, self.class_ids == class_id]):
            true_positive_mask = matches[matches != IGNORED] >= 0
            cumulative_true_positives = np.cumsum(true_positive_mask)[None]
            cumulative_detections = np.arange(1, len(true_positive_mask) + 1)
            curves[threshold_index] = interpolate_precision(cumulative_true_positives, cumulative_detections, num_gts)
        return curves

    def find_best_threshold(self) -> float:
        """Return the score threshold with the best F1 at IoU 0.5, halfway between two consecutive scores."""
        valid_mask = self.matches[0] != IGNORED
        cumulative_true_positives = np.cumsum(self.matches[0, valid_mask] >= 0)
        if not cumulative_true_positives.any():
            return UNTUNED_THRESHOLD
        cumulative_detections = np.arange(1, len(cumulative_true_positives) + 1)
        f1_scores = 2 * cumulative_true_positives / (cumulative_detections + self.gt_counts.sum())
        scores = np.pad(self.scores[valid_mask], (0, 1))
        # No threshold separates equal scores.
        separable_mask = scores[:-1] > scores[1:]
        last_kept_index = int(np.where(separable_mask, f1_scores, 0).argmax())
        return float(scores[last_kept_index : last_kept_index + 2].mean())


def interpolate_precision(
    cumulative_true_positives: np.ndarray, cumulative_detections: np.ndarray, num_gts: np.ndarray
) -> np.ndarray:
    """Sample the precision envelope of R rankings of detections.

    Args:
        cumulative_true_positives: The number of true positives up to each rank, of shape (R, D).
        cumulative_detections: The number of detections up to each rank, broadcastable to (R, D).
        num_gts: The number of ground-truth boxes, of shape (R,).

    Returns:
        The highest precision at or beyond each of `RECALLS`, of shape (R, 101).
    """
    precisions = cumulative_true_positives / np.maximum(cumulative_detections, 1)
    recalls = cumulative_true_positives / num_gts[:, None].astype(np.float64)
    # The appended zero is the precision at a recall that is never reached.
    precisions = np.pad(precisions, ((0, 0), (0, 1)))
    envelope = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    sample_indices = np.array([np.searchsorted(row, RECALLS) for row in recalls])
    return np.take_along_axis(envelope, sample_indices, 1)


def compute_average_precision(curves: Sequence[np.ndarray]) -> dict[str, float]:
    """Average precision-recall curves over classes.

    Args:
        curves: For each class, its curves of shape (T, 101).

    Returns:
        `ap50` and `ap`, which are zero if `curves` is empty.
    """
    if not curves:
        return {"ap50": 0.0, "ap": 0.0}
    precisions = np.array(curves)
    return {"ap50": float(precisions[:, 0].mean()), "ap": float(precisions.mean())}

"""The accuracy metrics that `test` reports, as built-in types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmfruit.evaluation.average_precision import RankedDetections, compute_average_precision
from mmfruit.evaluation.count_metrics import compare_box_counts, compute_count_metrics
from mmfruit.evaluation.matching import NO_MATCH, ImageEvaluation
from mmfruit.structures.box_ops import compute_areas, compute_intersections

# The numerator and denominator of each ratio metric, by name.
type RatioCounts = dict[str, tuple[int, int]]

# Object sizes are measured with the image's long edge scaled to this, so that they are independent of resolution.
_REFERENCE_LONG_EDGE = 640
# COCO's lower bound on the square root of a medium object's area.
_MIN_MEDIUM_SIZE = 32
# The same for a large object.
_MIN_LARGE_SIZE = 96
# Two objects overlap when their intersection is at least this fraction of the smaller box.
_MIN_OVERLAP_FRACTION = 0.1
# The subsets of the ground truth that have a recall of their own.
_OBJECT_KINDS = ("small", "medium", "large", "overlapping", "apart")
# The index of the background's row and column in a confusion matrix.
_BACKGROUND = -1


def compute_metrics(evaluations: Sequence[ImageEvaluation], score_threshold: float) -> dict[str, Any]:
    """Compute every accuracy metric.

    Args:
        evaluations: The ground truth and detections of at least one image.
        score_threshold: The threshold for all metrics but AP, which are also taken at IoU 0.5.

    Returns:
        The metrics, under the keys of `mmfruit test --json`. A ratio whose denominator is zero is None.
    """
    curves = RankedDetections(evaluations).compute_curves()
    ratio_counts = compute_ratio_counts(evaluations, score_threshold)

    class_metrics = {}
    for class_id, class_name in enumerate(evaluations[0].detections.classes):
        has_gts = class_id in curves
        average_precision = compute_average_precision([curves[class_id]]) if has_gts else {"ap50": None, "ap": None}
        class_metrics[class_name] = average_precision | _compute_precision_recall(ratio_counts, f".{class_name}")

    recall_by_kind = {}
    for kind in _OBJECT_KINDS:
        num_true_positives, num_gts = ratio_counts[f"recall_{kind}"]
        recall_by_kind[kind] = {"recall": compute_ratio(num_true_positives, num_gts), "boxes": num_gts}

    return {
        "images": len(evaluations),
        **compute_average_precision(list(curves.values())),
        **_compute_precision_recall(ratio_counts, ""),
        "accuracy": compute_ratio(*ratio_counts["accuracy"]),
        "score_threshold": score_threshold,
        "classes": class_metrics,
        "recall_by_kind": recall_by_kind,
        "confusion": _compute_confusion_matrix(evaluations, score_threshold).tolist(),
        "count": compute_count_metrics(compare_box_counts(evaluations, score_threshold)),
    }


def _compute_precision_recall(ratio_counts: RatioCounts, name_suffix: str) -> dict[str, Any]:
    metrics = {name: compute_ratio(*ratio_counts[name + name_suffix]) for name in ("precision", "recall", "f1")}
    _, num_gts = ratio_counts[f"recall{name_suffix}"]
    return metrics | {"boxes": num_gts}


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return `numerator / denominator`, or None if `denominator` is zero."""
    return float(numerator / denominator) if denominator else None


def compute_ratio_counts(evaluations: Sequence[ImageEvaluation], score_threshold: float) -> RatioCounts:
    """Count the terms of each metric that is a ratio.

    Args:
        evaluations: The ground truth and detections of at least one image.
        score_threshold: The minimum score of a detection.

    Returns:
        The numerator and denominator by name: `accuracy`, `recall_KIND`, and `precision`, `recall` and `f1`, each
        also as `NAME.CLASS`.
    """
    confusion = _compute_confusion_matrix(evaluations, score_threshold)
    true_positive_counts = confusion.diagonal()[:_BACKGROUND]
    detection_counts = confusion.sum(0)[:_BACKGROUND]
    gt_counts = confusion.sum(1)[:_BACKGROUND]
    num_matches = confusion[:_BACKGROUND, :_BACKGROUND].sum()

    counts = {"accuracy": (true_positive_counts.sum(), num_matches)}
    counts |= _count_recall_by_kind(evaluations, score_threshold)
    counts |= _get_precision_recall_terms("", true_positive_counts.sum(), detection_counts.sum(), gt_counts.sum())
    for class_id, class_name in enumerate(evaluations[0].detections.classes):
        counts |= _get_precision_recall_terms(
            f".{class_name}", true_positive_counts[class_id], detection_counts[class_id], gt_counts[class_id]
        )
    return {name: (int(numerator), int(denominator)) for name, (numerator, denominator) in counts.items()}


def _get_precision_recall_terms(
    name_suffix: str, num_true_positives: int, num_detections: int, num_gts: int
) -> RatioCounts:
    return {
        f"precision{name_suffix}": (num_true_positives, num_detections),
        f"recall{name_suffix}": (num_true_positives, num_gts),
        f"f1{name_suffix}": (2 * num_true_positives, num_detections + num_gts),
    }


def _compute_confusion_matrix(evaluations: Sequence[ImageEvaluation], score_threshold: float) -> np.ndarray:
    """Return counts of shape (K + 1, K + 1): rows are ground truth, columns predictions, and the last background."""
    size = len(evaluations[0].detections.classes) + 1
    confusion = np.zeros((size, size), int)
    for evaluation in evaluations:
        matches = evaluation.match_across_classes(score_threshold)
        pred_labels = evaluation.detections.class_ids[: len(matches)]
        matched_mask = matches >= 0
        matched_gt_labels = evaluation.gt_labels[matches[matched_mask]]
        false_negative_labels = evaluation.gt_labels[evaluation.find_false_negatives(matches)]
        np.add.at(confusion, (matched_gt_labels, pred_labels[matched_mask]), 1)
        np.add.at(confusion, (_BACKGROUND, pred_labels[matches == NO_MATCH]), 1)
        np.add.at(confusion, (false_negative_labels, _BACKGROUND), 1)
    return confusion


def _count_recall_by_kind(evaluations: Sequence[ImageEvaluation], score_threshold: float) -> RatioCounts:
    valid_mask = np.concatenate([evaluation.valid_mask for evaluation in evaluations])
    detected_mask = np.concatenate([_compute_detected_mask(evaluation, score_threshold) for evaluation in evaluations])
    sizes = np.concatenate([_compute_object_sizes(evaluation) for evaluation in evaluations])
    overlapping_mask = np.concatenate([_compute_overlapping_mask(evaluation) for evaluation in evaluations])
    kind_masks = {
        "small": sizes < _MIN_MEDIUM_SIZE,
        "medium": (sizes >= _MIN_MEDIUM_SIZE) & (sizes < _MIN_LARGE_SIZE),
        "large": sizes >= _MIN_LARGE_SIZE,
        "overlapping": overlapping_mask,
        "apart": ~overlapping_mask,
    }
    counts = {}
    for kind in _OBJECT_KINDS:
        gt_mask = kind_masks[kind] & valid_mask
        counts[f"recall_{kind}"] = (detected_mask[gt_mask].sum(), gt_mask.sum())
    return counts


def _compute_detected_mask(evaluation: ImageEvaluation, score_threshold: float) -> np.ndarray:
    """Return which ground-truth boxes match a detection of their class at IoU 0.5, of shape (G,)."""
    matches = evaluation.matches[0, evaluation.detections.scores >= score_threshold]
    return np.isin(np.arange(len(evaluation.gt_labels)), matches)


def _compute_object_sizes(evaluation: ImageEvaluation) -> np.ndarray:
    """Return the square root of each ground-truth box's area at the reference scale, of shape (G,)."""
    record = evaluation.record
    return np.sqrt(compute_areas(record.get_xyxy())) * _REFERENCE_LONG_EDGE / max(record.width, record.height)


def _compute_overlapping_mask(evaluation: ImageEvaluation) -> np.ndarray:
    """Return which ground-truth boxes overlap another, of shape (G,)."""
    gt_bboxes = evaluation.record.get_xyxy()
    areas = compute_areas(gt_bboxes)
    overlap_fractions = compute_intersections(gt_bboxes[:, None], gt_bboxes) / np.minimum.outer(areas, areas)
    np.fill_diagonal(overlap_fractions, 0)
    return (overlap_fractions >= _MIN_OVERLAP_FRACTION).any(1)

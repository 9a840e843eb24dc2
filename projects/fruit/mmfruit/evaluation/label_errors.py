"""Ranking suspected label errors by how strongly a detector disagrees with the labels.

The detector may have been trained on these labels. It fits the many correct ones long before the few wrong ones, but
the wrong ones lower its scores. So a class is judged by the ratio of two scores of one box, and a missing box by its
scores relative to those of the labelled objects. Each kind of evidence is a log-odds, so that all kinds rank together.
The coefficients were chosen on errors planted in the training splits of a strawberry and a tomato dataset.
"""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.merging import ANY_FRUIT_CLASS
from mmfruit.errors import InputError
from mmfruit.evaluation.matching import compute_iou_matrix
from mmfruit.runtime.base_detector import Detector
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.detections import Detections
from mmfruit.structures.nms import run_nms
from mmfruit.utils.progress import create_progress_bar

# Suspects with a lower score are not listed.
_MIN_SUSPECT_SCORE = 0.001
# Detections are used down to this fraction of the detector's score threshold.
_MIN_SCORE_FRACTION = 0.4
# A label and a detection with this IoU are the same object.
_MIN_MATCH_IOU = 0.5
# So are a label and a detection that have no such match, from this IoU.
_MIN_LOOSE_IOU = 0.2
# The lowest score whose logarithm is taken.
_EPSILON = 1e-3

# A missing box: the log-odds for each unit of the logarithm of its objectness relative to the reference.
_MISSING_SLOPE = 10.0
# The log-odds at the reference objectness, where half of the detections have a label.
_MISSING_BIAS = -1.5
# The reference objectness is one of these multiples of the detector's score threshold.
_REFERENCE_FACTORS = np.geomspace(0.7, 3, 60)
# Subtracted for a detection that lies wholly in a label, or covers one: it may be a part of a fruit, or a cluster.
_OVERLAP_PENALTY = 2.0
# A wrong class: the log-odds for each unit of the logarithm of the ratio of the two classes' scores.
_CLASS_SLOPE = 4.0
# The log-odds where the two classes have the same score.
_CLASS_BIAS = -3.0
# A loose box: the log-odds for each unit of IoU below `_EVEN_ODDS_IOU`.
_LOOSE_SLOPE = 12.0
# The IoU at which a label is as likely to be loose as not.
_EVEN_ODDS_IOU = 0.45


class SuspectKind(StrEnum):
    """The `kind` values of `data check --json`."""

    MISSING_BOX = "missing_box"
    WRONG_CLASS = "wrong_class"
    LOOSE_BOX = "loose_box"


class Suspect(NamedTuple):
    """A suspected label error.

    Args:
        record: Its image.
        kind: What seems to be wrong.
        score: From 0 to 1, higher for a likelier error.
        gt_box: The label, or None for a missing box.
        suggested_box: The detector's box and class.
    """

    record: ImageRecord
    kind: SuspectKind
    score: float
    gt_box: Box | None
    suggested_box: Box

    @property
    def box(self) -> Box:
        """The box to look at: the label, or the detection where there is none."""
        return self.gt_box or self.suggested_box


def rank_suspects(detector: Detector, dataset: AnnotatedDataset) -> list[Suspect]:
    """Compare the labels of every image, in any split, with its detections.

    Args:
        detector: A detector with at least one class of `dataset`, or with only the class `fruit`.
        dataset: The dataset.

    Returns:
        At most one suspect for each label and for each detection without a label, by descending score.
    """
    labels = list(dataset.count_boxes_by_class())
    if labels and detector.classes != (ANY_FRUIT_CLASS,) and set(labels).isdisjoint(detector.classes):
        cause = f"has the classes {labels}, but --weights has {list(detector.classes)}; `fruit` suits any classes"
        raise InputError(dataset.root, cause)
    results = detector.stream([record.path for record in dataset.records], _MIN_SCORE_FRACTION * detector.score)
    all_detections = []
    for result in create_progress_bar(results, total=len(dataset.records), desc="detect", unit="image"):
        if isinstance(result, InputError):
            raise result
        all_detections.append(result)
    return find_suspects(dataset.records, all_detections, detector.score)


def find_suspects(
    records: Sequence[ImageRecord], all_detections: Sequence[Detections], score_threshold: float
) -> list[Suspect]:
    """Compare labels with detections.

    Args:
        records: The images.
        all_detections: The detections of each, down to a score well below `score_threshold`.
        score_threshold: The detector's own threshold.

    Returns:
        The suspects, by descending score.
    """
    # A detector with NMS per class gives one object a box for each class.
    images = [
        (record, detections[run_nms(detections.boxes, detections.scores, _MIN_MATCH_IOU)])
        for record, detections in zip(records, all_detections, strict=True)
    ]
    reference_objectness = _fit_reference_objectness(images, max(score_threshold, _EPSILON))
    suspects = [suspect for image in images for suspect in _find_image_suspects(*image, reference_objectness)]
    return sorted(suspects, key=lambda suspect: -suspect.score)


def _compute_objectness(detections: Detections) -> np.ndarray:
    """Return (D,), the sum of the class scores: a fruit between two stages of ripeness has a low score for each."""
    return detections.class_scores.sum(1).clip(_EPSILON)


def _fit_reference_objectness(images: Sequence[tuple[ImageRecord, Detections]], score_threshold: float) -> float:
    """Return the objectness at which half of the detections have a label, by logistic regression with a fixed slope."""
    objectness = np.concatenate([np.zeros(0), *(_compute_objectness(detections) for _, detections in images)])
    num_labeled = sum(
        (compute_iou_matrix(detections.boxes, record.get_xyxy()) >= _MIN_MATCH_IOU).any(0).sum()
        for record, detections in images
    )
    if not num_labeled:
        return score_threshold
    references = score_threshold * _REFERENCE_FACTORS
    expected_counts = np.array(
        [(1 / (1 + (reference / objectness) ** _MISSING_SLOPE)).sum() for reference in references]
    )
    return float(references[np.abs(expected_counts - num_labeled).argmin()])


def _find_image_suspects(record: ImageRecord, detections: Detections, reference_objectness: float) -> list[Suspect]:
    suggested_boxes = [Box(label, x0, y0, x1, y1) for label, _, (x0, y0, x1, y1) in detections]
    relative_objectness = _compute_objectness(detections) / reference_objectness
    missing_odds = _MISSING_SLOPE * np.log(relative_objectness) + _MISSING_BIAS
    gt_bboxes = record.get_xyxy()
    ious = compute_iou_matrix(detections.boxes, gt_bboxes)
    matches = dict(_iter_matches(ious, detections.scores))
    overlaps = _compute_max_overlaps(detections.boxes, gt_bboxes)
    ignored_overlaps = _compute_max_overlaps(detections.boxes, gt_bboxes[record.get_ignore_flags()])

    suspects = []
    for index, suggested_box in enumerate(suggested_boxes):
        if index not in matches:
            if ignored_overlaps[index] < _MIN_MATCH_IOU:
                score = _to_probability(missing_odds[index] - _OVERLAP_PENALTY * overlaps[index] ** 2)
                suspects.append(Suspect(record, SuspectKind.MISSING_BOX, score, None, suggested_box))
        elif not (gt_box := record.boxes[matches[index]]).ignored:
            loose_odds = _LOOSE_SLOPE * (_EVEN_ODDS_IOU - ious[index, matches[index]])
            class_odds, other_label = _compare_classes(detections, index, gt_box.label)
            # A low-score detection is weak evidence against a label.
            reliability = min(1.0, float(relative_objectness[index]))
            score = reliability * _to_probability(max(class_odds, loose_odds))
            if class_odds > loose_odds:
                other_box = suggested_box._replace(label=other_label)
                suspects.append(Suspect(record, SuspectKind.WRONG_CLASS, score, gt_box, other_box))
            else:
                tight_box = suggested_box._replace(label=gt_box.label)
                suspects.append(Suspect(record, SuspectKind.LOOSE_BOX, score, gt_box, tight_box))
    return [suspect for suspect in suspects if suspect.score >= _MIN_SUSPECT_SCORE]


def _iter_matches(ious: np.ndarray, scores: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pair detections with labels regardless of class, given their `ious` (D, G) and the detections' `scores` (D,).

    The IoU comes first, unlike in AP, so that an unlabelled fruit does not take the label of its neighbor.
    """
    pairs = np.argwhere(ious >= _MIN_LOOSE_IOU)
    priorities = (ious**2 * scores[:, None])[pairs[:, 0], pairs[:, 1]]
    used_detections: set[int] = set()
    used_labels: set[int] = set()
    for detection_index, gt_index in pairs[np.argsort(-priorities, kind="stable")].tolist():
        if detection_index not in used_detections and gt_index not in used_labels:
            used_detections.add(detection_index)
            used_labels.add(gt_index)
            yield detection_index, gt_index


def _compute_max_overlaps(pred_bboxes: np.ndarray, gt_bboxes: np.ndarray) -> np.ndarray:
    """Return (D,), each detection's largest intersection with a label, as a fraction of the smaller of the two."""
    inside_fractions = compute_iou_matrix(pred_bboxes, gt_bboxes, crowd_mask=True)
    covered_fractions = compute_iou_matrix(gt_bboxes, pred_bboxes, crowd_mask=True).T
    return np.maximum(inside_fractions, covered_fractions).max(1, initial=0)


def _compare_classes(detections: Detections, index: int, gt_label: str) -> tuple[float, str]:
    """Return the log-odds that detection `index` has another class than `gt_label`, and the likeliest such class."""
    classes = detections.classes
    if gt_label not in classes or len(classes) == 1:
        return -np.inf, gt_label
    class_scores = detections.class_scores[index]
    if np.count_nonzero(class_scores) == 1:
        # An older export gives only the best class's score. The higher that is, the lower the others are.
        score = detections.scores[index]
        class_scores = class_scores.clip(min(score, 1 - score) / 2)
    log_scores = np.log(class_scores.clip(_EPSILON))
    gt_class_id = classes.index(gt_label)
    log_ratios = log_scores - log_scores[gt_class_id]
    log_ratios[gt_class_id] = -np.inf
    return _CLASS_SLOPE * float(log_ratios.max()) + _CLASS_BIAS, classes[log_ratios.argmax()]


def _to_probability(log_odds: float) -> float:
    return float(1 / (1 + np.exp(-log_odds)))

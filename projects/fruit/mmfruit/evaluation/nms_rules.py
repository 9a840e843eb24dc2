"""AP under both NMS rules: one box per fruit, and per class, under which a fruit may carry a second label."""

from collections.abc import Callable, Sequence

import numpy as np

from mmfruit.evaluation.average_precision import RankedDetections, compute_average_precision
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.runtime.base_detector import MIN_EVALUATION_SCORE
from mmfruit.structures.detections import Detections
from mmfruit.structures.nms import run_nms

CLASS_AGNOSTIC_RULE = "one box per fruit"
PER_CLASS_RULE = "per class"
# The IoU above which a box suppresses one of another class, where the detector's own NMS is per class.
_CROSS_CLASS_IOU_THRESHOLD = 0.5


def compute_ap_by_nms(
    evaluations: Sequence[ImageEvaluation], class_agnostic_nms: bool
) -> dict[str, dict[str, float] | None]:
    """Compute AP under the detector's own NMS rule, and under the other.

    Args:
        evaluations: The ground truth and detections of at least one image.
        class_agnostic_nms: Whether the detector's rule is one box per fruit.

    Returns:
        `ap50` and `ap` by rule. The per-class rule's are None if the detections lack the scores of other classes.
    """
    own_ap = _compute_ap(evaluations)
    if len(evaluations[0].detections.classes) == 1:
        return {CLASS_AGNOSTIC_RULE: own_ap, PER_CLASS_RULE: own_ap}
    if not class_agnostic_nms:
        return {CLASS_AGNOSTIC_RULE: _compute_converted_ap(evaluations, _keep_one_class), PER_CLASS_RULE: own_ap}
    has_class_scores = any(
        np.count_nonzero(evaluation.detections.class_scores) > len(evaluation.detections) for evaluation in evaluations
    )
    per_class_ap = _compute_converted_ap(evaluations, _expand_classes) if has_class_scores else None
    return {CLASS_AGNOSTIC_RULE: own_ap, PER_CLASS_RULE: per_class_ap}


def _compute_ap(evaluations: Sequence[ImageEvaluation]) -> dict[str, float]:
    return compute_average_precision(list(RankedDetections(evaluations).compute_curves().values()))


def _compute_converted_ap(
    evaluations: Sequence[ImageEvaluation], convert: Callable[[Detections], Detections]
) -> dict[str, float]:
    return _compute_ap(
        [ImageEvaluation(evaluation.record, convert(evaluation.detections)) for evaluation in evaluations]
    )


def _expand_classes(detections: Detections) -> Detections:
    return detections.expand_classes(MIN_EVALUATION_SCORE)


def _keep_one_class(detections: Detections) -> Detections:
    return detections[run_nms(detections.boxes, detections.scores, _CROSS_CLASS_IOU_THRESHOLD)]

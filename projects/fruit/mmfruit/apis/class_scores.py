"""Recovering every class's score at the boxes of MMDetection's heads, which keep only the score of each box's label.

B images, P priors, K classes, N detections.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.models import AnchorFreeHead, AnchorHead, BBoxHead, YOLOV3Head, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor

from mmfruit.models.utils import flatten_predictions
from mmfruit.structures.detections import Detections

# The relative difference that rounding can cause between two computations of one score.
_SCORE_TOLERANCE = 1e-5


def compute_prior_scores(head: Any, outputs: Sequence[Any], batch_size: int) -> Tensor | None:
    """Compute the scores from which a head selects its detections.

    Args:
        head: A dense head, or the box head of an RoI head.
        outputs: What its `forward` returned.
        batch_size: The number of images, B.

    Returns:
        The scores (B, P, K), or None if `head` has an output layout of its own.
    """
    predict_function = getattr(type(head), "predict_by_feat", None)
    if predict_function is BBoxHead.predict_by_feat and outputs[0].shape[1] == head.num_classes + 1:
        # The proposals of all images are concatenated. The last class is the background.
        return outputs[0].softmax(-1)[:, :-1].expand(batch_size, -1, -1)
    if predict_function is YOLOV3Head.predict_by_feat:
        preds = flatten_predictions(outputs[0], head.num_attrib)
        return preds[..., 5:].sigmoid() * preds[..., 4:5].sigmoid()
    has_standard_outputs = predict_function in {BaseDenseHead.predict_by_feat, YOLOXHead.predict_by_feat}
    if not (has_standard_outputs and isinstance(head, AnchorHead | AnchorFreeHead | YOLOXHead)):
        return None
    logits = flatten_predictions(outputs[0], head.cls_out_channels)
    scores = logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(-1)[..., :-1]
    # A third output is the objectness or the centerness.
    return scores * flatten_predictions(outputs[2], 1).sigmoid() if len(outputs) == 3 else scores


def look_up_class_scores(detections: Detections, prior_scores: Tensor) -> np.ndarray:
    """Identify the prior of each detection by its score, since the heads do not return the prior's index.

    Args:
        detections: The detections of one image.
        prior_scores: That image's (P, K) scores from `compute_prior_scores`.

    Returns:
        The scores (N, K) of those priors. A detection whose score no prior has, as after soft NMS, keeps its row of
        `detections.class_scores`.
    """
    class_scores = detections.class_scores.copy()
    all_scores = prior_scores.float().numpy(force=True)
    for class_id in np.unique(detections.class_ids):
        indices = np.flatnonzero(detections.class_ids == class_id)
        scores = detections.scores[indices]
        rows = all_scores[all_scores[:, class_id] >= scores.min() * (1 - _SCORE_TOLERANCE)]
        if len(rows):
            rows = rows[_find_nearest_indices(rows[:, class_id], scores)]
            is_matched = np.isclose(rows[:, class_id], scores, rtol=_SCORE_TOLERANCE, atol=0)
            class_scores[indices[is_matched]] = rows[is_matched]
            class_scores[indices, class_id] = scores
    return class_scores


def _find_nearest_indices(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the element of `values` that is nearest to each of `queries`."""
    order = np.argsort(values)
    # In float32, the midpoint of two adjacent numbers would round to one of them.
    sorted_values = values[order].astype(np.float64)
    midpoints = (sorted_values[:-1] + sorted_values[1:]) / 2
    return order[np.searchsorted(midpoints, queries)]

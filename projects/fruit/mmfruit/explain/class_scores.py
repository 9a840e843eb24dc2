"""The class scores of every prior, with gradients. MMDetection's `predict` detaches them."""

from typing import Any

from torch import Tensor

from mmfruit.apis.class_scores import compute_prior_scores
from mmfruit.apis.inference import TorchDetector, get_final_head
from mmfruit.errors import InputError
from mmfruit.explain.layers import Batch, map_tensors
from mmfruit.models.dense_heads.flat_head import FlatHead

# Divides the head's outputs, because a confident score rounds to 1 in float32 and then has no gradient.
_TEMPERATURE = 4
# Keeps the logit of a float32 score finite.
_LOGIT_EPSILON = 1e-7


def compute_scores_and_logits(detector: TorchDetector, batch: Batch) -> tuple[Tensor, Tensor]:
    """Run a model up to the scores that NMS selects from.

    Args:
        detector: The model.
        batch: One image, from `prepare_batch`.

    Returns:
        The scores (P, K) of P priors or proposals and K classes, and their logits (P, K) at `_TEMPERATURE`.
    """
    outputs = detector.model(**batch, mode="tensor")
    scores = _compute_scores(detector, outputs)
    softened_scores = _compute_scores(detector, map_tensors(lambda output: output / _TEMPERATURE, outputs))
    return scores.detach(), softened_scores.logit(_LOGIT_EPSILON)


def _compute_scores(detector: TorchDetector, outputs: Any) -> Tensor:
    head = get_final_head(detector.model)
    scores: Tensor | None
    if isinstance(head, FlatHead):
        preds, _ = head.flatten(*outputs)
        scores = head.compute_scores(preds)
    elif hasattr(head, "bbox_head"):
        scores = compute_prior_scores(head.bbox_head, outputs[0], batch_size=1)
    else:
        scores = compute_prior_scores(head, outputs, batch_size=1)
    if scores is None:
        cause = f"Grad-CAM cannot read the class scores of {type(head).__name__}; try --method features"
        raise InputError(detector.source, cause)
    return scores[0]

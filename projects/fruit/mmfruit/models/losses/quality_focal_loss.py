"""Quality focal loss with class balancing."""

import torch.nn.functional as F
from mmdet.models.losses import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class BalancedQualityFocalLoss(nn.Module):
    """Quality focal loss with `alpha`, in YOLOv5's form. MMDetection's `QualityFocalLoss`, Li et al.'s, has none.

    Args:
        alpha: The weight at a target of 1. It is `1 - alpha` at a target of 0, and linear in between.
        gamma: The exponent of the absolute error that modulates the cross-entropy.
        use_sigmoid: Must be True. MMDetection's heads read it from the config.
        loss_weight: The factor by which the loss is multiplied.
    """

    use_sigmoid = True

    def __init__(
        self, alpha: float = 0.25, gamma: float = 1.5, use_sigmoid: bool = True, loss_weight: float = 1.0
    ) -> None:
        super().__init__()
        if not use_sigmoid:
            raise ValueError(f"use_sigmoid must be True for quality focal loss, got {use_sigmoid!r}")
        self.alpha = alpha
        self.gamma = gamma
        self.loss_weight = loss_weight

    def forward(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """Compute the loss, summed over the classes.

        Args:
            pred: The logits (N, K).
            target: Soft targets (N, K); or labels (N,), with K for background, and their quality scores (N,).
            weight: The weight (N,) of each row.
            avg_factor: The divisor of the "mean" reduction. None uses N.
            reduction_override: "sum" or "none", to replace the default "mean".

        Returns:
            A scalar, or (N,) without reduction.
        """
        if isinstance(target, tuple):
            labels, quality_scores = target
            one_hot_labels = F.one_hot(labels, pred.shape[1] + 1)[:, :-1]
            target = one_hot_labels * quality_scores[:, None]
        alpha_weight = self.alpha * target + (1 - self.alpha) * (1 - target)
        focal_weight = (target - pred.sigmoid()).abs().pow(self.gamma)
        cross_entropy = F.binary_cross_entropy_with_logits(pred, target, reduction="none")
        losses = (alpha_weight * focal_weight * cross_entropy).sum(1)
        return self.loss_weight * weight_reduce_loss(losses, weight, reduction_override or "mean", avg_factor)

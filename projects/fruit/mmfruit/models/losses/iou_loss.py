"""The complete IoU loss, for any head."""

import torch
from mmdet.models.losses import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn
from torchvision.ops import complete_box_iou_loss

# In pixels. A predicted width or height can round to zero, where torchvision's gradient is NaN.
_MIN_BOX_SIZE = 0.01


def compute_ciou_losses(pred_bboxes: Tensor, target_bboxes: Tensor) -> Tensor:
    """Compute 1 - CIoU for pairs of boxes.

    Args:
        pred_bboxes: The predicted boxes (N, 4), in pixels.
        target_bboxes: Their targets (N, 4).

    Returns:
        The losses (N,).
    """
    top_left, bottom_right = pred_bboxes.chunk(2, 1)
    bottom_right = bottom_right.maximum(top_left + _MIN_BOX_SIZE)
    return complete_box_iou_loss(torch.cat([top_left, bottom_right], 1), target_bboxes)


@MODELS.register_module()
class CompleteIoULoss(nn.Module):
    """The CIoU loss as published. MMDetection's `CIoULoss` drops the aspect ratio term where IoU is at most 0.5.

    Args:
        reduction: "mean", "sum" or "none".
        loss_weight: The factor by which the loss is multiplied.
    """

    def __init__(self, reduction: str = "mean", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.reduction = reduction
        self.loss_weight = loss_weight

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            pred: The predicted boxes (N, 4), in pixels.
            target: Their targets (N, 4).
            weight: The weight of each box, (N,) or, as anchor heads pass it, (N, 4).
            avg_factor: The divisor of the "mean" reduction. None uses N.
            reduction_override: Replaces `reduction` for this call.

        Returns:
            A scalar, or (N,) without reduction.
        """
        if weight is not None and weight.dim() > 1:
            weight = weight.mean(-1)
        # Anchor heads pad their targets with empty boxes of weight 0, whose aspect ratio is undefined.
        valid_mask = weight != 0 if weight is not None else slice(None)
        losses = pred.new_zeros(len(pred), dtype=target.dtype)
        losses[valid_mask] = compute_ciou_losses(pred[valid_mask].to(target), target[valid_mask])
        return self.loss_weight * weight_reduce_loss(losses, weight, reduction_override or self.reduction, avg_factor)

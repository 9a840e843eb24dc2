"""NMS by CIoU or DIoU, for any head: `nms=dict(type="ciou_nms", iou_threshold=0.6)`."""

from typing import Any

import torch
from torch import Tensor

from mmfruit.stack.mmcv_nms import register_nms
from mmfruit.structures.box_ops import IoUType
from mmfruit.structures.nms import run_nms


@register_nms
def ciou_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Run NMS by complete IoU, with the interface of `mmcv.ops.nms`.

    Args:
        boxes: The candidates (N, 4).
        scores: Their scores (N,).
        iou_threshold: A box is suppressed if its CIoU with a kept box of higher score exceeds this.
        **kwargs: `score_threshold`, which a kept box must exceed, and `max_num`, the maximum number of boxes to keep.

    Returns:
        The kept boxes with their scores (num_kept, 5), and their indices (num_kept,), by descending score.
    """
    return _run_nms_on_tensors("ciou", boxes, scores, iou_threshold, **kwargs)


@register_nms
def diou_nms(boxes: Tensor, scores: Tensor, iou_threshold: float, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Run NMS by distance IoU, with the interface of `mmcv.ops.nms`.

    Args:
        boxes: The candidates (N, 4).
        scores: Their scores (N,).
        iou_threshold: A box is suppressed if its DIoU with a kept box of higher score exceeds this.
        **kwargs: As in `ciou_nms`.

    Returns:
        As in `ciou_nms`.
    """
    return _run_nms_on_tensors("diou", boxes, scores, iou_threshold, **kwargs)


def _run_nms_on_tensors(
    iou_type: IoUType,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float = 0,
    max_num: int = -1,
) -> tuple[Tensor, Tensor]:
    box_array = boxes.float().numpy(force=True)
    score_array = scores.float().numpy(force=True)
    keep_indices = run_nms(box_array, score_array, iou_threshold, iou_type)
    if score_threshold > 0:
        keep_indices = keep_indices[score_array[keep_indices] > score_threshold]
    if max_num > 0:
        keep_indices = keep_indices[:max_num]
    indices = torch.from_numpy(keep_indices).to(boxes.device)
    return torch.cat([boxes[indices], scores[indices, None]], 1), indices

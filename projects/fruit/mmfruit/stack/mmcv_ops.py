"""`import mmdet.models` needs `mmcv._ext`, which mmcv-lite lacks: provide the ops that detectors use.

The signatures are the compiled extension's, which writes into tensors that its caller allocated.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from mmcv.utils import ext_loader
from torch import Tensor
from torchvision import ops

# MMCV's `pool_mode` for average pooling.
_AVERAGE_POOLING = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return ops.nms(boxes.float() + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold)


def _compute_roi_align(
    feats: Tensor, rois: Tensor, aligned_height: int, aligned_width: int, pool_mode: int, **sampling: Any
) -> Tensor:
    if pool_mode != _AVERAGE_POOLING:
        _raise_missing_op("roi_align with max pooling")
    return ops.roi_align(feats.float(), rois.float(), (aligned_height, aligned_width), **sampling)


def roi_align_forward(feats: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **options: Any) -> None:
    output.copy_(_compute_roi_align(feats, rois, **options))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, _argmax_y: Tensor, _argmax_x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    # The op is linear, so its gradient can be taken at any input.
    _, gradient = torch.autograd.functional.vjp(
        lambda feats: _compute_roi_align(feats, rois, **options), torch.zeros_like(grad_input), grad_output.float()
    )
    grad_input.copy_(gradient)


def _compute_focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = ops.sigmoid_focal_loss(logits.float(), targets.float(), alpha, gamma)
    return loss * weight[labels, None] if len(weight) else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **options: float
) -> None:
    output.copy_(_compute_focal_loss(logits, labels, weight, **options))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, **options: float
) -> None:
    _, gradient = torch.autograd.functional.vjp(
        lambda inputs: _compute_focal_loss(inputs, labels, weight, **options).sum(), logits.detach()
    )
    grad_input.copy_(gradient)


def _raise_missing_op(op: str, *_args: object, **_options: object) -> NoReturn:
    raise NotImplementedError(
        f"{op} needs compiled MMCV: pip uninstall mmcv-lite && pip install --no-build-isolation mmcv==2.1.0"
    )


_FALLBACK_OPS: dict[str, Callable[..., Any]] = {
    "nms": nms,
    "roi_align_forward": roi_align_forward,
    "roi_align_backward": roi_align_backward,
    "sigmoid_focal_loss_forward": sigmoid_focal_loss_forward,
    "sigmoid_focal_loss_backward": sigmoid_focal_loss_backward,
}


def _load_ext(_extension: str, names: list[str]) -> SimpleNamespace:
    return SimpleNamespace(**{name: _FALLBACK_OPS.get(name, partial(_raise_missing_op, name)) for name in names})


def apply_patch() -> None:
    """Provide the ops, unless compiled MMCV is installed."""
    if find_spec("mmcv._ext") is None:
        ext_loader.load_ext = _load_ext

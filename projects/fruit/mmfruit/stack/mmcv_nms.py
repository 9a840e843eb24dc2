"""MMCV has no NMS registry: `batched_nms` evaluates `nms.type` among its own module's globals."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

NMS_NAMES = {"nms", "soft_nms"}


def register_nms[Op: Callable[..., Any]](op: Op) -> Op:
    """Let any head call `op(boxes, scores, **options) -> (dets, keep_indices)` with `nms=dict(type=NAME)`."""
    setattr(import_module("mmcv.ops.nms"), op.__name__, op)
    NMS_NAMES.add(op.__name__)
    return op

"""Each head's post-processing, rewritten for tracing on one image. P priors, C classes, N candidates.

MMDeploy's own post-processing supports only IoU, ignores `class_agnostic`, caps the number of boxes, gives all of
Faster R-CNN's classes one box, and lets proposals of different levels suppress each other. These rewriters match the
checkpoint's output.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER
from mmdeploy.mmcv.ops import ONNXNMSop
from mmdeploy.utils import IR
from mmdet.models import BBoxHead, RPNHead, YOLOXHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor

from mmfruit.export.custom_ops import greedy_nms, name_tensor
from mmfruit.models.dense_heads.flat_head import FlatHead
from mmfruit.models.dense_heads.ssd_head import FruitSSDHead
from mmfruit.models.utils import flatten_predictions
from mmfruit.runtime.onnx_metadata import CANDIDATES, SCORE_THRESHOLD
from mmfruit.structures.box_ops import IoUType

# The IoU variant of each exportable `nms.type`.
NMS_IOU_TYPES: dict[str, IoUType] = {"nms": "iou", "diou_nms": "diou", "ciou_nms": "ciou"}
# The `topk` limit that stands for no limit.
_UNLIMITED_CANDIDATES = 10**9

# Maps (N,) prior indices and (N,) labels to (N, 4) boxes.
type BoxDecoder = Callable[[Tensor, Tensor], Tensor]
# MMDeploy's `dets` (1, K, 5) and `labels` (1, K), by descending score. A row with a score of zero is not a detection.
type HeadOutputs = tuple[Tensor, Tensor]


def _register_rewriter(head_class: type, method_name: str) -> Callable[[Any], Any]:
    path = f"{head_class.__module__}.{head_class.__qualname__}.{method_name}"
    # A rewriter with a condition, here `ir`, takes precedence over MMDeploy's default one.
    return FUNCTION_REWRITER.register_rewriter(path, ir=IR.ONNX)


def get_max_detections(test_cfg: Any) -> int | None:
    """Return the limit that `test_cfg` puts on an image's detections, or None if it sets none."""
    limits = [test_cfg.get("max_per_img"), test_cfg.nms.get("max_num")]
    return min((limit for limit in limits if limit and limit > 0), default=None)


def _get_max_candidates(test_cfg: Any, num_levels: int = 1) -> int:
    limit_per_level = test_cfg.get("nms_pre", -1)
    return min(limit_per_level * num_levels, _UNLIMITED_CANDIDATES) if limit_per_level > 0 else _UNLIMITED_CANDIDATES


def _postprocess_scores(
    scores: Tensor, decode_boxes: BoxDecoder, test_cfg: Any, best_class_only: bool, num_levels: int = 1
) -> HeadOutputs:
    """Threshold the (P, C) `scores`, decode only the boxes that pass, and apply NMS."""
    score_threshold = name_tensor(torch.tensor([float(test_cfg.score_thr)]), SCORE_THRESHOLD)
    if best_class_only:
        flat_scores, best_labels = scores.max(1)
    else:
        flat_scores = scores.reshape(-1)
    # `add_class_scores` finds `scores` in the graph through the operations from here to `topk`.
    # The top score always passes, because backends differ in which operators accept an empty tensor.
    passing_mask = flat_scores >= torch.minimum(score_threshold, flat_scores.max())
    flat_indices = passing_mask.nonzero()[:, 0]
    top_scores, top_indices = flat_scores[flat_indices].topk(_get_max_candidates(test_cfg, num_levels))
    flat_indices = flat_indices[top_indices]

    if best_class_only:
        prior_indices = flat_indices
        labels = best_labels[flat_indices]
    else:
        num_classes = int(scores.shape[1])
        prior_indices = flat_indices.div(num_classes, rounding_mode="trunc")
        labels = flat_indices - prior_indices * num_classes
    boxes = decode_boxes(prior_indices, labels)
    valid_mask = (top_scores >= score_threshold) & _compute_size_mask(boxes, test_cfg.get("min_bbox_size", -1))
    top_scores = top_scores * valid_mask
    candidates = torch.cat([boxes, top_scores[:, None], labels[:, None].float()], 1)
    return _apply_nms(name_tensor(candidates, CANDIDATES), test_cfg)


def _compute_size_mask(boxes: Tensor, min_size: float) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0] > min_size) & (boxes[:, 3] - boxes[:, 1] > min_size)


def _apply_nms(candidates: Tensor, test_cfg: Any) -> HeadOutputs:
    """Each row of the (N, 6) `candidates` is x0, y0, x1, y1, score and label."""
    nms_cfg = test_cfg.nms
    _, score_order = candidates[:, 4].sort(descending=True)
    candidates = candidates[score_order]
    boxes = candidates[:, :4]
    scores = candidates[:, 4]
    if not nms_cfg.get("class_agnostic"):
        # An offset per label, so that boxes of different classes never intersect.
        boxes = boxes + candidates[:, 5:] * (2 * boxes.abs().max() + 1)
    iou_type = NMS_IOU_TYPES[nms_cfg.type]
    if iou_type == "iou":
        iou_threshold = torch.tensor([float(nms_cfg.iou_threshold)])
        score_threshold = torch.tensor([-1.0])
        selected = ONNXNMSop.apply(boxes[None], scores[None, None], 2**31 - 1, iou_threshold, score_threshold)
        kept_indices = selected[:, 2]
    else:
        kept_indices = greedy_nms(boxes, iou_type, nms_cfg.iou_threshold)
    detections = candidates[kept_indices[: get_max_detections(test_cfg)]][None]
    return detections[:, :, :5], detections[:, :, 5].long()


@_register_rewriter(FruitSSDHead, "predict")
def ssd_head__predict(self: Any, x: Sequence[Tensor], samples: Sequence[Any], rescale: bool = False) -> HeadOutputs:
    cls_scores, bbox_preds = self(x)
    featmap_sizes = [level.shape[-2:] for level in cls_scores]
    priors = torch.cat(self.prior_generator.grid_priors(featmap_sizes, device="cpu"))
    logits = flatten_predictions(cls_scores, self.cls_out_channels)[0]
    # The last class is the background.
    scores = logits.softmax(1)[:, :-1]
    deltas = flatten_predictions(bbox_preds, 4)

    def decode_boxes(prior_indices: Tensor, _labels: Tensor) -> Tensor:
        return self.bbox_coder.decode(priors[None, prior_indices], deltas[:, prior_indices], samples[0].img_shape)[0]

    # In class-agnostic NMS, a prior's best class always suppresses its other classes.
    return _postprocess_scores(scores, decode_boxes, self.test_cfg, self.test_cfg.nms.class_agnostic)


@_register_rewriter(FlatHead, "predict")
def flat_head__predict(self: Any, x: Sequence[Tensor], samples: Sequence[Any], rescale: bool = False) -> HeadOutputs:
    (pred_maps,) = self(x)
    predictions, priors = self.flatten(pred_maps)
    height, width = samples[0].img_shape
    image_extent = torch.stack([torch.as_tensor(size) for size in (width, height) * 2]).float()

    def decode_boxes(prior_indices: Tensor, _labels: Tensor) -> Tensor:
        boxes = self.decode(predictions[0][prior_indices], priors[prior_indices])
        boxes = self.refine(pred_maps, boxes, torch.zeros_like(prior_indices))
        return boxes.clamp(min=0).minimum(image_extent)

    scores = self.compute_scores(predictions[0])
    return _postprocess_scores(scores, decode_boxes, self.test_cfg, self.test_cfg.nms.class_agnostic)


@_register_rewriter(BaseDenseHead, "predict")
def dense_head__predict(self: Any, x: Sequence[Tensor], samples: Sequence[Any], rescale: bool = False) -> HeadOutputs:
    """MMDetection's heads, decoded by MMDeploy's rewriters for them."""
    head_outputs = self(x)
    test_cfg = self.test_cfg
    img_metas = [{"img_shape": samples[0].img_shape}]
    if isinstance(self, RPNHead):
        boxes, scores = self.predict_by_feat(*head_outputs, batch_img_metas=img_metas, with_nms=False)
        # The level index is the label, so that NMS runs per level.
        level_scores = [level.reshape(-1)[: test_cfg.nms_pre] for level in head_outputs[0]]
        level_indices = torch.cat([torch.full_like(level, index) for index, level in enumerate(level_scores)])
        scores = scores[0] * _compute_size_mask(boxes[0], test_cfg.get("min_bbox_size", -1))[:, None]
        return _apply_nms(torch.cat([boxes[0], scores, level_indices[:, None]], 1), test_cfg)
    # `nms_pre` sorts the scores of all priors, which costs more than thresholding them.
    self.test_cfg = type(test_cfg)(test_cfg | {"nms_pre": -1})
    try:
        boxes, scores = self.predict_by_feat(*head_outputs, batch_img_metas=img_metas, with_nms=False)
    finally:
        self.test_cfg = test_cfg

    def decode_boxes(prior_indices: Tensor, _labels: Tensor) -> Tensor:
        return boxes[0][prior_indices]

    best_class_only = isinstance(self, YOLOXHead) or test_cfg.nms.class_agnostic
    return _postprocess_scores(scores[0], decode_boxes, test_cfg, best_class_only, num_levels=len(x))


@_register_rewriter(BBoxHead, "predict_by_feat")
def bbox_head__predict_by_feat(
    self: Any,
    rois: Tensor,
    cls_scores: Tensor,
    bbox_preds: Tensor,
    batch_img_metas: Sequence[dict[str, Any]],
    rcnn_test_cfg: Any,
    rescale: bool = False,
) -> HeadOutputs:
    boxes = self.bbox_coder.decode(rois[..., 1:], bbox_preds, max_shape=batch_img_metas[0]["img_shape"]).reshape(-1, 4)
    scores = cls_scores[0].softmax(1)[:, :-1]
    # The checkpoint's RPN drops proposals of zero area.
    scores = scores * _compute_size_mask(rois[0, :, 1:], min_size=0)[:, None]

    def decode_boxes(roi_indices: Tensor, labels: Tensor) -> Tensor:
        return boxes[roi_indices if self.reg_class_agnostic else roi_indices * self.num_classes + labels]

    return _postprocess_scores(scores, decode_boxes, rcnn_test_cfg, best_class_only=False)

"""YOLOv5's anchor-based head."""

from collections.abc import Sequence
from math import log
from typing import Any, override

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmfruit.models.dense_heads.flat_head import FlatHead
from mmfruit.models.losses.iou_loss import compute_ciou_losses
from mmfruit.models.task_modules.yolov5_assigner import match_neighbor_cells
from mmfruit.models.utils import compute_ignore_mask, concat_gt_instances, flatten_predictions, get_grid_sizes

# The input size for which the original's objectness weights are stated.
_NOMINAL_INPUT_SIZE = 640
# The number of classes for which the original's class weight is stated.
_NOMINAL_NUM_CLASSES = 80
# With `quality_loss`, the class loss is multiplied by `class_weight` relative to this, the original's.
_NOMINAL_CLASS_WEIGHT = 0.5
# With `quality_loss`, a prior of this stride has its level's objectness weight. The original's is 1 on this level.
_NOMINAL_STRIDE = 16
# The initial objectness assumes this many objects on each level of an image.
_NOMINAL_OBJECTS_PER_LEVEL = 8


@MODELS.register_module()
class YOLOv5Head(FlatHead):
    """Each anchor predicts a box, an objectness and K class scores.

    Args:
        num_classes: The number of classes, K.
        in_channels: The channels of each input level.
        anchor_generator: Config of a prior generator with the same number of anchors, A, on every level.
        quality_loss: Config of a loss that replaces binary cross-entropy for objectness and class. The class target
            is then the IoU of the predicted box, and the weights in `train_cfg` scale it relative to the original's.
        train_cfg: `most_anchor_ratio`, the maximum size ratio between a box and a matched anchor; and the loss
            weights `box_weight`, `class_weight` and, for each level, `objectness_weights`.
        test_cfg: MMDetection's keys, and `joint_score`: whether, with `quality_loss`, the score is the class score
            alone instead of its product with objectness.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        anchor_generator: dict[str, Any],
        quality_loss: dict[str, Any] | None = None,
        train_cfg: Any = None,
        test_cfg: Any = None,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.train_cfg = train_cfg
        self.test_cfg = test_cfg
        self.prior_generator = TASK_UTILS.build(anchor_generator)
        self.strides = [stride for stride, _ in self.prior_generator.strides]
        self.quality_loss = MODELS.build(quality_loss) if quality_loss else None
        self.anchors_per_cell = self.prior_generator.num_base_priors[0]
        self.predictors = nn.ModuleList(
            nn.Conv2d(channels, self.anchors_per_cell * (5 + num_classes), 1) for channels in in_channels
        )

    @override
    @torch.no_grad()
    def init_weights(self) -> None:
        cls_bias = log(0.6 / max(self.num_classes - 0.99, 1))
        for predictor, stride in zip(self.predictors, self.strides, strict=True):
            num_cells = (_NOMINAL_INPUT_SIZE / stride) ** 2
            objectness_bias = log(_NOMINAL_OBJECTS_PER_LEVEL / num_cells)
            bias = predictor.get_parameter("bias").view(self.anchors_per_cell, -1)
            bias[:, 4] = objectness_bias
            bias[:, 5:] = objectness_bias if self.quality_loss else cls_bias

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor]]:
        """Predict four box logits, an objectness logit and K class logits for each anchor.

        Args:
            x: For each level, a feature map (B, in_channels[i], H, W).

        Returns:
            A tuple that holds only `pred_maps`: for each level, (B, A * (5 + K), H, W).
        """
        return ([predictor(feat) for predictor, feat in zip(self.predictors, x, strict=True)],)

    @override
    def flatten(self, pred_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the predictions (B, P, 5 + K), and the priors (P, 5) as an anchor box and its stride."""
        featmap_sizes = [pred_map.shape[-2:] for pred_map in pred_maps]
        level_anchors = self.prior_generator.grid_priors(featmap_sizes, device=pred_maps[0].device)
        level_priors = [
            F.pad(anchors, (0, 1), value=stride) for anchors, stride in zip(level_anchors, self.strides, strict=True)
        ]
        return flatten_predictions(pred_maps, 5 + self.num_classes), torch.cat(level_priors)

    @override
    def decode(self, preds: Tensor, priors: Tensor) -> Tensor:
        """Return boxes (N, 4) within one cell of their anchor's center, and of up to four times its size."""
        deltas = 2 * preds[:, :4].sigmoid()
        anchor_centers = (priors[:, :2] + priors[:, 2:4]) / 2
        centers = anchor_centers + (deltas[:, :2] - 1) * priors[:, 4:]
        anchor_sizes = priors[:, 2:4] - priors[:, :2]
        half_sizes = deltas[:, 2:].square() * anchor_sizes / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], 1)

    @override
    def compute_scores(self, preds: Tensor) -> Tensor:
        cls_scores = preds[..., 5:].sigmoid()
        if self.quality_loss and self.test_cfg["joint_score"]:
            return cls_scores
        return cls_scores * preds[..., 4:5].sigmoid()

    @override
    def loss_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict[str, Any]],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Tensor]:
        """Assign the anchors of the whole batch, and compute the losses.

        Args:
            pred_maps: For each level, (B, A * (5 + K), H, W).
            batch_gt_instances: Each image's ground truth.
            batch_img_metas: Unused.
            batch_gt_instances_ignore: Each image's ignored boxes. Anchors inside them are not trained as background.

        Returns:
            The scalars `loss_bbox`, `loss_obj` and `loss_cls`. They are summed over the images, as the published
            learning rates expect.
        """
        batch_size = len(batch_gt_instances)
        batch_preds, priors = self.flatten(pred_maps)
        preds = batch_preds.flatten(0, 1)
        gt_bboxes, gt_labels, batch_indices = concat_gt_instances(batch_gt_instances)

        anchor_sizes = gt_bboxes.new_tensor(self.prior_generator.base_sizes)
        strides = gt_bboxes.new_tensor(self.strides)
        grid_sizes = get_grid_sizes(pred_maps)
        gt_indices, level_indices, prior_indices = match_neighbor_cells(
            gt_bboxes, anchor_sizes, strides, grid_sizes, max_size_ratio=self.train_cfg["most_anchor_ratio"]
        )
        # The row of each match in `preds`, which has B * P rows.
        pos_indices = batch_indices[gt_indices] * len(priors) + prior_indices
        pos_gt_labels = gt_labels[gt_indices]
        pos_gt_bboxes = gt_bboxes[gt_indices]
        pos_preds = preds[pos_indices]
        pos_bboxes = self.decode(pos_preds, priors[prior_indices])
        bbox_losses = compute_ciou_losses(pos_bboxes, pos_gt_bboxes)
        # The original averages the matches of each level, and sums the levels.
        pos_weights = 1 / level_indices.bincount()[level_indices]

        batch_ignored = batch_gt_instances_ignore or [None] * batch_size
        ignore_mask = torch.cat([compute_ignore_mask(priors[:, :4], instances) for instances in batch_ignored])
        label_weights = (~ignore_mask).float().index_fill_(0, pos_indices, 1)
        obj_weights = (label_weights.view(batch_size, -1) * self._compute_objectness_weights(grid_sizes)).flatten()

        if self.quality_loss:
            pos_ious = bbox_overlaps(pos_bboxes.detach(), pos_gt_bboxes, is_aligned=True)
            cls_targets = _scatter_max(pos_indices * self.num_classes + pos_gt_labels, pos_ious, like=preds[:, 5:])
            obj_targets = cls_targets.amax(1, keepdim=True)
            # At least 1 per image, so that a batch without ground truth does not give an oversized gradient.
            avg_factor = max(len(pos_indices), batch_size)
            loss_cls = self.quality_loss(preds[:, 5:], cls_targets, label_weights, avg_factor)
            loss_cls = self.train_cfg["class_weight"] / _NOMINAL_CLASS_WEIGHT * loss_cls
            nominal_prior_count = (_NOMINAL_INPUT_SIZE / _NOMINAL_STRIDE) ** 2 * self.anchors_per_cell
            loss_obj = self.quality_loss(preds[:, 4:5], obj_targets, nominal_prior_count * obj_weights, avg_factor)
        else:
            cls_targets = F.one_hot(pos_gt_labels, self.num_classes).float()
            cls_losses = F.binary_cross_entropy_with_logits(pos_preds[:, 5:], cls_targets, reduction="none").sum(1)
            loss_cls = self.train_cfg["class_weight"] / _NOMINAL_NUM_CLASSES * (cls_losses * pos_weights).sum()
            pos_cious = 1 - bbox_losses.detach()
            obj_targets = _scatter_max(pos_indices, pos_cious, like=preds[:, 4])
            loss_obj = F.binary_cross_entropy_with_logits(preds[:, 4], obj_targets, obj_weights, reduction="sum")
            loss_obj = loss_obj / batch_size
        loss_bbox = self.train_cfg["box_weight"] * (bbox_losses * pos_weights).sum()

        losses = {"loss_bbox": loss_bbox, "loss_obj": loss_obj, "loss_cls": loss_cls}
        return {name: loss * batch_size for name, loss in losses.items()}

    def _compute_objectness_weights(self, grid_sizes: Tensor) -> Tensor:
        """Return each prior's weight (P,): its level's weight over that level's prior count at the nominal size."""
        nominal_cell_counts = (_NOMINAL_INPUT_SIZE / grid_sizes.new_tensor(self.strides)).square()
        nominal_prior_counts = nominal_cell_counts * self.anchors_per_cell
        level_weights = nominal_prior_counts.new_tensor(self.train_cfg["objectness_weights"])
        prior_counts = grid_sizes.prod(1) * self.anchors_per_cell
        return (level_weights / nominal_prior_counts).repeat_interleave(prior_counts)


def _scatter_max(flat_indices: Tensor, values: Tensor, like: Tensor) -> Tensor:
    """Return zeros of the shape of `like`, with the largest positive of `values` at each of `flat_indices`."""
    return like.new_zeros(like.numel()).scatter_reduce_(0, flat_indices, values, "amax").view(like.shape)

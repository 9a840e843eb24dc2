"""FruitNet's anchor-free head."""

from collections.abc import Iterator, Sequence
from math import log
from typing import Any, override

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import MlvlPointGenerator
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmfruit.models.dense_heads.flat_head import FlatHead
from mmfruit.models.layers.edge_refiner import EdgeRefiner
from mmfruit.models.layers.separable_conv import build_separable_block
from mmfruit.models.task_modules.dynamic_assigner import match_by_cost, select_candidate_priors
from mmfruit.models.utils import concat_gt_instances, flatten_predictions, get_grid_sizes

# The initial distance from a prior to each edge of its box, in cells.
_INITIAL_DISTANCE = 1.5
# The upper bound of a distance's logarithm, which limits a box to about 100 cells.
_MAX_LOG_DISTANCE = 4
# The initial class score. It is low because nearly every prior is background.
_INITIAL_SCORE = 0.01
# The box loss is weighted by IoU. This lower bound keeps a gradient for poorly localized boxes.
_MIN_IOU_WEIGHT = 0.3
# Bounds the time that a checkpoint's config can make one image take.
_MAX_REFINER_STEPS = 8


@MODELS.register_module()
class FruitNetHead(FlatHead):
    """Each cell predicts its distances to the four edges of a box and, for each class, the IoU of that box.

    Args:
        num_classes: The number of classes, K.
        in_channels: The channels of every input level.
        strides: The stride of each level, finest first.
        layers: The number of separable blocks before each level's predictor.
        loss_cls: Config of a classification loss that accepts soft targets (N, K).
        loss_bbox: Config of a loss on decoded boxes.
        train_cfg: Unused. The detector passes it to every head.
        test_cfg: `score_thr`, `nms_pre`, `nms`, `min_bbox_size` and `max_per_img`, as in MMDetection.
        refiner_channels: The channels of an `EdgeRefiner`, which moves the edges of each candidate box. 0 has none.
        loss_label: Config of a softmax loss on the class of each positive. With it, the classes and the background
            share one softmax, and `loss_cls` trains only the sum of the class scores. A pretrained model then keeps
            detecting fruit while it learns new classes. None gives each class a sigmoid.
        refiner_steps: The number of times that the refiner is applied to each box.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        strides: Sequence[int],
        layers: int,
        loss_cls: dict[str, Any],
        loss_bbox: dict[str, Any],
        train_cfg: Any = None,
        test_cfg: Any = None,
        refiner_channels: int = 0,
        loss_label: dict[str, Any] | None = None,
        refiner_steps: int = 1,
    ) -> None:
        super().__init__()
        if not 1 <= refiner_steps <= _MAX_REFINER_STEPS:
            raise ValueError(f"refiner_steps must be from 1 to {_MAX_REFINER_STEPS}, got {refiner_steps}")
        self.num_classes = num_classes
        self.strides = strides
        self.train_cfg = train_cfg
        self.test_cfg = test_cfg
        self.prior_generator = MlvlPointGenerator(list(strides))
        self.loss_cls = MODELS.build(loss_cls)
        self.loss_bbox = MODELS.build(loss_bbox)
        self.loss_label = MODELS.build(loss_label) if loss_label else None
        self.towers = nn.ModuleList(
            nn.Sequential(*(build_separable_block(in_channels) for _ in range(layers))) for _ in strides
        )
        self.predictors = nn.ModuleList(nn.Conv2d(in_channels, 4 + num_classes, 1) for _ in strides)
        self.refiner = EdgeRefiner(in_channels, refiner_channels, strides[0]) if refiner_channels else None
        self.refiner_steps = refiner_steps

    @override
    @torch.no_grad()
    def init_weights(self) -> None:
        for predictor in self.predictors:
            nn.init.normal_(predictor.get_parameter("weight"), std=0.01)
            bias = predictor.get_parameter("bias")
            bias[:4] = log(_INITIAL_DISTANCE)
            bias[4:] = log(_INITIAL_SCORE)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor]]:
        """Predict four log-distances and K class logits for each cell.

        Args:
            x: For each level, a feature map (B, in_channels, H, W).

        Returns:
            A tuple that holds only `pred_maps`: for each level, (B, 4 + K, H, W). With a refiner, the feature map
            that it samples follows them.
        """
        return (self.run_predictors(self.run_towers(x)),)

    def run_towers(self, x: Sequence[Tensor]) -> list[Tensor]:
        """Return, for each level of `x`, the features (B, in_channels, H, W) that its predictor takes."""
        return [tower(feat) for tower, feat in zip(self.towers, x, strict=True)]

    def run_predictors(self, feats: Sequence[Tensor]) -> list[Tensor]:
        """Return the `pred_maps` of `forward` for the output of `run_towers`."""
        pred_maps = [predictor(feat) for predictor, feat in zip(self.predictors, feats, strict=True)]
        if self.refiner:
            pred_maps.append(self.refiner.reduce(feats[0]))
        return pred_maps

    @override
    def flatten(self, pred_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the predictions (B, P, 4 + K), and the priors (P, 4) as center x, center y, stride and stride."""
        pred_maps = pred_maps[: len(self.strides)]
        featmap_sizes = [pred_map.shape[-2:] for pred_map in pred_maps]
        level_priors = self.prior_generator.grid_priors(featmap_sizes, device=pred_maps[0].device, with_stride=True)
        return flatten_predictions(pred_maps, 4 + self.num_classes), torch.cat(level_priors)

    @override
    def decode(self, preds: Tensor, priors: Tensor) -> Tensor:
        distances = preds[..., :4].clamp(max=_MAX_LOG_DISTANCE).exp() * priors[..., 2:3]
        top_left = priors[..., :2] - distances[..., :2]
        bottom_right = priors[..., :2] + distances[..., 2:]
        return torch.cat([top_left, bottom_right], -1)

    @override
    def refine(self, pred_maps: Sequence[Tensor], bboxes: Tensor, batch_indices: Tensor) -> Tensor:
        step_bboxes = [bboxes, *self._iter_refined_bboxes(pred_maps, bboxes, batch_indices)]
        return step_bboxes[-1]

    def _iter_refined_bboxes(
        self, pred_maps: Sequence[Tensor], bboxes: Tensor, batch_indices: Tensor
    ) -> Iterator[Tensor]:
        """Yield the boxes (N, 4) after each step. Each step's input boxes are detached from the gradient."""
        if self.refiner:
            for _ in range(self.refiner_steps):
                bboxes = self.refiner(pred_maps[-1], bboxes.detach(), batch_indices)
                yield bboxes

    @override
    def compute_scores(self, preds: Tensor) -> Tensor:
        if not self.loss_label:
            return preds[..., 4:].sigmoid()
        # The background's logit is 0.
        return F.pad(preds[..., 4:], (0, 1)).softmax(-1)[..., :-1]

    @override
    def loss_by_feat(
        self,
        pred_maps: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict[str, Any]],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Tensor]:
        """Assign the priors of the whole batch by cost, and compute the losses.

        Args:
            pred_maps: The output of `forward`.
            batch_gt_instances: Each image's ground truth.
            batch_img_metas: Unused.
            batch_gt_instances_ignore: Each image's ignored boxes. Priors inside them are not trained as background.

        Returns:
            The scalars `loss_cls`, `loss_bbox` and, for the optional parts, `loss_label` and `loss_refined_bbox`.
        """
        batch_preds, priors = self.flatten(pred_maps)
        preds = batch_preds.flatten(0, 1)
        gt_bboxes, gt_labels, batch_indices = concat_gt_instances(batch_gt_instances)

        # The logits that predict a box's IoU, and for each ground truth the one among them that does.
        quality_logits = preds[:, 4:].logsumexp(1, keepdim=True) if self.loss_label else preds[:, 4:]
        quality_labels = torch.zeros_like(gt_labels) if self.loss_label else gt_labels

        strides = gt_bboxes.new_tensor(self.strides)
        grid_sizes = get_grid_sizes(pred_maps[: len(self.strides)])
        prior_indices, valid_mask = select_candidate_priors(gt_bboxes, strides, grid_sizes)
        # The row of each candidate in `preds`, which has B * P rows.
        flat_indices = batch_indices[:, None] * len(priors) + prior_indices
        candidate_bboxes = self.decode(preds.detach()[flat_indices], priors[prior_indices])
        candidate_logits = quality_logits.detach()[flat_indices]
        gt_indices, candidate_indices, pos_ious = match_by_cost(
            gt_bboxes, quality_labels, candidate_bboxes, candidate_logits, flat_indices, valid_mask
        )
        pos_indices = flat_indices[gt_indices, candidate_indices]
        pos_priors = priors[prior_indices[gt_indices, candidate_indices]]

        cls_targets = torch.zeros_like(quality_logits)
        cls_targets[pos_indices, quality_labels[gt_indices]] = pos_ious
        # Each ground truth has the same total weight. Otherwise large boxes, which get more positives, would dominate.
        pos_weights = 1 / gt_indices.bincount()[gt_indices]
        pos_weights /= pos_weights.mean()
        label_weights = _compute_background_weights(batch_preds, priors, batch_gt_instances_ignore)
        label_weights[pos_indices] = pos_weights
        bbox_weights = pos_weights * pos_ious.clamp(min=_MIN_IOU_WEIGHT)
        # At least 1, so that a batch without ground truth does not give an oversized gradient.
        avg_factor = pos_ious.sum().clamp(min=1)

        pos_preds = preds[pos_indices]
        pos_bboxes = self.decode(pos_preds, pos_priors)
        pos_targets = gt_bboxes[gt_indices]
        losses = {
            "loss_cls": self.loss_cls(quality_logits, cls_targets, label_weights, avg_factor),
            "loss_bbox": self.loss_bbox(pos_bboxes, pos_targets, bbox_weights, avg_factor),
        }
        if self.loss_label:
            # Logit adjustment (Menon et al., 2021): the prior explains the imbalance, so the logits need not learn it.
            label_logits = pos_preds[:, 4:] + _compute_log_prior(gt_labels, self.num_classes)
            losses["loss_label"] = self.loss_label(label_logits, gt_labels[gt_indices], bbox_weights, avg_factor)
        if self.refiner:
            step_bboxes = self._iter_refined_bboxes(pred_maps, pos_bboxes, batch_indices[gt_indices])
            step_losses = [self.loss_bbox(bboxes, pos_targets, bbox_weights, avg_factor) for bboxes in step_bboxes]
            losses["loss_refined_bbox"] = torch.stack(step_losses).mean()
        return losses


def _compute_log_prior(labels: Tensor, num_classes: int) -> Tensor:
    """Return the log frequency (K,) of each class in `labels`, with add-one smoothing."""
    class_counts = labels.bincount(minlength=num_classes) + 1
    return (class_counts / class_counts.sum()).log()


def _compute_background_weights(
    batch_preds: Tensor, priors: Tensor, batch_gt_instances_ignore: Sequence[InstanceData | None] | None
) -> Tensor:
    """Return the weights (B * P,) of priors as negatives: 0 inside an ignored box, and 1 elsewhere."""
    ignored_box_counts = batch_preds.new_zeros(batch_preds.shape[:2])
    batch_ignored = [instances for instances in batch_gt_instances_ignore or [] if instances is not None]
    if batch_ignored:
        ignored_bboxes, _, batch_indices = concat_gt_instances(batch_ignored)
        centers = priors[:, :2]
        inside_mask = ((centers >= ignored_bboxes[:, None, :2]) & (centers <= ignored_bboxes[:, None, 2:])).all(-1)
        ignored_box_counts.index_add_(0, batch_indices, inside_mask.to(ignored_box_counts))
    return (ignored_box_counts == 0).flatten().float()

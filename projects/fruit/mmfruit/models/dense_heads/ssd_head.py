"""An SSD head that also learns from background images."""

from collections.abc import Sequence
from math import log
from typing import Any, override

import torch
import torch.nn.functional as F
from mmdet.models import SSDHead
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmfruit.models.utils import compute_ignore_mask, flatten_predictions

# The label of a prior that contributes no loss.
_IGNORE_LABEL = -1
# The initial odds of background against all classes. Nearly every prior is background, so this saves training steps.
_INITIAL_BACKGROUND_ODDS = 1000


@MODELS.register_module()
class FruitSSDHead(SSDHead):
    """An `SSDHead` that mines at least `train_cfg.min_negatives` hard negatives in every image.

    SSD mines negatives in proportion to positives, and so gets no gradient from an image without objects.

    Args:
        **kwargs: Passed to `SSDHead`.
    """

    # `BaseDenseHead.predict` reads this attribute, which `SSDHead` never sets.
    loss_cls = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"init_cfg": None} | kwargs)
        for cls_branch, reg_branch in zip(self.cls_convs, self.reg_convs, strict=True):
            for predictor in (cls_branch[-1], reg_branch[-1]):
                nn.init.normal_(predictor.weight, std=0.001)
                nn.init.zeros_(predictor.bias)
            cls_bias = cls_branch[-1].bias.data.view(-1, self.cls_out_channels)
            cls_bias[:, -1] = log(_INITIAL_BACKGROUND_ODDS * self.num_classes)

    @override
    def loss_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict[str, Any]],
        batch_gt_instances_ignore: Sequence[InstanceData | None] | None = None,
    ) -> dict[str, Tensor]:
        """Compute softmax cross-entropy with hard negative mining, and smooth L1.

        Args:
            cls_scores: For each level with A priors per cell, logits (B, A * (K + 1), H, W). Background is last.
            bbox_preds: For each level, box deltas (B, A * 4, H, W).
            batch_gt_instances: Each image's ground truth.
            batch_img_metas: Unused.
            batch_gt_instances_ignore: Each image's ignored boxes. Priors inside them are not trained as background.

        Returns:
            The scalars `loss_cls` and `loss_bbox`.
        """
        pred_logits = flatten_predictions(cls_scores, self.cls_out_channels)
        pred_deltas = flatten_predictions(bbox_preds, 4)
        batch_size = len(pred_logits)
        featmap_sizes = [cls_score.shape[-2:] for cls_score in cls_scores]
        priors = torch.cat(self.prior_generator.grid_priors(featmap_sizes, device=pred_logits.device))

        batch_ignored = batch_gt_instances_ignore or [None] * batch_size
        targets = [
            self._assign_priors(priors, gt_instances, ignored_instances)
            for gt_instances, ignored_instances in zip(batch_gt_instances, batch_ignored, strict=True)
        ]
        labels = torch.stack([image_labels for image_labels, _ in targets])
        pos_gt_bboxes = torch.cat([image_bboxes for _, image_bboxes in targets])
        neg_mask = labels == self.num_classes
        pos_mask = ~neg_mask & (labels != _IGNORE_LABEL)

        cls_losses = F.cross_entropy(
            pred_logits.flatten(0, 1), labels.flatten(), ignore_index=_IGNORE_LABEL, reduction="none"
        ).view_as(labels)
        neg_losses = self._mine_hard_negatives(cls_losses * neg_mask, pos_mask.sum(1))
        loss_cls = cls_losses[pos_mask].sum() + neg_losses.sum()

        target_deltas = self.bbox_coder.encode(priors.expand_as(pred_deltas)[pos_mask], pos_gt_bboxes)
        beta = self.train_cfg["smoothl1_beta"]
        loss_bbox = F.smooth_l1_loss(pred_deltas[pos_mask], target_deltas, beta=beta, reduction="sum")

        # At least 1 per image, so that a batch without ground truth does not give an oversized gradient.
        avg_factor = max(len(pos_gt_bboxes), batch_size)
        return {"loss_cls": loss_cls / avg_factor, "loss_bbox": loss_bbox / avg_factor}

    def _assign_priors(
        self, priors: Tensor, gt_instances: InstanceData, ignored_instances: InstanceData | None
    ) -> tuple[Tensor, Tensor]:
        """Return one image's labels (P,), and the ground-truth box of each positive prior, in the priors' order."""
        assign_result = self.assigner.assign(InstanceData(priors=priors), gt_instances)
        # `gt_inds` is 0 for a negative, and one more than the ground truth's index for a positive.
        gt_inds = assign_result.gt_inds
        neg_mask = gt_inds == 0
        labels = torch.where(neg_mask, self.num_classes, assign_result.labels)
        # The assigner cannot do this: it skips the ignored boxes of an image that has no other box.
        labels[compute_ignore_mask(priors, ignored_instances) & neg_mask] = _IGNORE_LABEL
        return labels, gt_instances.bboxes[gt_inds[gt_inds > 0] - 1]

    def _mine_hard_negatives(self, neg_losses: Tensor, num_positives: Tensor) -> Tensor:
        """Return each image's largest `neg_losses` (B, P) in one vector. `num_positives` (B,) sets their number."""
        num_negatives = num_positives * self.train_cfg["neg_pos_ratio"]
        num_negatives = num_negatives.clamp(self.train_cfg["min_negatives"], neg_losses.shape[1])
        top_losses = neg_losses.topk(int(num_negatives.max())).values
        ranks = torch.arange(top_losses.shape[1], device=top_losses.device)
        return top_losses[ranks < num_negatives[:, None]]

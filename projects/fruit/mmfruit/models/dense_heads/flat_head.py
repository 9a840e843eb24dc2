"""The base class of heads that predict one row of outputs per prior."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, override

import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.structures import InstanceData
from torch import Tensor


class FlatHead(BaseDenseHead):
    """Implements prediction and export from three abstract methods. Only boxes above the score threshold are decoded.

    D below is the number of outputs per prior.
    """

    @abstractmethod
    def flatten(self, pred_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Concatenate the levels.

        Args:
            pred_maps: For each level, (B, priors per cell * D, H, W).

        Returns:
            The predictions (B, P, D), and the priors (P, ...) in the form that `decode` takes.
        """

    @abstractmethod
    def decode(self, preds: Tensor, priors: Tensor) -> Tensor:
        """Convert predictions to boxes.

        Args:
            preds: Rows (N, D) of the predictions from `flatten`.
            priors: The N corresponding priors.

        Returns:
            The boxes (N, 4), not clipped to the image.
        """

    @abstractmethod
    def compute_scores(self, preds: Tensor) -> Tensor:
        """Convert predictions to class scores.

        Args:
            preds: Predictions (..., D) from `flatten`.

        Returns:
            The scores (..., K), in [0, 1].
        """

    def refine(self, pred_maps: Sequence[Tensor], bboxes: Tensor, batch_indices: Tensor) -> Tensor:
        """Improve decoded boxes. By default they stay as they are.

        Args:
            pred_maps: The output of `forward`.
            bboxes: Boxes (N, 4) from `decode`.
            batch_indices: The image (N,) of each box.

        Returns:
            The boxes (N, 4), not clipped to the image.
        """
        return bboxes

    @override
    def predict_by_feat(
        self, pred_maps: Sequence[Tensor], batch_img_metas: Sequence[dict[str, Any]], rescale: bool = False
    ) -> list[InstanceData]:
        """Select, decode and suppress each image's boxes according to `test_cfg`.

        Args:
            pred_maps: For each level, (B, priors per cell * D, H, W).
            batch_img_metas: Each image's `img_shape` and, with `rescale`, its `scale_factor`.
            rescale: Whether to return boxes in pixels of the original image.

        Returns:
            Each image's `bboxes` (N, 4), `scores` (N,), `labels` (N,) and `class_scores` (N, K).
        """
        batch_preds, priors = self.flatten(pred_maps)
        results = []
        images = zip(batch_preds, self.compute_scores(batch_preds), batch_img_metas, strict=True)
        for batch_index, (preds, scores, img_meta) in enumerate(images):
            candidate_mask = scores > self.test_cfg["score_thr"]
            if self.test_cfg["nms"].get("class_agnostic"):
                # A prior's best class would suppress its other classes, after each had been refined.
                candidate_mask &= scores == scores.amax(1, keepdim=True)
            prior_indices, labels = candidate_mask.nonzero(as_tuple=True)
            num_candidates = min(len(prior_indices), self.test_cfg["nms_pre"])
            top_scores, top_indices = scores[prior_indices, labels].topk(num_candidates)
            prior_indices = prior_indices[top_indices]

            height, width = img_meta["img_shape"]
            bboxes = self.decode(preds[prior_indices], priors[prior_indices])
            bboxes = self.refine(pred_maps, bboxes, torch.full_like(prior_indices, batch_index))
            bboxes = bboxes.clamp(min=0).minimum(bboxes.new_tensor([width, height, width, height]))
            candidates = InstanceData(bboxes=bboxes, scores=top_scores, labels=labels[top_indices])
            candidates.class_scores = scores[prior_indices]
            results.append(self._bbox_post_process(candidates, self.test_cfg, rescale, img_meta=img_meta))
        return results

"""FruitNet's label assignment: as in RTMDet, a box's positives are the priors that already predict it best.

MMDetection's `DynamicSoftLabelAssigner` loops over images and boxes, and computes a cost for every prior and box. These
functions process a whole batch at once, and only the N candidate priors near each box.
"""

import torch
import torch.nn.functional as F
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor

from mmfruit.models.utils import compute_level_offsets

# On each level, the candidates of a box are a square of this many rows and columns around its center.
_WINDOW_SIZE = 4
# The weight of the IoU cost relative to the classification cost.
_IOU_COST_WEIGHT = 3
# The lower bound of dynamic k, so that small boxes get enough positives.
_MIN_POSITIVES = 4
# The number of top IoUs whose sum is dynamic k, and so its upper bound.
_MAX_POSITIVES = 13


def select_candidate_priors(gt_bboxes: Tensor, strides: Tensor, grid_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Select the priors around the center of each ground-truth box, on every level.

    Args:
        gt_bboxes: The ground-truth boxes (G, 4).
        strides: The stride (L,) of each level, finest first.
        grid_sizes: The columns and rows (L, 2) of each level.

    Returns:
        `prior_indices` (G, N) into priors that are ordered by level, row and column; and `valid_mask` (G, N), which
        is True for the candidates that lie inside both the grid and the box.
    """
    # The dimensions below are box, level, candidate within the level, and x or y.
    top_left = gt_bboxes[:, None, None, :2]
    bottom_right = gt_bboxes[:, None, None, 2:]
    centers = (bottom_right + top_left) / 2
    half_sizes = (bottom_right - top_left) / 2
    level_strides = strides[:, None, None]
    level_sizes = grid_sizes[:, None]

    window_origins = (centers / level_strides - (_WINDOW_SIZE - 1) / 2).floor().long()
    window_offsets = torch.arange(_WINDOW_SIZE, device=gt_bboxes.device)
    cells = window_origins + torch.cartesian_prod(window_offsets, window_offsets)

    center_distances = ((cells + 0.5) * level_strides - centers).abs()
    # The lower bound gives even the smallest box the four finest cells around its center.
    inside_box = center_distances <= half_sizes.maximum(strides[0])
    inside_grid = (cells >= 0) & (cells < level_sizes)
    valid_mask = (inside_box & inside_grid).all(-1)

    columns, rows = cells.clamp(min=0).minimum(level_sizes - 1).unbind(-1)
    prior_indices = compute_level_offsets(grid_sizes)[:, None] + rows * grid_sizes[:, :1] + columns
    return prior_indices.flatten(1), valid_mask.flatten(1)


def match_by_cost(
    gt_bboxes: Tensor,
    gt_labels: Tensor,
    pred_bboxes: Tensor,
    pred_logits: Tensor,
    flat_indices: Tensor,
    valid_mask: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Match each ground-truth box with its candidates of lowest cost. No prior is matched twice.

    Args:
        gt_bboxes: The ground-truth boxes (G, 4).
        gt_labels: Their labels (G,).
        pred_bboxes: The boxes (G, N, 4) that the candidates predict.
        pred_logits: The class logits (G, N, K) that the candidates predict.
        flat_indices: The index (G, N) of each candidate among the B * P priors of the batch.
        valid_mask: The candidates (G, N) that may be matched.

    Returns:
        For each match, `gt_indices` (M,), `candidate_indices` (M,) below N, and the predicted box's IoU (M,).
    """
    num_classes = pred_logits.shape[-1]
    ious = bbox_overlaps(pred_bboxes, gt_bboxes[:, None].expand_as(pred_bboxes), is_aligned=True) * valid_mask
    soft_labels = F.one_hot(gt_labels, num_classes)[:, None] * ious[..., None]
    focal_weight = (soft_labels - pred_logits.sigmoid()) ** 2
    cls_cost = (F.binary_cross_entropy_with_logits(pred_logits, soft_labels, reduction="none") * focal_weight).sum(-1)
    iou_cost = -_IOU_COST_WEIGHT * ious.clamp(min=1e-7).log()
    costs = (cls_cost + iou_cost).masked_fill(~valid_mask, torch.inf)

    # Dynamic k (SimOTA): the number of positives per ground truth is the sum of its top IoUs.
    dynamic_k = ious.topk(_MAX_POSITIVES).values.sum(1, keepdim=True).floor().clamp(min=_MIN_POSITIVES)
    cost_ranks = costs.argsort(1).argsort(1)
    pos_mask = valid_mask & (cost_ranks < dynamic_k)

    keep_indices = _select_lowest_cost_per_prior(flat_indices[pos_mask], costs[pos_mask])
    gt_indices, candidate_indices = pos_mask.nonzero()[keep_indices].unbind(1)
    return gt_indices, candidate_indices, ious[gt_indices, candidate_indices]


def _select_lowest_cost_per_prior(flat_indices: Tensor, costs: Tensor) -> Tensor:
    """Return the index of the lowest of `costs` (M,) for each distinct value of `flat_indices` (M,)."""
    cost_order = costs.argsort(stable=True)
    sorted_flat_indices, prior_order = flat_indices[cost_order].sort(stable=True)
    is_first_of_prior = sorted_flat_indices.diff(prepend=flat_indices.new_tensor([-1])) != 0
    return cost_order[prior_order][is_first_of_prior]

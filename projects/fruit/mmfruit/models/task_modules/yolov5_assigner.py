"""YOLOv5's label assignment, for a whole batch at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmfruit.models.utils import compute_level_offsets


class AnchorMatches(NamedTuple):
    """The positive pairs of a ground-truth box and a prior. A prior may be matched with several boxes.

    Attributes:
        gt_indices: The box (M,) of each match.
        level_indices: The pyramid level (M,) of each match.
        prior_indices: The prior (M,) of each match, among priors ordered by level, row, column and anchor.
    """

    gt_indices: Tensor
    level_indices: Tensor
    prior_indices: Tensor


def match_neighbor_cells(
    gt_bboxes: Tensor, anchor_sizes: Tensor, strides: Tensor, grid_sizes: Tensor, max_size_ratio: float
) -> AnchorMatches:
    """Match each box with the anchors of similar size in the cell of its center and in the two nearest cells.

    Args:
        gt_bboxes: The ground-truth boxes (G, 4).
        anchor_sizes: The width and height (L, A, 2) of each level's A anchors, in pixels.
        strides: The stride (L,) of each level.
        grid_sizes: The columns and rows (L, 2) of each level.
        max_size_ratio: An anchor matches if its width and height are both within this factor of the box's.

    Returns:
        The matches.
    """
    gt_sizes = gt_bboxes[:, None, None, 2:] - gt_bboxes[:, None, None, :2]
    log_size_ratio = (gt_sizes / anchor_sizes).log().abs().amax(-1)
    is_within_ratio = log_size_ratio < log_size_ratio.new_tensor(max_size_ratio).log()
    # A box always matches its nearest anchor. The original trains a box without a match as background.
    is_nearest = log_size_ratio == log_size_ratio.amin((1, 2), keepdim=True)
    anchor_mask = is_within_ratio | is_nearest  # (G, L, A)

    grid_centers = (gt_bboxes[:, None, :2] + gt_bboxes[:, None, 2:]) / 2 / strides[:, None]
    neighbor_directions = torch.where(grid_centers % 1 < 0.5, -1, 1)
    # The center's cell, its nearest horizontal neighbor, and its nearest vertical neighbor.
    cell_offsets = neighbor_directions[:, :, None] * neighbor_directions.new_tensor([[0, 0], [1, 0], [0, 1]])
    cells = grid_centers.long()[:, :, None] + cell_offsets
    cell_mask = ((cells >= 0) & (cells < grid_sizes[:, None])).all(-1)  # (G, L, 3)

    pos_mask = cell_mask[..., None] & anchor_mask[:, :, None]
    gt_indices, level_indices, neighbor_indices, anchor_indices = pos_mask.nonzero(as_tuple=True)
    columns, rows = cells[gt_indices, level_indices, neighbor_indices].unbind(-1)
    cell_indices = compute_level_offsets(grid_sizes)[level_indices] + rows * grid_sizes[level_indices, 0] + columns
    prior_indices = cell_indices * anchor_sizes.shape[1] + anchor_indices
    return AnchorMatches(gt_indices, level_indices, prior_indices)

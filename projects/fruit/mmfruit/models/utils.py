"""Tensor utilities that the heads and assigners share."""

from collections.abc import Sequence

import torch
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torch import Tensor

# A prior is ignored if more than this fraction of its area lies inside an ignored box.
_IGNORE_IOF_THRESHOLD = 0.5


def concat_gt_instances(batch_gt_instances: Sequence[InstanceData]) -> tuple[Tensor, Tensor, Tensor]:
    """Concatenate the ground truth of a batch.

    Args:
        batch_gt_instances: The `bboxes` and `labels` of each image.

    Returns:
        `gt_bboxes` (G, 4), `gt_labels` (G,), and `batch_indices` (G,), the image of each box.
    """
    gt_bboxes = torch.cat([instances.bboxes for instances in batch_gt_instances])
    gt_labels = torch.cat([instances.labels for instances in batch_gt_instances])
    batch_indices = [index for index, instances in enumerate(batch_gt_instances) for _ in range(len(instances))]
    return gt_bboxes, gt_labels, gt_labels.new_tensor(batch_indices)


def flatten_predictions(pred_maps: Sequence[Tensor], num_outputs: int) -> Tensor:
    """Concatenate the levels of a head's output into one row per prior.

    Args:
        pred_maps: For each level, (B, priors per cell * num_outputs, H, W).
        num_outputs: The number of values that each prior predicts.

    Returns:
        The predictions (B, P, num_outputs) in float32, ordered by level, row, column and prior within the cell.
    """
    levels = [pred_map.permute(0, 2, 3, 1).reshape(pred_map.shape[0], -1, num_outputs) for pred_map in pred_maps]
    return torch.cat(levels, 1).float()


def get_grid_sizes(pred_maps: Sequence[Tensor]) -> Tensor:
    """Return the number of cells of each level.

    Args:
        pred_maps: For each level, (B, C, H, W).

    Returns:
        The sizes (L, 2) as columns and rows, on the device of `pred_maps`.
    """
    sizes = [(pred_map.shape[3], pred_map.shape[2]) for pred_map in pred_maps]
    return torch.tensor(sizes, device=pred_maps[0].device)


def compute_level_offsets(grid_sizes: Tensor) -> Tensor:
    """Compute where each level starts when the cells of all levels are numbered consecutively.

    Args:
        grid_sizes: The columns and rows (L, 2) of each level.

    Returns:
        The index (L,) of each level's first cell.
    """
    cell_counts = grid_sizes.prod(1)
    return cell_counts.cumsum(0) - cell_counts


def compute_ignore_mask(priors: Tensor, ignored_instances: InstanceData | None) -> Tensor:
    """Find the priors that lie mostly inside an ignored box, and so must not be trained as background.

    Args:
        priors: The priors' boxes (P, 4).
        ignored_instances: The ignored boxes of one image, if any.

    Returns:
        A boolean mask (P,).
    """
    if ignored_instances is None or not len(ignored_instances):
        return priors.new_zeros(len(priors), dtype=torch.bool)
    iofs = bbox_overlaps(priors, ignored_instances.bboxes, mode="iof")
    return iofs.amax(1) > _IGNORE_IOF_THRESHOLD

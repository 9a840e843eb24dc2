"""Assigning groups of images to splits, so that each split gets its fraction of every class."""

from collections.abc import Sequence

import numpy as np

from mmfruit.structures.annotations import ImageRecord

# The target size of `val`, and of `test`.
HELD_OUT_FRACTION = 0.1


def assign_stratified_splits(
    groups: Sequence[Sequence[ImageRecord]],
    fixed_splits: Sequence[str | None],
    held_out_splits: Sequence[str],
    classes: Sequence[str],
) -> list[str]:
    """Greedily assign each group to the split that is furthest below its target on what the group contains.

    Args:
        groups: The images of each group. The order breaks ties.
        fixed_splits: For each group, the split that it must keep, or None.
        held_out_splits: The splits to fill besides `train`.
        classes: The dataset's class names.

    Returns:
        Each group's split.
    """
    split_names = ["train", *held_out_splits]
    target_fractions = np.full(len(split_names), HELD_OUT_FRACTION)
    target_fractions[0] = 1 - HELD_OUT_FRACTION * len(held_out_splits)
    group_fractions = compute_stratum_fractions(groups, classes)
    stratum_weights = np.ones(group_fractions.shape[1])
    # The image count weighs as much as all other strata together.
    stratum_weights[-1] = len(stratum_weights) - 1

    splits = [split or "train" for split in fixed_splits]
    fixed_masks = [[split == name for split in fixed_splits] for name in split_names]
    split_fractions = np.array([group_fractions[mask].sum(0) for mask in fixed_masks])
    free_indices = [index for index in order_by_magnitude(group_fractions) if fixed_splits[index] is None]
    for index in free_indices:
        fractions = group_fractions[index]
        # For each split, the increase of sum(stratum_weights * split_fractions**2) / target_fraction. The total over
        # the splits is smallest when each has its target.
        costs = (2 * split_fractions + fractions) @ (stratum_weights * fractions) / target_fractions
        split_index = costs.argmin()
        split_fractions[split_index] += fractions
        splits[index] = split_names[split_index]

    for name in held_out_splits:
        movable_indices = [index for index in free_indices if splits[index] == "train"]
        if name not in splits and len(movable_indices) > 1:
            smallest_group_index = min(movable_indices, key=lambda index: len(groups[index]))
            splits[smallest_group_index] = name
    return splits


def compute_stratum_fractions(groups: Sequence[Sequence[ImageRecord]], classes: Sequence[str]) -> np.ndarray:
    """Return (G, C + 2): each group's fraction of each class's boxes, of the background images and of all images."""
    class_ids = {name: class_id for class_id, name in enumerate(classes)}
    counts = np.zeros((len(groups), len(classes) + 2))
    for group_counts, group in zip(counts, groups, strict=True):
        for record in group:
            for box in record.boxes:
                group_counts[class_ids[box.label]] += 1
        group_counts[-2] = sum(not record.boxes for record in group)
        group_counts[-1] = len(group)
    return counts / counts.sum(0).clip(1)


def order_by_magnitude(group_fractions: np.ndarray) -> list[int]:
    """Put large groups and rare classes first, while later groups can still compensate for them."""
    # Powers of two only, so that the given order still decides among ordinary images.
    magnitudes = np.floor(np.log2(group_fractions.max(1, initial=0)))
    return np.argsort(-magnitudes, kind="stable").tolist()

"""Splitting a dataset for cross-validation. K is the number of folds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from pathlib import Path

import numpy as np
from filelock import FileLock

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.groups import Link, assign_groups, find_links, read_thumbnails
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.data.issues import DatasetIssue
from mmfruit.data.sequence_blocks import find_overlapping_frames
from mmfruit.data.sequences import FrameSequence, find_sequences
from mmfruit.data.splits import has_declared_split
from mmfruit.data.stratification import assign_stratified_splits, compute_stratum_fractions, order_by_magnitude
from mmfruit.data.writer import write_dataset
from mmfruit.errors import InputError
from mmfruit.structures.annotations import ImageRecord

# A sequence is cut into blocks of at most this fraction of a fold, so that the folds can be balanced.
_MAX_BLOCK_FRACTION = 0.5


def split_into_folds(dataset: AnnotatedDataset, num_folds: int, group_by: str | None = None) -> list[AnnotatedDataset]:
    """Pool the dataset's splits, and assign its groups to folds of equal size, stratified by class.

    Args:
        dataset: The dataset as loaded.
        num_folds: K.
        group_by: `folder` to keep each directory in one fold.

    Returns:
        K copies of the dataset. In each, one fold is `test`, and a tenth of the other images is `val`. A frame that
        shows objects of a later split is in no split.
    """
    dataset, thumbnails = read_thumbnails(_drop_unlisted_images(dataset))
    records = dataset.records
    links = find_links(records, thumbnails, group_by)
    sequences = find_sequences(records, thumbnails, range(len(records)))
    max_block_size = len(records) if group_by else ceil(_MAX_BLOCK_FRACTION * len(records) / num_folds)
    group_links, crossing_links = _cut_sequences(sequences, links, max_block_size)
    dataset = assign_groups(dataset, group_links)

    groups = _list_groups(dataset)
    # One group more than the test fold's is needed for val, and another for train.
    if len(groups) < max(num_folds, 3):
        cause = f"{num_folds} folds need at least {max(num_folds, 3)} groups of near-duplicates, got {len(groups)}"
        raise InputError(dataset.root, cause)
    fold_indices = _assign_folds(groups, num_folds, dataset.classes)
    fold_datasets = []
    for test_fold_index in range(num_folds):
        other_groups = [group for group, index in zip(groups, fold_indices, strict=True) if index != test_fold_index]
        group_splits = assign_stratified_splits(other_groups, [None] * len(other_groups), ["val"], dataset.classes)
        splits_by_group = {group[0].group: split for group, split in zip(other_groups, group_splits, strict=True)}
        splits = {index: splits_by_group.get(record.group, "test") for index, record in enumerate(dataset.records)}
        splits = _remove_overlapping_frames(splits, sequences, crossing_links)
        fold_records = (replace(record, split=splits.get(index)) for index, record in enumerate(dataset.records))
        fold_datasets.append(dataset.with_records(fold_records))
    return fold_datasets


def write_fold(dataset: AnnotatedDataset, directory: Path) -> None:
    """Write a dataset that declares a fold's splits, for training to read, unless it exists.

    Args:
        dataset: An item of `split_into_folds`.
        directory: The dataset's directory, whose name is unique to `dataset`.
    """
    # Processes that run other rows of the study need the same fold.
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        if not directory.exists():
            write_dataset([record for record in dataset.records if record.split], dataset.classes, directory, "coco")


def _drop_unlisted_images(dataset: AnnotatedDataset) -> AnnotatedDataset:
    """An image that the declared splits omit may have been excluded on purpose."""
    if not has_declared_split(dataset):
        return dataset
    issues = [DatasetIssue(record.path, "is in no split; left out") for record in dataset.records if not record.split]
    return dataset.with_records((record for record in dataset.records if record.split), issues)


def _cut_sequences(
    sequences: Sequence[FrameSequence], links: Sequence[Link], max_block_size: int
) -> tuple[list[Link], list[Link]]:
    """Return the links that form the groups, and those of `links` that would join two blocks of cut sequences."""
    group_links: list[Link] = []
    block_ids: dict[int, int] = {}
    for sequence in sequences:
        blocks = np.array_split(sequence.indices, ceil(len(sequence.indices) / max_block_size))
        for block in map(np.ndarray.tolist, blocks):
            group_links += pairwise(block)
            if len(blocks) > 1:
                block_ids |= dict.fromkeys(block, block[0])
    crossing_links: list[Link] = []
    for first, second in links:
        is_crossing = first in block_ids and second in block_ids and block_ids[first] != block_ids[second]
        (crossing_links if is_crossing else group_links).append((first, second))
    return group_links, crossing_links


def _list_groups(dataset: AnnotatedDataset) -> list[list[ImageRecord]]:
    """The order is by content, so that the folds depend on neither the images' names nor their order."""
    records_by_group = defaultdict(list)
    for record in dataset.records:
        records_by_group[record.group].append(record)
    return sorted(records_by_group.values(), key=lambda group: min(map(compute_content_hash, group)))


def _assign_folds(groups: Sequence[Sequence[ImageRecord]], num_folds: int, classes: Sequence[str]) -> list[int]:
    """Greedily give each group to the fold that has the least of what the group contains."""
    group_fractions = compute_stratum_fractions(groups, classes)
    fold_fractions = np.zeros((num_folds, group_fractions.shape[1]))
    fold_indices = [0] * len(groups)
    for group_index in order_by_magnitude(group_fractions):
        fold_index = int((fold_fractions @ group_fractions[group_index]).argmin())
        fold_fractions[fold_index] += group_fractions[group_index]
        fold_indices[group_index] = fold_index
    return fold_indices


def _remove_overlapping_frames(
    splits: dict[int, str], sequences: Sequence[FrameSequence], crossing_links: Sequence[Link]
) -> dict[int, str]:
    """Return `splits` without the frames that show objects of `test`, and then without those that show `val`'s."""
    directed_links = [*crossing_links, *((second, first) for first, second in crossing_links)]
    for held_out_split in ("test", "val"):
        overlapping_indices = {second for first, second in directed_links if splits.get(first) == held_out_split}
        for sequence in sequences:
            overlapping_indices |= find_overlapping_frames(sequence, splits, [held_out_split])
        splits = {
            index: split
            for index, split in splits.items()
            if index not in overlapping_indices or split in {held_out_split, "test"}
        }
    return splits

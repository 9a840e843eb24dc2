"""Assigning every image to a split, for training and for testing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.groups import assign_groups, find_links, mark_leaks, read_thumbnails
from mmfruit.data.image_hashes import (
    PIXEL_HASH_PREFIX,
    compute_content_hash,
    compute_fingerprints,
    find_distinctive_images,
)
from mmfruit.data.issues import DatasetIssue
from mmfruit.data.sequence_blocks import GAP, SequenceSplitter, find_overlapping_frames
from mmfruit.data.sequences import find_sequences
from mmfruit.data.stratification import assign_stratified_splits
from mmfruit.structures.annotations import SPLITS, ImageRecord

# With fewer images, none is held out.
_MIN_IMAGES_TO_SPLIT = 10
# A history's values are split names, so a gap frame is stored as `train` under its hashes with this prefix.
_GAP_KEY_PREFIX = "gap:"


def has_declared_split(dataset: AnnotatedDataset) -> bool:
    """Return whether `dataset` has both `train` and `val` images."""
    return {record.split for record in dataset.records} >= {"train", "val"}


def merge_split_history(dataset: AnnotatedDataset, history: Mapping[str, str]) -> dict[str, str]:
    """Add a run's images to the `photo_splits` of its initial weights.

    Args:
        dataset: The result of `split_for_training`.
        history: The splits of earlier runs, by image hash.

    Returns:
        By image hash, the earliest split that each image has been in.
    """
    has_gaps = any(issue.kind == GAP for issue in dataset.issues)
    records = [record for record in dataset.records if record.split or has_gaps]
    content_hashes = [compute_content_hash(record) for record in records]
    fingerprints = compute_fingerprints(records, content_hashes)
    known_splits = find_known_splits(records, history)
    merged_history = dict(history)
    rows = zip(records, content_hashes, fingerprints, find_distinctive_images(fingerprints), known_splits, strict=True)
    for record, content_hash, fingerprint, is_distinctive, known_split in rows:
        keys = [content_hash, fingerprint.pixel_hash]
        if is_distinctive:
            keys.append(fingerprint.perceptual_hash)
        if not record.split:
            merged_history |= {_GAP_KEY_PREFIX + key: "train" for key in keys}
            continue
        for key in keys:
            splits = (record.split, "train" if known_split == GAP else known_split, merged_history.get(key))
            merged_history[key] = next(split for split in SPLITS if split in splits)
    return merged_history


def find_known_splits(records: Sequence[ImageRecord], history: Mapping[str, str]) -> list[str | None]:
    """Look images up by their bytes, then by their pixels, then by their perceptual hash.

    Args:
        records: The images.
        history: A checkpoint's `photo_splits`. One from release 0.3.0 has only hashes of bytes.

    Returns:
        For each image its split, `GAP`, or None if it is new.
    """
    if not history:
        return [None] * len(records)

    def look_up(keys: Iterable[str]) -> str | None:
        for key in keys:
            if key in history:
                return history[key]
            if _GAP_KEY_PREFIX + key in history:
                return GAP
        return None

    content_hashes = [compute_content_hash(record) for record in records]
    splits = [look_up([content_hash]) for content_hash in content_hashes]
    if any(key.startswith(PIXEL_HASH_PREFIX) for key in history):
        indices = [index for index, split in enumerate(splits) if split is None]
        fingerprints = compute_fingerprints([records[i] for i in indices], [content_hashes[i] for i in indices])
        for index, fingerprint in zip(indices, fingerprints, strict=True):
            splits[index] = look_up([fingerprint.pixel_hash]) or look_up(fingerprint.iter_perceptual_hashes())
    return splits


def split_for_training(
    dataset: AnnotatedDataset, history: Mapping[str, str] | None = None, group_by: str | None = None
) -> AnnotatedDataset:
    """Keep the dataset's declared splits, and create those that it lacks.

    Without any, groups are assigned 8:1:1, stratified by class. Without `val`, a tenth of `train` becomes it.

    Args:
        dataset: The dataset as loaded.
        history: The `photo_splits` of the initial or resumed weights. Their images keep their splits.
        group_by: `folder` to keep each directory in one split.

    Returns:
        The decodable images, with `group`, `split` and `leaked` set. A record whose split is None is not used.
    """
    dataset, thumbnails = read_thumbnails(dataset)
    records = dataset.records
    links = find_links(records, thumbnails, group_by)
    if has_declared_split(dataset):
        issues = [DatasetIssue(record.path, "is in no split; left out") for record in records if not record.split]
        return mark_leaks(assign_groups(dataset.with_records(records, issues), links))

    free_indices = _list_free_indices(records)
    held_out_splits = [split for split in SPLITS[1:] if not dataset.filter_split(split)]
    known_splits = _index_known_splits(records, free_indices, history or {})
    fixed_splits = {index: split for index, split in known_splits.items() if split in {"train", GAP, *held_out_splits}}
    if len(free_indices) < _MIN_IMAGES_TO_SPLIT:
        held_out_splits = []

    splitter = SequenceSplitter(records, fixed_splits, held_out_splits, len(free_indices))
    for sequence in find_sequences(records, thumbnails, free_indices):
        if group_by:
            links += pairwise(sequence.indices)
        else:
            links += splitter.split_sequence(sequence)
    dataset = assign_groups(dataset.with_records(records, splitter.issues), splitter.drop_crossing_links(links))
    dataset = _apply_splits(dataset, _assign_splits(dataset, splitter.splits, held_out_splits))
    if not dataset.filter_split("val"):
        message = "has too few distinct images to hold any out: no metric from it is a fair test"
        dataset = dataset.with_records(dataset.records, [DatasetIssue(dataset.root, message)])
    return mark_leaks(dataset)


def split_for_testing(dataset: AnnotatedDataset, history: Mapping[str, str]) -> AnnotatedDataset:
    """Restore the splits that training created. In a dataset that declares none, all new images are `test`.

    Args:
        dataset: The dataset as loaded.
        history: The `photo_splits` of the weights to test.

    Returns:
        The decodable images, with `group` and `split` set, and `leaked` on held-out images that the model has used.
    """
    dataset, thumbnails = read_thumbnails(dataset)
    dataset = assign_groups(dataset, find_links(dataset.records, thumbnails))
    records = dataset.records
    if has_declared_split(dataset):
        free_indices = []
        lookup_indices = [index for index, record in enumerate(records) if record.split in SPLITS[1:]]
    else:
        free_indices = _list_free_indices(records)
        lookup_indices = list(range(len(records)))
    known_splits = _index_known_splits(records, lookup_indices, history)
    splits = {index: known_splits[index] for index in free_indices if index in known_splits}

    overlapping_indices: set[int] = set()
    for sequence in find_sequences(records, thumbnails, free_indices) if splits else ():
        overlapping_indices |= find_overlapping_frames(sequence, splits, ["train", "val"])
    if not any(record.split for record in records):
        new_indices = [index for index in free_indices if index not in splits]
        splits |= {index: GAP if index in overlapping_indices else "test" for index in new_indices}
    dataset = _apply_splits(dataset, splits)

    checked_records = []
    issues = []
    for index, record in enumerate(dataset.records):
        cause = _describe_leak(record.split, known_splits.get(index), index in overlapping_indices)
        if cause:
            issues.append(DatasetIssue(record.path, f"is in {record.split}, but leaks: {cause}"))
        checked_records.append(replace(record, leaked=True) if cause else record)
    return mark_leaks(dataset.with_records(checked_records, issues))


def _describe_leak(split: str | None, known_split: str | None, overlaps_used_frame: bool) -> str | None:
    if split not in SPLITS[1:]:
        return None
    if known_split == GAP or (split == "test" and overlaps_used_frame):
        return "it shows objects of a neighboring frame that this model was trained or validated on"
    if known_split and SPLITS.index(known_split) < SPLITS.index(split):
        return f"this model had it in {known_split}"
    return None


def _list_free_indices(records: Sequence[ImageRecord]) -> list[int]:
    """List the records that a dataset without declared splits does not hold out itself."""
    return [index for index, record in enumerate(records) if record.split in {"train", None}]


def _index_known_splits(
    records: Sequence[ImageRecord], indices: Sequence[int], history: Mapping[str, str]
) -> dict[int, str]:
    splits = find_known_splits([records[index] for index in indices], history)
    return {index: split for index, split in zip(indices, splits, strict=True) if split}


def _assign_splits(
    dataset: AnnotatedDataset, fixed_splits: Mapping[int, str], held_out_splits: Sequence[str]
) -> dict[int, str]:
    """Return the split or `GAP` of each free record, by index. A new image follows the fixed ones of its group."""
    records = dataset.records
    indices_by_group = defaultdict(list)
    for index in _list_free_indices(records):
        indices_by_group[records[index].group].append(index)

    def get_fixed_split(indices: Sequence[int]) -> str | None:
        member_splits = {fixed_splits.get(index) for index in indices}
        return next((split for split in (*SPLITS, GAP) if split in member_splits), None)

    gap_groups = [indices for indices in indices_by_group.values() if get_fixed_split(indices) == GAP]
    groups = [indices for indices in indices_by_group.values() if get_fixed_split(indices) != GAP]
    # The content hashes are the seed, so that neither the images' names nor their order matter.
    groups.sort(key=lambda indices: min(compute_content_hash(records[index]) for index in indices))
    group_splits = assign_stratified_splits(
        [[records[index] for index in indices] for indices in groups],
        [get_fixed_split(indices) for indices in groups],
        held_out_splits if len(groups) > len(held_out_splits) else [],
        dataset.classes,
    )
    splits = {index: GAP for indices in gap_groups for index in indices}
    for indices, split in zip(groups, group_splits, strict=True):
        splits |= dict.fromkeys(indices, split)
    return splits | dict(fixed_splits)


def _apply_splits(dataset: AnnotatedDataset, splits: Mapping[int, str]) -> AnnotatedDataset:
    """Set the records' splits by index. Gap frames get None, and one issue of kind `GAP` in all."""
    records = list(dataset.records)
    for index, split in splits.items():
        records[index] = replace(records[index], split=None if split == GAP else split)
    num_gap_frames = list(splits.values()).count(GAP)
    message = f"{num_gap_frames} frames are left out, because they show objects of a neighboring block of frames"
    return dataset.with_records(records, [DatasetIssue(dataset.root, message, kind=GAP)] if num_gap_frames else [])

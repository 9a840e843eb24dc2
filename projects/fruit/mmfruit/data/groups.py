"""Groups of images that must stay in one split, and the leaks where a declared split separates them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import batched, chain

import numpy as np

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.duplicates import THUMBNAIL_SIZE, find_duplicate_pairs
from mmfruit.data.issues import DatasetIssue
from mmfruit.errors import InputError
from mmfruit.media.image_io import create_decoder_pool, read_thumbnail
from mmfruit.structures.annotations import SPLITS, ImageRecord
from mmfruit.utils.progress import create_progress_bar

# Roboflow names the augmented copies of an image NAME.rf.HASH.
ROBOFLOW_SEPARATOR = ".rf."
# Images per task of the decoder pool.
_DECODE_BATCH_SIZE = 8

# The indices of two records that belong to one group.
type Link = tuple[int, int]


def read_thumbnails(dataset: AnnotatedDataset) -> tuple[AnnotatedDataset, np.ndarray]:
    """Decode every image.

    Args:
        dataset: The images.

    Returns:
        The dataset with an issue instead of a record for each corrupt image, and the remaining records'
        thumbnails, (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8.
    """
    records: list[ImageRecord] = []
    issues = []
    thumbnails = np.empty((len(dataset.records), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
    batches = batched(dataset.records, _DECODE_BATCH_SIZE, strict=False)
    with create_decoder_pool() as pool:
        results = chain.from_iterable(pool.map(_read_thumbnail_batch, batches, buffersize=32))
        progress_bar = create_progress_bar(dataset.records, desc="compare", unit="image", leave=False)
        for record, result in zip(progress_bar, results, strict=True):
            if isinstance(result, DatasetIssue):
                issues.append(result)
            else:
                thumbnails[len(records)] = result
                records.append(record)
    return dataset.with_records(records, issues), thumbnails[: len(records)]


def _read_thumbnail_batch(records: Sequence[ImageRecord]) -> list[np.ndarray | DatasetIssue]:
    results: list[np.ndarray | DatasetIssue] = []
    for record in records:
        try:
            results.append(read_thumbnail(record.path, THUMBNAIL_SIZE))
        except InputError as error:
            results.append(DatasetIssue.from_error(error))
    return results


def find_links(records: Sequence[ImageRecord], thumbnails: np.ndarray, group_by: str | None = None) -> list[Link]:
    """Link near-duplicates, and Roboflow's augmented copies of one image.

    Args:
        records: The images.
        thumbnails: Their thumbnails, from `read_thumbnails`.
        group_by: `folder` to also link the images of each directory.

    Returns:
        Pairs of indices into `records`.
    """
    if group_by not in {None, "folder"}:
        raise InputError("group_by", f"expected 'folder' or None, got {group_by!r}")
    links = [(first, second) for first, second in find_duplicate_pairs(thumbnails).tolist()]
    first_index_by_key: dict[Hashable, int] = {}
    for index, record in enumerate(records):
        source_name, separator, _ = record.path.name.partition(ROBOFLOW_SEPARATOR)
        if separator:
            links.append((first_index_by_key.setdefault(source_name, index), index))
        if group_by:
            links.append((first_index_by_key.setdefault(record.path.parent, index), index))
    return links


def find_components(num_nodes: int, links: Iterable[Link]) -> list[int]:
    """Find the connected components of a graph by union-find. SciPy is not a runtime dependency.

    Args:
        num_nodes: The number of nodes.
        links: The edges.

    Returns:
        For each node, the lowest index in its component.
    """
    parents = list(range(num_nodes))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for link in links:
        lower_root, higher_root = sorted(map(find_root, link))
        parents[higher_root] = lower_root
    return [find_root(node) for node in range(num_nodes)]


def assign_groups(dataset: AnnotatedDataset, links: Iterable[Link]) -> AnnotatedDataset:
    """Give linked images the same `group`.

    Args:
        dataset: The images.
        links: Pairs of indices into its records.

    Returns:
        The dataset with every record's `group` set.
    """
    group_ids = find_components(len(dataset.records), links)
    pairs = zip(dataset.records, group_ids, strict=True)
    return dataset.with_records(replace(record, group=group_id) for record, group_id in pairs)


def mark_leaks(dataset: AnnotatedDataset) -> AnnotatedDataset:
    """Flag each held-out image whose group has an image in an earlier split.

    Args:
        dataset: The images, with groups and splits assigned.

    Returns:
        The dataset with `leaked` set on those records, and an issue for each.
    """
    # For each group, its first record in each split.
    group_members: dict[int | None, dict[str | None, ImageRecord]] = defaultdict(dict)
    for record in dataset.records:
        group_members[record.group].setdefault(record.split, record)
    records = []
    issues = []
    for record in dataset.records:
        earlier_splits = SPLITS[: SPLITS.index(record.split)] if record.split else ()
        members = group_members[record.group]
        source = next((members[split] for split in earlier_splits if split in members), None)
        if source:
            source_path = source.path.relative_to(dataset.root)
            message = f"is in {record.split}, but leaks: {source_path} in {source.split} is in the same group"
            issues.append(DatasetIssue(record.path, message, kind="leak"))
        records.append(replace(record, leaked=True) if source else record)
    return dataset.with_records(records, issues)

"""The result of `data check`, as JSON data."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.issues import DatasetIssue
from mmfruit.reports.dataset_text import SIZE_PERCENTILES
from mmfruit.structures.annotations import SPLITS, ImageRecord

if TYPE_CHECKING:
    from mmfruit.evaluation.label_errors import Suspect


def compute_box_sizes(dataset: AnnotatedDataset) -> dict[str, list[float]]:
    """Return, by class name, the square root of the area in pixels of each box that is in a split and not ignored."""
    sizes_by_class: dict[str, list[float]] = {name: [] for name in dataset.classes}
    boxes = (box for record in dataset.records if record.split for box in record.boxes)
    for box in boxes:
        if not box.ignored:
            area = (box.x1 - box.x0) * (box.y1 - box.y0)
            sizes_by_class[box.label].append(area**0.5)
    return sizes_by_class


def summarize_dataset(dataset: AnnotatedDataset, split_was_made: bool) -> dict[str, Any]:
    """Count a dataset's images and boxes, and list its issues.

    Args:
        dataset: The dataset, with its splits assigned.
        split_was_made: Whether the splits were assigned here instead of declared by the dataset.

    Returns:
        The object that `data check --json` prints.
    """
    records_by_split = {split: records for split in SPLITS if (records := dataset.filter_split(split))}
    used_records = [record for record in dataset.records if record.split]
    sizes_by_class = compute_box_sizes(dataset)
    group_count = len({record.group for record in used_records})
    return {
        "images": len(used_records),
        "boxes": {name: len(sizes) for name, sizes in sizes_by_class.items()},
        "splits": {split: len(records) for split, records in records_by_split.items()},
        "split_was_made": split_was_made,
        "boxes_by_split": {
            split: _count_boxes(records, dataset.classes) for split, records in records_by_split.items()
        },
        "box_sides": {name: _compute_percentiles(sizes) for name, sizes in sizes_by_class.items() if sizes},
        "background_images": sum(not record.boxes for record in used_records),
        "ignored_boxes": sum(box.ignored for record in used_records for box in record.boxes),
        "copies": len(used_records) - group_count,
        "problems": [_summarize_issue(issue) for issue in dataset.issues],
    }


def _summarize_issue(issue: DatasetIssue) -> dict[str, Any]:
    entry = {"file": issue.file.as_posix(), "message": issue.message, "level": issue.level.name.lower()}
    return {**entry, "box": _round_box(issue.box)} if issue.box else entry


def summarize_suspect(suspect: Suspect) -> dict[str, Any]:
    """Return `suspect` as an entry of `suspects` in `data check --json`."""
    return {
        "image": suspect.record.path.as_posix(),
        "kind": suspect.kind.value,
        "box": _round_box(suspect.box[1:5]),
        "score": round(suspect.score, 4),
        "label": suspect.gt_box.label if suspect.gt_box else None,
        "suggested_label": suspect.suggested_box.label,
        "suggested_box": _round_box(suspect.suggested_box[1:5]),
    }


def _round_box(box: Sequence[float]) -> list[float]:
    return [round(coordinate, 2) for coordinate in box]


def _count_boxes(records: list[ImageRecord], classes: tuple[str, ...]) -> dict[str, int]:
    box_counts = Counter(box.label for record in records for box in record.boxes if not box.ignored)
    return {name: box_counts[name] for name in classes}


def _compute_percentiles(sizes: list[float]) -> dict[str, float]:
    return {key: round(float(np.percentile(sizes, percentile)), 1) for key, percentile in SIZE_PERCENTILES.items()}

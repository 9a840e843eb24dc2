"""Combining several datasets into one, and several classes into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import has_declared_split, split_for_training
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box, ImageRecord

# A model with this one class detects fruit of any kind.
ANY_FRUIT_CLASS = "fruit"
# The optional keys of an entry of `sources`.
_SOURCE_FACTORS = ("weight", "box_scale")


def merge_fruit_classes(dataset: AnnotatedDataset, classes: Sequence[str] | None) -> AnnotatedDataset:
    """Relabel every box as `fruit` for a model whose only class is `fruit`.

    Args:
        dataset: A dataset. One that has a `fruit` class itself is not changed, since its other classes are not fruit.
        classes: The model's classes, if they are known.

    Returns:
        The relabeled dataset, or `dataset`.
    """
    if list(classes or ()) != [ANY_FRUIT_CLASS] or ANY_FRUIT_CLASS in dataset.count_boxes_by_class():
        return dataset
    records = tuple(
        replace(record, boxes=tuple(box._replace(label=ANY_FRUIT_CLASS) for box in record.boxes))
        for record in dataset.records
    )
    return replace(dataset, classes=(ANY_FRUIT_CLASS,), records=records)


def load_sources(
    data_root: str,
    sources: Sequence[Mapping[str, Any]] | None,
    classes: Sequence[str] | None = None,
    history: Mapping[str, str] | None = None,
    group_by: str | None = None,
) -> AnnotatedDataset:
    """Load the dataset at `data_root`, or several below it as one. Classes are matched by name.

    Args:
        data_root: A directory.
        sources: For each dataset, its `directory` relative to `data_root` and, optionally, the `weight` by which its
            images are sampled and the `box_scale` by which its boxes are resized about their centers.
        classes: The model's classes, for `merge_fruit_classes`.
        history: For `split_for_training`, which splits each of `sources` that declares no splits.
        group_by: The same.

    Returns:
        The dataset. With `sources`, it has declared splits unless every source is too small to split.
    """
    if not sources:
        return merge_fruit_classes(load_dataset(data_root), classes)
    _validate_sources(data_root, sources)
    datasets = []
    records: list[ImageRecord] = []
    for source in sources:
        dataset = merge_fruit_classes(load_dataset(Path(data_root, source["directory"])), classes)
        if not has_declared_split(dataset):
            dataset = split_for_training(dataset, history, group_by)
        datasets.append(dataset)
        for record in dataset.records:
            boxes = tuple(_scale_box(box, source.get("box_scale", 1)) for box in record.boxes)
            records.append(replace(record, boxes=boxes, weight=source.get("weight", 1)))
    class_names = dict.fromkeys(name for dataset in datasets for name in dataset.classes)
    issues = [issue for dataset in datasets for issue in dataset.issues]
    return AnnotatedDataset(Path(data_root), tuple(class_names), ()).with_records(records, issues)


def _validate_sources(data_root: str, sources: Sequence[Mapping[str, Any]]) -> None:
    directories: list[Path] = []
    for index, source in enumerate(sources):
        key = f"sources.{index}"
        if not isinstance(source, Mapping) or source.keys() - {*_SOURCE_FACTORS} != {"directory"}:
            raise InputError(key, f"expected `directory` and optionally {' and '.join(_SOURCE_FACTORS)}, got {source}")
        for name in source.keys() & {*_SOURCE_FACTORS}:
            if not (isinstance(source[name], int | float) and source[name] > 0):
                raise InputError(f"{key}.{name}", f"expected a positive number, got {source[name]!r}")
        if not Path(data_root, source["directory"]).is_relative_to(data_root):
            raise InputError(f"{key}.directory", f"expected a path below {data_root}, got {source['directory']}")
        directory = Path(data_root, source["directory"]).resolve()
        for other in directories:
            if directory.is_relative_to(other) or other.is_relative_to(directory):
                raise InputError(directory, f"overlaps the dataset at {other}; give each dataset once")
        directories.append(directory)


def _scale_box(box: Box, scale: float) -> Box:
    x_margin = (box.x1 - box.x0) * (1 - scale) / 2
    y_margin = (box.y1 - box.y0) * (1 - scale) / 2
    return box._replace(x0=box.x0 + x_margin, y0=box.y0 + y_margin, x1=box.x1 - x_margin, y1=box.y1 - y_margin)

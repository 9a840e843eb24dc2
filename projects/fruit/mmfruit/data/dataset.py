"""The dataset that every annotation format is read into."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mmfruit.data.issues import DatasetIssue
from mmfruit.errors import InputError
from mmfruit.structures.annotations import SPLITS, ImageRecord


@dataclass(frozen=True, slots=True)
class AnnotatedDataset:
    """An immutable, parsed dataset.

    Args:
        root: The dataset's directory. Every record's path starts with it.
        classes: The class names, declared ones first.
        records: One record per usable image.
        issues: What was assumed, skipped or rejected, sorted by decreasing severity.
    """

    root: Path
    classes: tuple[str, ...]
    records: tuple[ImageRecord, ...]
    issues: tuple[DatasetIssue, ...] = ()

    def with_records(self, records: Iterable[ImageRecord], new_issues: Iterable[DatasetIssue] = ()) -> Self:
        """Return a copy with other records.

        Args:
            records: The records of the copy.
            new_issues: Issues to add to the existing ones. Duplicates are dropped.

        Raises:
            EmptyDatasetError: If `records` is empty.
        """
        unique_issues = dict.fromkeys([*self.issues, *new_issues])
        issues = sorted(unique_issues, key=lambda issue: -issue.level)
        dataset = replace(self, records=tuple(records), issues=tuple(issues))
        if not dataset.records:
            error = EmptyDatasetError(issues[0].file, issues[0].message)
            error.dataset = dataset
            raise error
        return dataset

    def filter_split(self, name: str | None) -> list[ImageRecord]:
        """Return the records of the split `name`, which may be none."""
        return [record for record in self.records if record.split == name]

    def select_split(self, split: str) -> list[ImageRecord]:
        """Return the records of `split`, and raise `InputError` if there are none."""
        if records := self.filter_split(split):
            return records
        available_splits = ", ".join(name for name in SPLITS if self.filter_split(name))
        raise InputError(self.root, f"has no {split} images, only {available_splits}")

    def count_boxes_by_class(self) -> Counter[str]:
        """Return the number of boxes of each class name, including ignored boxes."""
        return Counter(box.label for record in self.records for box in record.boxes)

    def validate_classes(self, classes: Sequence[str]) -> None:
        """Raise `InputError` for a box whose label is not in `classes`: classes are matched by name."""
        for record in self.records:
            for box in record.boxes:
                if box.label not in classes:
                    raise InputError(record.path, f"is labelled {box.label!r}, but the classes are {list(classes)}")

    def __deepcopy__(self, memo: object) -> Self:
        # MMEngine deep-copies its configs many times, and the dataset is immutable.
        return self


class EmptyDatasetError(InputError):
    """No image is usable. The message is the most severe issue, and `dataset.issues` lists all of them."""

    dataset: AnnotatedDataset

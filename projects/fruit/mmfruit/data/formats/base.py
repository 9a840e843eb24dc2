"""Annotations as their files state them, before they are checked against the images."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from math import isfinite, nan
from pathlib import Path
from typing import Any
from unicodedata import category, normalize

from mmfruit.data.issues import DatasetIssue, Severity
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

# The zero-width space and the byte order mark.
_INVISIBLE_CHARACTERS = "\u200b\ufeff"


@dataclass(slots=True)
class RawImageAnnotation:
    """The annotations of one image in one file.

    Args:
        image_path: The image.
        file: The annotation file.
        boxes: The boxes, in the file's coordinates.
        size: The image width and height that the file states, if any.
        is_normalized: Whether the coordinates are fractions of the image size.
        is_exif_transposed: Whether the coordinates are known to refer to the EXIF-transposed image.
        split: The split that the file declares for the image, if any.
    """

    image_path: Path
    file: Path
    boxes: list[Box]
    size: tuple[float, float] | None = None
    is_normalized: bool = False
    is_exif_transposed: bool = False
    split: str | None = None


@dataclass(slots=True)
class RawAnnotations:
    """What the readers collect from one dataset.

    Args:
        classes: The class names that files declare, in their order.
        images: One entry per image and annotation file.
        issues: What was assumed, skipped or rejected.
    """

    classes: list[str] = field(default_factory=list)
    images: list[RawImageAnnotation] = field(default_factory=list)
    issues: list[DatasetIssue] = field(default_factory=list)

    def add_note(self, file: Path, message: str) -> None:
        """Record how something in `file` was handled."""
        self.issues.append(DatasetIssue(file, message))

    def add_skipped_shape(self, file: Path, shape_type: object) -> None:
        """Record that `file` has a point, a line or another shape that gives no box."""
        self.add_note(file, f"a shape of type {shape_type!r} has no area; left out")

    def add_missing_image(self, file: Path, image_name: str | None = None) -> None:
        """Record that `image_name`, by default the stem of `file`, is not in the dataset."""
        message = f"its image {image_name or file.stem} is missing; left out"
        self.issues.append(DatasetIssue(file, message, Severity.FAILED, kind="missing image"))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an `InputError` from the block and continue, so that one pass reports every bad file."""
        try:
            yield
        except InputError as error:
            self.issues.append(DatasetIssue(Path(error.source), error.cause, Severity.ERROR))


def parse_number(value: object, file: Path, location: str) -> float:
    """Return `value` as a finite float. `file` and `location` name it in the error."""
    try:
        # No coordinate is written with a thousands separator, so a comma is a decimal separator.
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = nan
    if not isfinite(number):
        raise InputError(file, f"{location}: expected a number, got {value!r:.40}")
    return number


def parse_numbers(values: Sequence[Any], file: Path, location: str) -> list[float]:
    """Return `parse_number` of each of `values`, without a call per value when all are well formed."""
    with suppress(TypeError, ValueError, OverflowError):
        numbers = list(map(float, values))
        if isfinite(sum(numbers)):
            return numbers
    return [parse_number(value, file, location) for value in values]


def parse_size(width: object, height: object, file: Path) -> tuple[float, float] | None:
    """Return the image size stated in `file`, or None if it is absent or zero."""
    size = parse_number(width or 0, file, "width"), parse_number(height or 0, file, "height")
    return size if min(size) > 0 else None


def parse_label(value: object, file: Path, location: str) -> str:
    """Return `value` as a class name that is not blank. `file` and `location` name it in the error."""
    if not isinstance(value, str | int | float) or not normalize_class_name(str(value)):
        raise InputError(file, f"{location}: expected a class name, got {value!r:.40}")
    return str(value)


@cache
def normalize_class_name(name: str) -> str:
    """Return `name` without what is invisible: surrounding spaces, the type of a space, and control characters."""
    characters = re.sub(r"\s", " ", normalize("NFC", name))
    visible_characters = (
        character for character in characters if category(character) != "Cc" and character not in _INVISIBLE_CHARACTERS
    )
    return "".join(visible_characters).strip()


def is_true(flag: object) -> bool:
    """Return whether `flag` is one of the ways in which annotation files write true."""
    return bool(flag) and str(flag).strip().lower() in {"1", "1.0", "true", "yes"}

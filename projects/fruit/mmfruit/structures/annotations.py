"""Annotation records, which every format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

SPLITS = ("train", "val", "test")


class Box(NamedTuple):
    """One ground truth box. A study's dataset hash depends on the order of the fields.

    Args:
        label: The class name.
        x0: The left edge.
        y0: The top edge.
        x1: The right edge.
        y1: The bottom edge.
        ignored: Whether the box counts as neither a true positive nor a false negative.
        crowd: Whether an ignored box covers many objects, and so matches any number of detections.
    """

    label: str
    x0: float
    y0: float
    x1: float
    y1: float
    ignored: bool = False
    crowd: bool = False


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """An annotated image.

    Args:
        path: The image file.
        width: The width of the EXIF-transposed image, in pixels.
        height: Its height, in pixels.
        boxes: The ground truth, in pixels of the EXIF-transposed image.
        split: One of `SPLITS`, or None if the image is in no split.
        group: The same value for near-duplicates of one image; None before grouping.
        leaked: Whether the image's group also has an image in an earlier split.
        weight: The factor by which training on crops samples this image more often.
    """

    path: Path
    width: int
    height: int
    boxes: tuple[Box, ...]
    split: str | None = None
    group: int | None = None
    leaked: bool = False
    weight: float = 1

    def get_xyxy(self) -> np.ndarray:
        """Return the box coordinates as (N, 4) float32."""
        return np.array([box[1:5] for box in self.boxes], np.float32).reshape(-1, 4)

    def get_labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return each box's index in `classes`, as (N,) int64."""
        return np.array([classes.index(box.label) for box in self.boxes], np.int64)

    def get_ignore_flags(self) -> np.ndarray:
        """Return whether each box is ignored, as (N,) bool."""
        return np.array([box.ignored for box in self.boxes], bool)

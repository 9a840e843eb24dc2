"""Constrained types of the metadata that checkpoints and exports both store, for `msgspec.convert` to validate."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from msgspec import Meta

# Beyond this, a single input image takes gigabytes.
_MAX_INPUT_SIZE = 16384

type ClassNames = Annotated[list[str], Meta(min_length=1)]
type InputSize = Annotated[int, Meta(ge=1, le=_MAX_INPUT_SIZE)]
type Fraction = Annotated[float, Meta(ge=0, le=1)]
# The split of each training image, by content hash.
type ImageSplits = dict[str, Annotated[str, Meta(pattern=r"\A(train|val|test)\Z")]]
type _ImageDimension = Annotated[int, Meta(ge=1)]


class _StoredTransform(TypedDict, total=False):
    box_size_range: tuple[float, float] | None


class StoredRunConfig(TypedDict, total=False):
    """The keys of a stored run config that inference reads."""

    photo_size: tuple[_ImageDimension, _ImageDimension] | None
    keep_ratio: bool | int | None
    train_pipeline: list[_StoredTransform] | None


def find_max_train_box_size(run_config: Mapping[str, Any]) -> float | None:
    """Return the upper end of the `box_size_range` that a validated `StoredRunConfig` trained with, if it has one."""
    size_ranges = (step.get("box_size_range") for step in run_config.get("train_pipeline") or ())
    return max((size_range[1] for size_range in size_ranges if size_range), default=None)


def validate_unique(class_names: list[str]) -> None:
    """Raise `ValueError` if a name in `class_names` is repeated."""
    if repeated_names := [name for name, count in Counter(class_names).items() if count > 1]:
        raise ValueError(f"expected distinct `classes`, got {repeated_names[0]!r} more than once")

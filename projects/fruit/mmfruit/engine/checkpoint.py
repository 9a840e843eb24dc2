"""The checkpoint format: MMEngine's keys, reduced to tensors and built-in types, so that loading one runs no code."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from mmfruit.errors import InputError
from mmfruit.pretrained import resolve_weights_path
from mmfruit.utils.atomic_write import atomic_write

FORMAT_VERSION = 1

type Checkpoint = dict[str, Any]
type StateDict = dict[str, torch.Tensor]


@dataclass(frozen=True)
class CheckpointMetadata:
    """What a checkpoint stores under `meta.mmfruit`.

    Build nothing from the two configs directly: `engine.config.validation` returns them validated.

    Args:
        score_threshold: The score threshold that was selected on the validation split.
        image_splits: The split of each image that the weights' runs used, by content hash.
        run_config: The run's unresolved config, without local paths.
        detector_config: The resolved `model`, `test_pipeline`, `classes` and `input_size`.
    """

    score_threshold: float
    image_splits: dict[str, str] = field(default_factory=dict)
    run_config: dict[str, Any] = field(default_factory=dict)
    detector_config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Return the metadata of `checkpoint`, as `read_checkpoint` returns it."""
        stored = checkpoint["meta"]["mmfruit"]
        return cls(stored["score_threshold"], stored["photo_splits"], stored["config"], stored["detector"])

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `meta.mmfruit`."""
        return {
            "format": FORMAT_VERSION,
            "config": self.run_config,
            "detector": self.detector_config,
            "score_threshold": self.score_threshold,
            "photo_splits": self.image_splits,
        }

    @property
    def classes(self) -> list[str]:
        return list(self.detector_config["classes"])

    @property
    def keep_ratio(self) -> bool:
        return bool(self.run_config.get("keep_ratio"))

    @property
    def train_image_size(self) -> list[int] | None:
        """The width and height of the median training image, in pixels."""
        return self.run_config.get("photo_size")


def to_builtin_types(value: Any) -> Any:
    """Return `value` as CPU tensors and built-in types, which `torch.load(weights_only=True)` accepts."""
    match value:
        case torch.Tensor():
            return value.detach().cpu()
        case np.generic() | np.ndarray():
            return value.tolist()
        case Mapping():
            return {key: to_builtin_types(item) for key, item in value.items()}
        case list():
            return [to_builtin_types(item) for item in value]
        case tuple():
            return tuple(to_builtin_types(item) for item in value)
        case PathLike():
            return str(value)
        case None | str() | int() | float():
            return value
    raise InputError(repr(value), "a checkpoint stores built-in types only; in a config, name a class by a string")


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path` atomically."""
    # Serialized in memory, because torch.save reports a full disk as a RuntimeError.
    buffer = BytesIO()
    torch.save(to_builtin_types(checkpoint), buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    """Read a checkpoint without running any code from it.

    Args:
        path: A checkpoint file, or the name of a pretrained model.

    Returns:
        The file's contents, with valid `CheckpointMetadata`.
    """
    path = resolve_weights_path(path, ".pth")
    if not Path(path).is_file():
        raise InputError(path, "expected a checkpoint such as best.pth" if Path(path).exists() else "no such file")
    if not zipfile.is_zipfile(path):
        raise InputError(path, "not a checkpoint, or truncated")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["meta"]["mmfruit"]["format"]
    except pickle.UnpicklingError:
        raise InputError(path, "holds Python objects, which could run code: not an mmfruit checkpoint") from None
    except RuntimeError, EOFError:
        raise InputError(path, "not a checkpoint, or corrupt") from None
    except LookupError, TypeError:
        raise InputError(path, "not an mmfruit checkpoint") from None
    if version != FORMAT_VERSION:
        raise InputError(path, f"has format {version}, and this release reads {FORMAT_VERSION}: upgrade mmfruit")
    _validate_contents(checkpoint, path)
    # `Runner.resume` would execute this text.
    checkpoint["meta"].pop("config", None)
    return checkpoint


def _validate_contents(checkpoint: Checkpoint, path: object) -> None:
    stored = checkpoint["meta"]["mmfruit"]
    for key in ("config", "detector", "photo_splits"):
        if not isinstance(stored.get(key), dict):
            raise InputError(path, f"meta.mmfruit.{key} must be a dict, got {type(stored.get(key)).__name__}")
    threshold = stored.get("score_threshold")
    if not (isinstance(threshold, int | float) and 0 <= threshold <= 1):
        raise InputError(path, f"meta.mmfruit.score_threshold must be a number in [0, 1], got {threshold!r}")
    state_dict = checkpoint.get("state_dict")
    if not (isinstance(state_dict, dict) and all(map(torch.is_tensor, state_dict.values()))):
        raise InputError(path, "state_dict must be a dict of tensors")


def load_weights(model: nn.Module, checkpoint: Checkpoint, path: object) -> None:
    """Load the weights of `checkpoint` into `model`. If a name or shape differs, the error names `path`."""
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    shapes = {name: tensor.shape for name, tensor in checkpoint["state_dict"].items()}
    mismatches = sorted({str(name) for name, _ in expected_shapes.items() ^ shapes.items()})
    if mismatches:
        cause = f"{len(mismatches)} weights differ in name or shape, such as {mismatches[0]}"
        raise InputError(path, f"is another model's checkpoint: {cause}")
    model.load_state_dict(checkpoint["state_dict"])

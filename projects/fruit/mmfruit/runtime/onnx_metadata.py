"""The export format: an ONNX file with MMDeploy's input and outputs, and its preprocessing and NMS as metadata."""

import json
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import onnx
from google.protobuf.message import DecodeError, Message
from msgspec import Meta

from mmfruit.errors import InputError
from mmfruit.structures.box_ops import IoUType
from mmfruit.structures.metadata_types import (
    ClassNames,
    Fraction,
    ImageSplits,
    InputSize,
    StoredRunConfig,
    validate_unique,
)

FORMAT_VERSION = 1
# The graph's input, as MMDeploy names it.
INPUT = "input"
# The graph's outputs, as MMDeploy names them.
OUTPUTS = ("dets", "labels")
# An internal (1,) tensor: the score threshold.
SCORE_THRESHOLD = "score_threshold"
# An internal (N, 6) tensor: the boxes, scores and labels that go into NMS.
CANDIDATES = "candidates"
_METADATA_KEY = "mmfruit"

type _ChannelMeans = Annotated[list[Annotated[float, Meta(ge=-1e6, le=1e6)]], Meta(min_length=3, max_length=3)]
type _ChannelDeviations = Annotated[list[Annotated[float, Meta(ge=1e-6, le=1e6)]], Meta(min_length=3, max_length=3)]
type _Count = Annotated[int, Meta(ge=0)]


@dataclass(frozen=True, kw_only=True)
class ExportMetadata:
    """What the runtime needs besides the graph. The field names are the stored keys."""

    classes: ClassNames
    input_size: InputSize
    keep_ratio: bool
    # In the order of the network's input channels, as is `std`.
    mean: _ChannelMeans
    std: _ChannelDeviations
    bgr_to_rgb: bool
    nms_measure: IoUType
    nms_threshold: Annotated[float, Meta(ge=-2, le=2)]
    # Whether NMS is class-agnostic.
    one_box_per_fruit: bool
    # The maximum number of detections per image.
    most_boxes: Annotated[int, Meta(ge=1)] | None
    score_threshold: Fraction
    precision: Literal["float32", "int8"]
    parameters: _Count
    macs: _Count
    photo_splits: ImageSplits
    # The training run's config. Nothing is built from it.
    config: dict[str, Any]


def write_export(model: onnx.ModelProto, metadata: ExportMetadata, path: Path) -> None:
    """Store `metadata` in `model`, and write the model to `path`."""
    document = {"format": FORMAT_VERSION} | asdict(metadata)
    onnx.helper.set_model_props(model, {_METADATA_KEY: json.dumps(document)})
    path.write_bytes(model.SerializeToString())


def read_export(path: str | PathLike[str]) -> tuple[onnx.ModelProto, ExportMetadata]:
    """Read and validate an export.

    Args:
        path: An ONNX file written by `mmfruit export`.

    Returns:
        The model, which references no other file, and its metadata.
    """
    if not Path(path).is_file():
        raise InputError(path, "expected an export such as model.onnx" if Path(path).exists() else "no such file")
    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
    except DecodeError:
        raise InputError(path, "not an ONNX file, or truncated") from None
    metadata = _parse_metadata(model, path)
    _validate_self_contained(model, path)
    _validate_input_shape(model, metadata, path)
    return model, metadata


def is_export(path: Path) -> bool:
    """Whether `path` is an ONNX file with mmfruit's metadata."""
    try:
        return _get_metadata_text(onnx.load_model_from_string(path.read_bytes())) is not None
    except DecodeError:
        return False


def _get_metadata_text(model: onnx.ModelProto) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY), None)


def _parse_metadata(model: onnx.ModelProto, path: object) -> ExportMetadata:
    text = _get_metadata_text(model)
    if text is None:
        raise InputError(path, "not written by `mmfruit export`, or truncated")
    try:
        document = msgspec.convert(json.loads(text), dict[str, Any])
        version = document.get("format")
        if version != FORMAT_VERSION:
            raise InputError(path, f"has format {version!r}, and this release reads {FORMAT_VERSION}: upgrade mmfruit")
        metadata = msgspec.convert(document, ExportMetadata)
        msgspec.convert(metadata.config, StoredRunConfig)
        validate_unique(metadata.classes)
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"has invalid metadata: {error}") from None
    return metadata


def _validate_self_contained(model: onnx.ModelProto, path: object) -> None:
    """Reject whatever makes a backend open a file: external tensor data, or a vendor's operator such as `EPContext`.

    The walk follows the protobuf schema, so it reaches sparse tensors, subgraphs, functions and attributes alike.
    """
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            if message.data_location == onnx.TensorProto.EXTERNAL or message.external_data:
                raise InputError(path, f"tensor {message.name!r} refers to other files; expected embedded data")
            continue
        if isinstance(message, onnx.NodeProto) and message.domain not in {"", "ai.onnx"}:
            raise InputError(path, f"has an operator of domain {message.domain!r}; expected standard ONNX operators")
        for field, value in message.ListFields():
            if field.message_type:
                pending.extend([value] if isinstance(value, Message) else value)


def _validate_input_shape(model: onnx.ModelProto, metadata: ExportMetadata, path: object) -> None:
    """A graph that was traced for one size has constant priors, and gives wrong boxes at any other size."""
    input_types = [tensor.type.tensor_type for tensor in model.graph.input if tensor.name == INPUT]
    shape = [dimension.dim_value or "any" for input_type in input_types for dimension in input_type.shape.dim]
    size = "any" if metadata.keep_ratio else metadata.input_size
    if shape != [1, 3, size, size]:
        raise InputError(
            path, f"its input_size and keep_ratio need an input of shape {[1, 3, size, size]}, got {shape}"
        )

"""Post-training INT8 quantization of an export with ONNX Runtime's quantizer, validated by val AP50."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.errors import InputError
from mmfruit.evaluation.average_precision import RankedDetections, compute_average_precision
from mmfruit.evaluation.inference import detect_on_split
from mmfruit.media.resize import get_input_shape, resize_image
from mmfruit.runtime.backends import import_onnxruntime
from mmfruit.runtime.onnx_detector import OnnxDetector
from mmfruit.runtime.onnx_metadata import INPUT, read_export, write_export
from mmfruit.structures.annotations import ImageRecord
from mmfruit.utils.logging import logger


class _QuantizationScheme(NamedTuple):
    op_types: list[str]
    # The fraction of the layers, from the input on, that stay in floating point.
    float_fraction: float


_MAX_CALIBRATION_IMAGES = 100
_BASIC_OP_TYPES = ["Conv", "Relu", "Clip", "Add"]
# From the fastest to the most accurate.
_SCHEMES = (
    _QuantizationScheme([*_BASIC_OP_TYPES, "Mul", "Sigmoid", "Concat", "MaxPool", "Resize"], 0),
    _QuantizationScheme(_BASIC_OP_TYPES, 0),
    _QuantizationScheme(_BASIC_OP_TYPES, 0.2),
    _QuantizationScheme(_BASIC_OP_TYPES, 0.5),
)
# Within this absolute drop in val AP50, no further scheme is tried.
_AP50_TOLERANCE = 0.005
# Beyond this relative drop in val AP50, the export is rejected.
_MAX_RELATIVE_AP50_DROP = 0.1


def validate_quantizer() -> None:
    """Raise `InputError` unless ONNX Runtime is installed."""
    if not find_spec("onnxruntime"):
        raise InputError("--int8", "needs ONNX Runtime's quantizer: pip install onnxruntime")


def quantize_and_validate(path: Path, dataset: AnnotatedDataset, source: object) -> None:
    """Replace an export with the most quantized version that preserves its val AP50.

    Args:
        path: The float32 export.
        dataset: Its train split is for calibration, and its val split for validation.
        source: The checkpoint's name, for error messages.
    """
    detector = OnnxDetector(path, "cpu")
    float_metrics = _evaluate_on_val(detector, dataset)
    if float_metrics["ap50"] == 0:
        raise InputError(source, f"has an AP50 of 0 on the val split of {dataset.root}, so INT8 cannot be validated")
    train_records = dataset.select_split("train")
    stride = max(1, len(train_records) // _MAX_CALIBRATION_IMAGES)
    calibration_records = train_records[::stride][:_MAX_CALIBRATION_IMAGES]

    metrics_by_path: dict[Path, dict[str, float]] = {}
    with TemporaryDirectory() as temporary_directory:
        for index, scheme in enumerate(_SCHEMES):
            candidate_path = Path(temporary_directory, f"{index}.onnx")
            _quantize_model(path, candidate_path, _iter_calibration_inputs(detector, calibration_records), scheme)
            metrics_by_path[candidate_path] = _evaluate_on_val(OnnxDetector(candidate_path, "cpu"), dataset)
            if metrics_by_path[candidate_path]["ap50"] >= float_metrics["ap50"] - _AP50_TOLERANCE:
                break
        best_path = max(metrics_by_path, key=lambda candidate_path: metrics_by_path[candidate_path]["ap50"])
        quantized_model = best_path.read_bytes()

    int8_metrics = metrics_by_path[best_path]
    summary = ", ".join(
        f"{name.upper()} {100 * value:.1f} to {100 * int8_metrics[name]:.1f}" for name, value in float_metrics.items()
    )
    if int8_metrics["ap50"] < (1 - _MAX_RELATIVE_AP50_DROP) * float_metrics["ap50"]:
        raise InputError(source, f"INT8 takes its val {summary}, so none was written; export it without --int8")
    logger.warning("INT8 takes val %s", summary)
    path.write_bytes(quantized_model)


def _evaluate_on_val(detector: OnnxDetector, dataset: AnnotatedDataset) -> dict[str, float]:
    evaluations = detect_on_split(detector, dataset, "val")
    curves = RankedDetections(evaluations).compute_curves()
    return compute_average_precision(list(curves.values()))


def _iter_calibration_inputs(detector: OnnxDetector, records: Sequence[ImageRecord]) -> Iterator[dict[str, np.ndarray]]:
    """Yield each record's image as the exported graph's normalized (1, 3, H, W) input."""
    metadata = detector.metadata
    for record in records:
        input_shape = get_input_shape(record.width, record.height, metadata.input_size, metadata.keep_ratio)
        image = resize_image(detector.read(record.path).image, *input_shape)
        if metadata.bgr_to_rgb:
            image = image[..., ::-1]
        normalized_image = (image - np.array(metadata.mean)) / metadata.std
        yield {INPUT: normalized_image.transpose(2, 0, 1)[None].astype(np.float32)}


def _list_hidden_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes that a convolution depends on, in order. The output layers need more than 8 bits."""
    hidden_nodes = []
    required_names: set[str] = set()
    for node in reversed(model.graph.node):
        is_hidden = not required_names.isdisjoint(node.output)
        if is_hidden:
            hidden_nodes.append(node)
        if is_hidden or node.op_type == "Conv":
            required_names.update(node.input)
    return hidden_nodes[::-1]


def _quantize_model(
    input_path: Path,
    output_path: Path,
    calibration_inputs: Iterator[dict[str, np.ndarray]],
    scheme: _QuantizationScheme,
) -> None:
    import_onnxruntime()
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(calibration_inputs, None)

    model, metadata = read_export(input_path)
    quantizable_nodes = [node for node in _list_hidden_nodes(model) if node.op_type in scheme.op_types]
    float_node_count = round(scheme.float_fraction * len(quantizable_nodes))
    # The quantizer logs advice to the root logger.
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(StringIO()):
            quantization.quantize_static(
                model,
                output_path,
                CalibrationReader(),
                op_types_to_quantize=scheme.op_types,
                nodes_to_quantize=[node.name for node in quantizable_nodes[float_node_count:]],
                per_channel=True,
                # 7-bit weights, which cannot overflow on x86 CPUs without VNNI.
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True},
            )
    finally:
        logging.disable(logging.NOTSET)
    write_export(onnx.load_model(output_path), replace(metadata, precision="int8"), output_path)

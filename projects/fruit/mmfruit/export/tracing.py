"""Tracing a checkpoint's detector into an ONNX graph, with MMDeploy's exporter."""

import logging
import warnings
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from mmdeploy.apis.onnx import export
from mmdeploy.codebase import import_codebase
from mmdeploy.utils import Codebase, get_root_logger
from mmdet.datasets.transforms import PackDetInputs
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope

from mmfruit.apis.inference import TorchDetector, get_final_head
from mmfruit.datasets import LoadPhoto, ResizePhoto
from mmfruit.errors import InputError
from mmfruit.export.custom_ops import lower_custom_ops
from mmfruit.export.rewriters import NMS_IOU_TYPES, get_max_detections
from mmfruit.media.resize import get_input_shape
from mmfruit.runtime.onnx_metadata import INPUT, OUTPUTS, ExportMetadata

# The test pipeline that the runtime reproduces.
_EXPORTABLE_PIPELINE = (LoadPhoto, ResizePhoto, PackDetInputs)


def build_export_metadata(detector: TorchDetector, source: object) -> ExportMetadata:
    """Describe a detector for the runtime. Raise `InputError` if the runtime cannot reproduce its pipeline or NMS.

    Args:
        detector: The checkpoint's detector.
        source: The checkpoint's name, for error messages.

    Returns:
        The metadata of a float32 export.
    """
    _validate_pipeline(detector.pipeline.transforms, source)
    test_cfg = get_final_head(detector.model).test_cfg
    if test_cfg.nms.type not in NMS_IOU_TYPES:
        raise InputError(source, f"export needs an nms.type in {list(NMS_IOU_TYPES)}, got {test_cfg.nms.type!r}")
    preprocessor_cfg = detector.cfg.model.data_preprocessor
    description: dict[str, Any] = detector.describe()
    return ExportMetadata(
        classes=list(detector.classes),
        input_size=detector.input_size,
        keep_ratio=bool(detector.keep_ratio),
        mean=np.broadcast_to(preprocessor_cfg.get("mean") or 0, 3).tolist(),
        std=np.broadcast_to(preprocessor_cfg.get("std") or 1, 3).tolist(),
        bgr_to_rgb=bool(preprocessor_cfg.get("bgr_to_rgb") or preprocessor_cfg.get("rgb_to_bgr")),
        nms_measure=NMS_IOU_TYPES[test_cfg.nms.type],
        nms_threshold=test_cfg.nms.iou_threshold,
        one_box_per_fruit=bool(test_cfg.nms.get("class_agnostic")),
        most_boxes=get_max_detections(test_cfg),
        score_threshold=detector.score,
        precision="float32",
        parameters=description["parameters"],
        macs=description["macs"],
        photo_splits=detector.image_splits,
        config=detector.run_config,
    )


def _validate_pipeline(transforms: list[Any], source: object) -> None:
    # A subclass passes here. If it changes the output, `verify_export` rejects the export.
    has_same_length = len(transforms) == len(_EXPORTABLE_PIPELINE)
    if not (has_same_length and all(map(isinstance, transforms, _EXPORTABLE_PIPELINE, strict=True))):
        expected_names = [transform_class.__name__ for transform_class in _EXPORTABLE_PIPELINE]
        actual_names = [type(transform).__name__ for transform in transforms]
        raise InputError(source, f"export needs the test_pipeline {expected_names}, got {actual_names}")


def trace_model(detector: TorchDetector, deploy_cfg: Config) -> onnx.ModelProto:
    """Trace a detector.

    Args:
        detector: The checkpoint's detector. Its score threshold becomes a constant of the graph.
        deploy_cfg: An MMDeploy config.

    Returns:
        A model of standard operators that takes one image, of any shape that `detector` uses.
    """
    model = deepcopy(detector.model).cpu()
    torch.nn.Module.to(model, memory_format=torch.contiguous_format)
    get_final_head(model).test_cfg.score_thr = detector.score
    width, height = get_input_shape(4, 3, detector.input_size, detector.keep_ratio)
    dynamic_axes = {name: {1: "boxes"} for name in OUTPUTS}
    if detector.keep_ratio:
        dynamic_axes[INPUT] = {2: "height", 3: "width"}
    # Every backend starts from the standard graph, which `verify_export` can run.
    tracing_cfg = Config(deploy_cfg.to_dict() | {"backend_config": {"type": "onnxruntime"}})
    tracing_cfg.onnx_config.dynamic_axes = dynamic_axes
    mmdeploy_logger = get_root_logger()
    previous_log_level = mmdeploy_logger.level
    with TemporaryDirectory() as temporary_directory, warnings.catch_warnings(action="ignore"):
        mmdeploy_logger.setLevel(logging.ERROR)
        try:
            with DefaultScope.overwrite_default_scope("mmdet"):
                import_codebase(Codebase.MMDET)
                export(
                    model,
                    torch.zeros(1, 3, height, width),
                    str(Path(temporary_directory, "traced")),
                    backend="onnxruntime",
                    input_metas={"data_samples": [DetDataSample()], "mode": "predict"},
                    context_info={"deploy_cfg": tracing_cfg},
                    input_names=[INPUT],
                    output_names=list(OUTPUTS),
                    opset_version=tracing_cfg.onnx_config.opset_version,
                    dynamic_axes=dynamic_axes,
                    keep_initializers_as_inputs=False,
                )
        finally:
            mmdeploy_logger.setLevel(previous_log_level)
        onnx_model = onnx.load_model(Path(temporary_directory, "traced.onnx"))
        lower_custom_ops(onnx_model)
    return onnx_model

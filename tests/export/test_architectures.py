"""Output parity of every built-in network's export, with random weights."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mmengine import Config
from mmfruit.configs import find_deploy_config, list_builtin_configs

from helpers import SUBSET_NETWORKS, build_model
from mmfruit.apis.inference import TorchDetector
from mmfruit.data.synthetic import draw_synthetic_image
from mmfruit.engine.checkpoint import CheckpointMetadata
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.export.tracing import build_export_metadata, trace_model
from mmfruit.export.verification import measure_output_parity
from mmfruit.media.image_io import to_decoded_image
from mmfruit.runtime.backends import list_installed_backends
from mmfruit.runtime.onnx_detector import OnnxDetector
from mmfruit.runtime.onnx_metadata import write_export

# A `-paper` config has the same network as its base, with per-class NMS. These cover that for each kind of head.
PER_CLASS_NMS_MODELS = {"mobilenetv2-ssd", "yolov5s-bqc", "yolov5s", "efficientdet-d0"}
# These differ from yolov5s-bqc only in loss and NMS.
DUPLICATE_NETWORKS = {"yolov5s-b", "yolov5s-bq"}
# By the prefix of the model's name, about the smallest input that leaves its last feature map a cell.
INPUT_SIZES = {"efficientdet": 256, "rc-ssd": 264, "vgg16": 272, "": 128}


def is_default_config(name):
    if name in DUPLICATE_NETWORKS | SUBSET_NETWORKS:
        return False
    return name.endswith("-paper") == (name.removesuffix("-paper") in PER_CLASS_NMS_MODELS)


def build_random_detector(name):
    """Each layer is rescaled to keep its activations' variance, so that scores differ between priors."""
    torch.manual_seed(0)
    settings = {"input_size": next(size for prefix, size in INPUT_SIZES.items() if name.startswith(prefix))}
    if "rcnn" in name:
        settings["model.test_cfg.rpn.max_per_img"] = 60
    model, cfg = build_model(name, **settings)
    detector = TorchDetector(model, build_detector_config(cfg), CheckpointMetadata(score_threshold=0.5))
    unscaled_layers = {layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)}
    # A chain of SiLUs as deep as EfficientDet's is stable only where they are nearly linear.
    target_deviation = 0.05 if "efficientdet" in name else 0.5

    def rescale_layer(layer, inputs):
        # A refiner gets no boxes in this pass.
        if layer in unscaled_layers and layer.weight.any() and inputs[0].numel():
            unscaled_layers.remove(layer)
            output = layer.forward(*inputs)
            if layer.bias is not None:
                output = output - layer.bias.view(-1, *[1] * (output.dim() - 2))
            layer.weight.data *= target_deviation / (output.std() + 1e-9)

    hooks = [layer.register_forward_pre_hook(rescale_layer) for layer in unscaled_layers]
    detector(draw_synthetic_image(np.random.default_rng(1), 320, 240)[0], 1)
    for hook in hooks:
        hook.remove()
    return detector


def compute_class_score_parity(checkpoint_detector, onnx_detector, image):
    """Return the fraction of the export's top 20 detections whose class scores the checkpoint gives too."""
    (actual,) = onnx_detector.detect([image], 1e-5)
    class_scores = actual.class_scores[:20]
    assert (class_scores > 0).all()
    (expected,) = checkpoint_detector.detect([image], 0.99 * float(actual.scores[:20].min()))
    return np.isclose(class_scores[:, None], expected.class_scores, rtol=2e-3, atol=0).all(2).any(1).mean()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if is_default_config(name) else [pytest.mark.slow])
        for name in list_builtin_configs()
    ],
)
def test_export_matches_checkpoint(name, mmdet_scope):
    detector = build_random_detector(name)
    model = trace_model(detector, Config.fromfile(find_deploy_config("onnxruntime")))
    assert {node.op_type for node in model.graph.node} & {"NonMaxSuppression", "Loop"}
    path = Path("model.onnx")
    write_export(model, build_export_metadata(detector, name), path)
    onnx.checker.check_model(path)

    # The graph's NMS in the first backend, and the runtime's NMS in the last.
    backend_names = list_installed_backends()
    onnx_detectors = [OnnxDetector(path, "cpu", backend_names[0], True), OnnxDetector(path, "cpu", backend_names[-1])]
    # All of the exports together would take gigabytes.
    path.unlink()
    portrait_image = to_decoded_image(draw_synthetic_image(np.random.default_rng(0), 360, 480)[0])
    landscape_image = to_decoded_image(np.random.default_rng(0).integers(40, 90, (300, 500, 3), np.uint8))
    # Without `keep_ratio`, the network gets one shape only.
    for image in (portrait_image, landscape_image) if detector.keep_ratio else (portrait_image,):
        box_count, matched_fraction = measure_output_parity(detector, onnx_detectors, image)
        assert box_count == 20
        assert matched_fraction >= 0.9
    assert compute_class_score_parity(detector, onnx_detectors[-1], portrait_image) >= 0.9
    assert len(onnx_detectors[-1](landscape_image.image, 1)) == 0

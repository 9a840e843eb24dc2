"""Finding a model's layers, and recording the feature maps that they output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor, nn

from mmfruit.apis.inference import TorchDetector
from mmfruit.errors import InputError
from mmfruit.media.image_io import to_decoded_image

# What a model's `data_preprocessor` returns: `inputs` (1, 3, H, W), and `data_samples`.
type Batch = dict[str, Any]


def prepare_batch(detector: TorchDetector, image: np.ndarray) -> Batch:
    """Return the input of `detector.model` for the BGR `image` (H, W, 3)."""
    sample = detector.pipeline({"decoded_image": to_decoded_image(image)})
    return detector.model.data_preprocessor(pseudo_collate([sample]), False)


def map_tensors(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    """Return `outputs` with `function` applied to each tensor, also inside nested lists and tuples."""
    if type(outputs) in (list, tuple):
        return type(outputs)(map_tensors(function, output) for output in outputs)
    return function(outputs) if isinstance(outputs, Tensor) else outputs


@contextmanager
def record_feature_maps(model: nn.Module, layer_names: Iterable[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Record what layers output while the block runs a model.

    Args:
        model: The model to run.
        layer_names: Names in `model.named_modules()`.

    Yields:
        By layer name, the feature maps (1, C, H, W), which require gradients. A layer has several if it outputs a
        pyramid, or if it runs once per level.
    """
    feats_by_layer: dict[str, list[Tensor]] = {name: [] for name in layer_names}

    def record_feature_map(layer_name: str, output: Tensor) -> Tensor:
        feat = output.clone().requires_grad_()
        feats_by_layer[layer_name].append(feat)
        # The next layer may be an in-place activation.
        return feat.clone()

    with _hook_feature_maps(model, feats_by_layer, record_feature_map):
        yield feats_by_layer


@torch.no_grad()
def list_layers(detector: TorchDetector) -> dict[str, list[torch.Size]]:
    """List the layers that can be explained.

    Args:
        detector: The model, which is run on a square input.

    Returns:
        By layer name, the shape (C, H, W) of each feature map that it outputs. At least one has several cells.
    """
    model = detector.model
    # An RoI head's feature maps cover boxes, not the image.
    shapes_by_layer: dict[str, list[torch.Size]] = {
        name: [] for name, _ in model.named_modules() if name and not name.startswith("roi_head")
    }

    def record_shape(layer_name: str, output: Tensor) -> Tensor:
        shapes_by_layer[layer_name].append(output.shape[1:])
        return output

    blank_image = np.zeros((detector.input_size, detector.input_size, 3), np.uint8)
    with _hook_feature_maps(model, shapes_by_layer, record_shape):
        model(**prepare_batch(detector, blank_image), mode="tensor")
    return {name: shapes for name, shapes in shapes_by_layer.items() if any(shape[1:].numel() > 1 for shape in shapes)}


def select_layer(detector: TorchDetector, layer_name: str | None) -> str:
    """Validate a layer's name.

    Args:
        detector: The model.
        layer_name: A name that `list_layers` returns. None selects the layer whose output is the head's input.

    Returns:
        The name.
    """
    if layer_name is None:
        return "neck" if detector.model.with_neck else "backbone"
    valid_names = list_layers(detector)
    if layer_name in valid_names:
        return layer_name
    if layer_name in dict(detector.model.named_modules()):
        cause = f"layer {layer_name!r} outputs no feature map of the image"
    else:
        cause = f"has no layer {layer_name!r}"
    suggestions = get_close_matches(layer_name, valid_names) or [name for name in valid_names if "." not in name]
    raise InputError(detector.source, f"{cause}; try {', '.join(suggestions)}, or see --list-layers")


@contextmanager
def _hook_feature_maps(
    model: nn.Module, layer_names: Iterable[str], callback: Callable[[str, Tensor], Tensor]
) -> Iterator[None]:
    """Replace each feature map that the layers output with `callback(layer_name, feature_map)`."""

    def replace_feature_maps(layer_name: str, _layer: nn.Module, _inputs: Any, outputs: Any) -> Any:
        return map_tensors(lambda output: callback(layer_name, output) if output.ndim == 4 else output, outputs)

    with ExitStack() as hooks:
        for name in layer_names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(replace_feature_maps, name)))
        yield

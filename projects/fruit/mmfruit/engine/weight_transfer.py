"""Adapting a checkpoint's weights to a model with other classes."""

from collections.abc import Sequence

import torch
from mmdet.models import BBoxHead
from mmdet.registry import MODELS
from mmengine import Config
from torch import Tensor, nn

from mmfruit.data.merging import ANY_FRUIT_CLASS
from mmfruit.engine.checkpoint import StateDict
from mmfruit.engine.config.tree import iter_config_dicts


def transfer_weights(model: nn.Module, detector_cfg: Config, source: StateDict, source_classes: list[str]) -> StateDict:
    """Return `source` as initial weights for `model`.

    A class takes the weights of the source class with the same name, or of a source whose only class is `fruit`. Any
    other class keeps the initialization of `model`, as does a head layer whose shape differs for another reason. Box
    and background outputs are copied.

    Args:
        model: The initialized detector.
        detector_cfg: Its resolved `model` and `classes`.
        source: A checkpoint's state dict.
        source_classes: The checkpoint's class names.
    """
    classes = list(detector_cfg.classes)
    initial = model.state_dict()
    rows_per_class = _count_rows_per_class(initial, detector_cfg) if classes != source_classes else {}
    transferred = dict(source)
    for name in initial.keys() & source.keys():
        if name in rows_per_class:
            is_class_major = _is_roi_head_layer(model, name)
            transferred[name] = _copy_class_rows(
                initial[name], classes, source[name], source_classes, rows_per_class[name], is_class_major
            )
        elif "head." in name and initial[name].shape != source[name].shape:
            transferred[name] = initial[name]
    return transferred


def complete_weights(model: nn.Module, source: StateDict) -> StateDict:
    """Return the state dict of `model`, with each tensor of `source` that has the same name and shape."""
    initial = model.state_dict()
    matching_names = [name for name in initial.keys() & source.keys() if initial[name].shape == source[name].shape]
    return initial | {name: source[name] for name in matching_names}


def _count_rows_per_class(state_dict: StateDict, detector_cfg: Config) -> dict[str, int]:
    """Return, for each tensor whose length depends on the number of classes, how many rows a class adds to it."""
    model_cfg = detector_cfg.to_dict()["model"]
    for entry in iter_config_dicts(model_cfg):
        if "num_classes" in entry:
            entry["num_classes"] += 1
    with torch.random.fork_rng(devices=[]):
        larger = MODELS.build(Config({"model": model_cfg}).model).state_dict()
    differences = {name: len(larger[name]) - len(tensor) for name, tensor in state_dict.items() if tensor.ndim}
    return {name: difference for name, difference in differences.items() if difference}


def _is_roi_head_layer(model: nn.Module, tensor_name: str) -> bool:
    parts = tensor_name.split(".")
    owners = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
    return any(isinstance(owner, BBoxHead) for owner in owners)


def _copy_class_rows(
    initial: Tensor,
    classes: Sequence[str],
    source: Tensor,
    source_classes: Sequence[str],
    rows_per_class: int,
    is_class_major: bool,
) -> Tensor:
    """Return a copy of `initial` with the rows of `source` that predict the same outputs.

    MMDetection's conventions give the layout. A dense head has one group of outputs per prior. A group is the classes,
    followed by the background if it has one other output, and otherwise preceded by the box and objectness outputs.
    A RoI head's regressor is class-major: it has four consecutive rows per class.
    """
    expected_rows = len(initial) + rows_per_class * (len(source_classes) - len(classes))
    if source.shape != (expected_rows, *initial.shape[1:]) or len(initial) % rows_per_class:
        return initial
    result = initial.clone(memory_format=torch.contiguous_format)

    def view_by_output(tensor: Tensor) -> Tensor:
        """Return a view of shape (outputs per group, `rows_per_class`, ...)."""
        if is_class_major:
            return tensor.unflatten(0, (-1, rows_per_class))
        return tensor.unflatten(0, (rows_per_class, -1)).transpose(0, 1)

    outputs = view_by_output(result)
    source_outputs = view_by_output(source)
    num_other_outputs = len(outputs) - len(classes)
    if num_other_outputs == 1:
        class_offset = 0
        outputs[-1] = source_outputs[-1]
    else:
        class_offset = num_other_outputs
        outputs[:class_offset] = source_outputs[:class_offset]
    for index, name in enumerate(classes):
        if name in source_classes:
            outputs[class_offset + index] = source_outputs[class_offset + source_classes.index(name)]
        elif list(source_classes) == [ANY_FRUIT_CLASS]:
            outputs[class_offset + index] = source_outputs[class_offset]
    return result

"""Matching FruitNet's optional parts to a checkpoint, so that one config opens the weights of every variant."""

from mmdet.registry import MODELS
from mmengine import Config

from mmfruit.engine.config.tree import find_entries
from mmfruit.models import FruitNetHead, FruitNetNeck

# FruitNet's optional parts, by the argument that adds each.
_OPTIONAL_PARTS = {
    "bottom_up": FruitNetNeck,
    "refiner_channels": FruitNetHead,
    "refiner_steps": FruitNetHead,
    "loss_label": FruitNetHead,
}


def copy_optional_parts(cfg: Config, checkpoint_cfg: Config) -> None:
    """Give the FruitNet of `cfg`, in place, exactly the optional parts that the weights of `checkpoint_cfg` have."""
    for argument, module_class in _OPTIONAL_PARTS.items():
        entries = find_entries(cfg.model, MODELS, module_class)
        for entry, source in zip(entries, find_entries(checkpoint_cfg.model, MODELS, module_class), strict=False):
            entry.pop(argument, None)
            if argument in source:
                entry[argument] = source[argument]

"""The base class of the backbones that start from timm's ImageNet weights."""

import os
from pathlib import Path
from typing import Any, Self, override

import timm
from mmpretrain.models import TIMMBackbone
from torch import nn

from mmfruit.errors import InputError

# The environment variable that names a directory of downloaded weights.
_WEIGHTS_DIRECTORY_VARIABLE = "MMFRUIT_IMAGENET"
_WEIGHTS_URL_TEMPLATE = "https://huggingface.co/timm/{model_name}/resolve/main/model.safetensors"


class ImageNetBackbone(TIMMBackbone):
    """A `TIMMBackbone` that loads its weights in `init_weights`, not in its constructor.

    A detector's `init_cfg` therefore cannot overwrite them, and opening a checkpoint needs no model hub.

    Args:
        model_name: The timm model, with its pretrained tag.
        pretrained: Whether `init_weights` loads the ImageNet weights.
        freeze_stem: Whether to freeze the layers before stride 8, which cost the most to train on a CPU and
            gain the least from it.
        **kwargs: Passed to `TIMMBackbone`.
    """

    def __init__(self, model_name: str, pretrained: bool = False, freeze_stem: bool = False, **kwargs: Any) -> None:
        super().__init__(model_name, **kwargs)
        self.model_name = model_name
        self.pretrained = pretrained
        self.freeze_stem = freeze_stem

    def get_stem_layers(self) -> list[nn.Module]:
        """Return the layers that `freeze_stem` freezes, in forward order."""
        raise NotImplementedError

    def get_new_layers(self) -> list[nn.Module]:
        """Return the layers without ImageNet weights, which train even while the backbone is frozen."""
        return []

    def load_pretrained_weights(self, imagenet_model: Any) -> None:
        """Copy the weights of the layers that this backbone keeps.

        Args:
            imagenet_model: The complete timm classifier named `model_name`.
        """
        self.timm_model.load_state_dict(imagenet_model.state_dict(), strict=False)

    @override
    def init_weights(self) -> None:
        if self.pretrained and not self._is_init:
            self.load_pretrained_weights(_load_imagenet_model(self.model_name))
        self._is_init: bool = True

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_stem:
            for layer in self.get_stem_layers():
                layer.eval().requires_grad_(False)
        return self


def _load_imagenet_model(model_name: str) -> nn.Module:
    """Load the timm classifier `model_name` from the weights directory if one is set, or else from the model hub."""
    url = _WEIGHTS_URL_TEMPLATE.format(model_name=model_name)
    file_name = f"{model_name}.safetensors"
    if weights_directory := os.environ.get(_WEIGHTS_DIRECTORY_VARIABLE):
        source = Path(weights_directory, file_name)
        cfg_overlay = {"file": str(source)}
        hint = f"expected a copy of {url}"
    else:
        source = Path(model_name)
        cfg_overlay = None
        hint = (
            f"set HF_ENDPOINT to a mirror; or save {url} as DIR/{file_name}, and set {_WEIGHTS_DIRECTORY_VARIABLE}=DIR"
        )
    try:
        return timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=cfg_overlay).eval()
    except Exception as error:  # The hub's client raises its HTTP library's errors, of many types.
        raise InputError(
            source,
            f"cannot get these ImageNet weights ({type(error).__name__}); {hint}; "
            "or start from random weights with --cfg-options pretrained=False",
        ) from error

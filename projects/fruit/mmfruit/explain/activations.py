"""Maps that a forward pass gives: feature maps, and the weights of spatial attention."""

from collections.abc import Sequence
from typing import ClassVar, override

import torch
from torch import Tensor

from mmfruit.apis.inference import TorchDetector
from mmfruit.errors import InputError
from mmfruit.explain.base_explainer import Explainer
from mmfruit.explain.layers import Batch, record_feature_maps, select_layer
from mmfruit.models import SAM


class FeatureExplainer(Explainer):
    """The mean absolute activation over the channels of each feature map that a layer outputs.

    Args:
        detector: The model.
        layer_name: The layer to show. By default the head's input.
        channel_indices: Channels to show separately, in place of the mean.
    """

    quantity: ClassVar[str] = "activation"

    def __init__(
        self, detector: TorchDetector, layer_name: str | None = None, channel_indices: Sequence[int] = ()
    ) -> None:
        super().__init__(detector)
        self.layer_name = select_layer(detector, layer_name)
        self.channel_indices = channel_indices

    @override
    def _compute_maps(self, batch: Batch, *_: object) -> dict[str, Tensor]:
        feats = _compute_feature_maps(self.detector, batch, [self.layer_name])[self.layer_name]
        maps = {}
        for level_index, (feat,) in enumerate(feats):
            name = f"{self.layer_name}, level {level_index}" if len(feats) > 1 else self.layer_name
            if not self.channel_indices:
                maps[name] = feat.abs().mean(0)
            for channel_index in self.channel_indices:
                if not 0 <= channel_index < len(feat):
                    raise InputError(
                        self.detector.source, f"{name} has channels 0 to {len(feat) - 1}, got {channel_index}"
                    )
                maps[f"{name}, channel {channel_index}"] = feat[channel_index]
        return _remove_single_cell_maps(maps)


class AttentionExplainer(Explainer):
    """The weight that each SAM, alone or in a CBAM, gives to each position.

    Args:
        detector: The model.
        layer_name: Show only the SAM that is this layer, or those inside it.
    """

    quantity: ClassVar[str] = "attention weight"

    def __init__(self, detector: TorchDetector, layer_name: str | None = None) -> None:
        super().__init__(detector)
        sam_names = [name for name, layer in detector.model.named_modules() if isinstance(layer, SAM)]
        if not sam_names:
            raise InputError(
                detector.source, "has no spatial attention (SAM or CBAM); try --method grad-cam or features"
            )
        self.sam_names = [name for name in sam_names if layer_name is None or f"{name}.".startswith(f"{layer_name}.")]
        if not self.sam_names:
            cause = f"has no spatial attention in layer {layer_name!r}, only in {', '.join(sam_names)}"
            raise InputError(detector.source, cause)

    @override
    def _compute_maps(self, batch: Batch, *_: object) -> dict[str, Tensor]:
        logits_by_layer = _compute_feature_maps(self.detector, batch, [f"{name}.conv" for name in self.sam_names])
        maps = {
            name if len(level_logits) == 1 else f"{name}, level {level_index}": logits[0, 0].sigmoid()
            for name, level_logits in zip(self.sam_names, logits_by_layer.values(), strict=True)
            for level_index, logits in enumerate(level_logits)
        }
        return _remove_single_cell_maps(maps)


@torch.no_grad()
def _compute_feature_maps(detector: TorchDetector, batch: Batch, layer_names: Sequence[str]) -> dict[str, list[Tensor]]:
    with record_feature_maps(detector.model, layer_names) as feats_by_layer:
        detector.model(**batch, mode="tensor")
    return {name: [feat.detach() for feat in feats] for name, feats in feats_by_layer.items()}


def _remove_single_cell_maps(maps: dict[str, Tensor]) -> dict[str, Tensor]:
    """SSD's last level has one cell, which would only be a panel of one color. It stays if there is no other."""
    return {name: values for name, values in maps.items() if values.numel() > 1} or maps

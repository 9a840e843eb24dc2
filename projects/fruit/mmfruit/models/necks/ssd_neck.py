"""SSD's extra layers, with the additions of the RC-SSD and jujube SSD papers."""

from collections.abc import Sequence
from typing import Any, override

import torch
import torch.nn.functional as F
from mmdet.models import SSDNeck
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.attention import build_level_plugins, build_plugin

# Of the second convolution of each extra level.
_KERNEL_SIZE = 3


@MODELS.register_module()
class FruitSSDNeck(SSDNeck):
    """An `SSDNeck` with plugins between its outputs and the head.

    Args:
        out_channels: The channels of each output level: the backbone's levels, then the extra ones.
        level_strides: The stride of each extra level's 3x3 convolution.
        rfb: Config of a plugin for the first level, as in the jujube SSD paper.
        attention: Config of a plugin for each level, as in the RC-SSD paper.
        l2_norm_scale: The initial scale of the first level's L2 normalization. None omits that layer.
        pad_small_maps: Pad a feature map that is too small for an unpadded extra level, so that an input of any size
            works. The output for an input that is large enough does not change.
        **kwargs: Passed to `SSDNeck`.
    """

    def __init__(
        self,
        out_channels: Sequence[int],
        level_strides: Sequence[int],
        rfb: dict[str, Any] | None = None,
        attention: dict[str, Any] | None = None,
        l2_norm_scale: float | None = None,
        pad_small_maps: bool = False,
        **kwargs: Any,
    ) -> None:
        # SSDNeck appends to `init_cfg`, whose default list every instance shares.
        kwargs["init_cfg"] = list(kwargs.get("init_cfg", []))
        in_channels = out_channels[: -len(level_strides)]
        super().__init__(in_channels, out_channels, level_strides, l2_norm_scale=l2_norm_scale, **kwargs)
        if l2_norm_scale:
            nn.init.constant_(self.l2_norm.weight, l2_norm_scale)
        for (_, conv), padding in zip(self.extra_layers, kwargs["level_paddings"], strict=True):
            if pad_small_maps and not padding:
                conv.register_forward_pre_hook(_pad_to_kernel_size)
        self.rfb = build_plugin(rfb, out_channels[0])
        self.attention = build_level_plugins(attention, out_channels)

    @override
    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Append the extra levels to the backbone's, and apply the plugins.

        Args:
            inputs: The backbone's feature maps (B, out_channels[i], H_i, W_i).

        Returns:
            One feature map (B, out_channels[i], H_i, W_i) for each entry of `out_channels`.
        """
        feats = list(super().forward(inputs))
        feats[0] = self.rfb(feats[0])
        return tuple(attention(feat) for attention, feat in zip(self.attention, feats, strict=True))


def _pad_to_kernel_size(_conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Pad on the right and at the bottom only, so that no cell moves."""
    (feat,) = inputs
    # As tensors, so that an export computes them for each input shape.
    bottom, right = (torch.as_tensor(_KERNEL_SIZE - size).clamp(min=0) for size in feat.shape[2:])
    return F.pad(feat, (0, right, 0, bottom))  # type: ignore[arg-type]

"""Attention plugins. Each takes `in_channels` first and keeps the shape (B, C, H, W), so they are interchangeable."""

from collections.abc import Iterable
from typing import Any

import torch
from mmdet.registry import MODELS
from timm.layers import SEModule
from timm.layers.cbam import ChannelAttn
from torch import Tensor, nn


@MODELS.register_module()
class SE(SEModule):
    """Squeeze-and-excitation: one weight per channel.

    Args:
        in_channels: The channels of the input.
        reduction: The ratio of `in_channels` to the hidden channels.
    """

    def __init__(self, in_channels: int, reduction: int = 16) -> None:
        super().__init__(in_channels, rd_ratio=1 / reduction)


@MODELS.register_module()
class SAM(nn.Module):
    """Spatial attention: one weight per position, from the mean and the maximum over the channels.

    Args:
        in_channels: Unused. Every plugin accepts it.
        kernel_size: The size of the convolution that computes the weights.
    """

    def __init__(self, in_channels: int, kernel_size: int = 7) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, kernel_size, padding=kernel_size // 2, bias=False)
        # The gate starts uniform, so that a new SAM adds no noise to pretrained features.
        nn.init.zeros_(self.conv.weight)

    def forward(self, x: Tensor) -> Tensor:
        """Scale each position of `x` (B, C, H, W) by a weight in (0, 1)."""
        pooled = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * self.conv(pooled).sigmoid()


@MODELS.register_module()
class CBAM(nn.Sequential):
    """Convolutional block attention module: channel attention, then spatial attention.

    Args:
        in_channels: The channels of the input.
        reduction: The ratio of `in_channels` to the channel attention's hidden channels.
        kernel_size: The size of the spatial attention's convolution.
    """

    def __init__(self, in_channels: int, reduction: int = 16, kernel_size: int = 7) -> None:
        channel_attention = ChannelAttn(in_channels, rd_channels=max(1, in_channels // reduction))
        super().__init__(channel_attention, SAM(in_channels, kernel_size))


def build_plugin(plugin_cfg: dict[str, Any] | None, in_channels: int) -> nn.Module:
    """Build the layer of an optional slot, such as `attention`.

    Args:
        plugin_cfg: Config of a registered module that accepts `in_channels`, or None.
        in_channels: The channels of the layer's input and output.

    Returns:
        The module, or `nn.Identity` if `plugin_cfg` is None.
    """
    return MODELS.build({**plugin_cfg, "in_channels": in_channels}) if plugin_cfg else nn.Identity()


def build_level_plugins(plugin_cfg: dict[str, Any] | None, level_channels: Iterable[int]) -> nn.ModuleList:
    """Build a separate plugin for each level of a feature pyramid.

    Args:
        plugin_cfg: As in `build_plugin`.
        level_channels: The channels of each level.

    Returns:
        One module per level.
    """
    return nn.ModuleList(build_plugin(plugin_cfg, channels) for channels in level_channels)

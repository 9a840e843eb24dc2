"""FruitNet's neck."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.attention import build_level_plugins
from mmfruit.models.layers.separable_conv import BATCH_NORM_CFG, build_separable_block
from mmfruit.models.layers.yolo_blocks import pool_spatial_pyramid


@MODELS.register_module()
class FruitNetNeck(nn.Module):
    """A feature pyramid of separable convolutions.

    Args:
        in_channels: The channels of each input level, finest first.
        out_channels: The channels of every output level.
        attention: Config of a plugin that is applied to each output level before the head.
        bottom_up: Whether to add pooled context to the coarsest level, and a bottom-up path after the top-down one.
            Both serve large fruit, and cost little because they run on the coarser levels only.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        attention: dict[str, Any] | None = None,
        bottom_up: bool = False,
    ) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            ConvModule(channels, out_channels, 1, norm_cfg=BATCH_NORM_CFG, act_cfg=None) for channels in in_channels
        )
        self.mixers = nn.ModuleList(build_separable_block(out_channels) for _ in in_channels)
        self.bottom_up = bottom_up
        if bottom_up:
            self.context = ConvModule(4 * out_channels, out_channels, 1, norm_cfg=BATCH_NORM_CFG, act_cfg=None)
            self.downsamplers = nn.ModuleList(build_separable_block(out_channels, 2) for _ in in_channels[1:])
            self.bottom_up_mixers = nn.ModuleList(build_separable_block(out_channels) for _ in in_channels[1:])
        self.attention = build_level_plugins(attention, [out_channels] * len(in_channels))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Fuse each level with the next coarser one and, with `bottom_up`, then with the next finer one.

        Args:
            inputs: The feature maps (B, in_channels[i], H_i, W_i), each twice the size of the next.

        Returns:
            The feature maps (B, out_channels, H_i, W_i), finest first.
        """
        levels = list(zip(inputs, self.laterals, self.mixers, strict=True))
        outputs: list[Tensor] = []
        for feat, lateral_conv, fusion_conv in reversed(levels):
            feat = lateral_conv(feat)
            if outputs:
                feat = feat + F.interpolate(outputs[0], scale_factor=2)
            elif self.bottom_up:
                feat = feat + self.context(pool_spatial_pyramid(feat, kernel_size=3))
            outputs.insert(0, fusion_conv(feat))
        if self.bottom_up:
            steps = zip(self.downsamplers, self.bottom_up_mixers, strict=True)
            for level, (downsample, fusion_conv) in enumerate(steps):
                outputs[level + 1] = fusion_conv(outputs[level + 1] + downsample(outputs[level]))
        return tuple(attention(feat) for attention, feat in zip(self.attention, outputs, strict=True))

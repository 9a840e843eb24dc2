"""YOLOv5 v6.1's neck. With `weighted` and `attention`, it is the BiS neck of the YOLOv5s-BQC paper."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.attention import build_plugin
from mmfruit.models.layers.weighted_fusion import FusionWeights
from mmfruit.models.layers.yolo_blocks import YOLOModule, build_c3_block, build_yolov5_conv, upsample_nearest


class _FusionBlock(nn.Module):
    """Concatenates feature maps, optionally weighted, and fuses them with a C3 block."""

    def __init__(self, in_channels: Sequence[int], out_channels: int, depth: int, weighted: bool) -> None:
        super().__init__()
        self.weights = FusionWeights(len(in_channels)) if weighted else nn.Identity()
        self.mix = build_c3_block(sum(in_channels), out_channels, num_blocks=depth, add_identity=False)

    def forward(self, *feats: Tensor) -> Tensor:
        return self.mix(torch.cat(self.weights(feats), 1))


def _build_downsample(channels: int, attention: dict[str, Any] | None) -> nn.Module:
    return nn.Sequential(build_yolov5_conv(channels, channels, 3, stride=2), build_plugin(attention, channels))


@MODELS.register_module()
class YOLOv5Neck(YOLOModule):
    """A path aggregation network: a top-down path, then a bottom-up one.

    Args:
        in_channels: The channels of P3, P4 and P5, in the input and in the output.
        depth: The number of bottlenecks in each C3 block.
        weighted: Whether to learn a weight for each input of a fusion, and to add the backbone's P4 as a third
            input of the P4 output.
        attention: Config of a plugin that follows each upsampling and downsampling.
    """

    def __init__(
        self,
        in_channels: Sequence[int] = (128, 256, 512),
        depth: int = 1,
        weighted: bool = False,
        attention: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        p3_channels, p4_channels, p5_channels = in_channels
        build_fusion = partial(_FusionBlock, depth=depth, weighted=weighted)
        shortcut_channels = [p4_channels] if weighted else []
        self.weighted = weighted

        self.reduce5 = build_yolov5_conv(p5_channels, p4_channels, 1)
        self.attend5 = build_plugin(attention, p4_channels)
        self.inner4 = build_fusion([p4_channels, p4_channels], p4_channels)
        self.reduce4 = build_yolov5_conv(p4_channels, p3_channels, 1)
        self.attend4 = build_plugin(attention, p3_channels)
        self.out3 = build_fusion([p3_channels, p3_channels], p3_channels)

        self.down3 = _build_downsample(p3_channels, attention)
        self.out4 = build_fusion([p3_channels, p3_channels, *shortcut_channels], p4_channels)
        self.down4 = _build_downsample(p4_channels, attention)
        self.out5 = build_fusion([p4_channels, p4_channels], p5_channels)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Fuse P3, P4 and P5.

        Args:
            inputs: Three feature maps (B, in_channels[i], H_i, W_i), each twice the size of the next.

        Returns:
            Three feature maps of the same shapes.
        """
        p3, p4, p5 = inputs
        inner5 = self.reduce5(p5)
        upsampled5 = self.attend5(upsample_nearest(inner5))
        inner4 = self.reduce4(self.inner4(upsampled5, p4))
        upsampled4 = self.attend4(upsample_nearest(inner4))
        out3 = self.out3(upsampled4, p3)

        shortcuts = [p4] if self.weighted else []
        out4 = self.out4(self.down3(out3), inner4, *shortcuts)
        out5 = self.out5(self.down4(out4), inner5)
        return out3, out4, out5

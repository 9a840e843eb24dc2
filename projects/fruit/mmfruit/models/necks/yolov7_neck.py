"""YOLOv7-tiny's neck."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.yolo_blocks import (
    ELANBlock,
    YOLOModule,
    build_yolov7_conv,
    pool_spatial_pyramid,
    upsample_nearest,
)


class _SPPCSPBlock(nn.Module):
    """Spatial pyramid pooling with a cross-stage partial connection."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.side = build_yolov7_conv(in_channels, out_channels, 1)
        self.reduce = build_yolov7_conv(in_channels, out_channels, 1)
        self.mix_pools = build_yolov7_conv(4 * out_channels, out_channels, 1)
        self.mix = build_yolov7_conv(2 * out_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.mix_pools(pool_spatial_pyramid(self.reduce(x)))
        return self.mix(torch.cat([pooled, self.side(x)], 1))


@MODELS.register_module()
class YOLOv7TinyNeck(YOLOModule):
    """A top-down path, then a bottom-up one, with half the backbone's channels. A 3x3 convolution restores them."""

    def __init__(self) -> None:
        super().__init__()
        self.pool = _SPPCSPBlock(512, 256)

        self.reduce5 = build_yolov7_conv(256, 128, 1)
        self.lateral4 = build_yolov7_conv(256, 128, 1)
        self.inner4 = ELANBlock(256, 128)
        self.reduce4 = build_yolov7_conv(128, 64, 1)
        self.lateral3 = build_yolov7_conv(128, 64, 1)
        self.out3 = ELANBlock(128, 64)

        self.down3 = build_yolov7_conv(64, 128, 3, stride=2)
        self.out4 = ELANBlock(256, 128)
        self.down4 = build_yolov7_conv(128, 256, 3, stride=2)
        self.out5 = ELANBlock(512, 256)
        self.widen = nn.ModuleList(build_yolov7_conv(channels, 2 * channels, 3) for channels in (64, 128, 256))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Fuse P3, P4 and P5.

        Args:
            inputs: Feature maps (B, C, H, W) of 128, 256 and 512 channels, each twice the size of the next.

        Returns:
            Three feature maps of the same shapes.
        """
        p3, p4, p5 = inputs
        inner5 = self.pool(p5)
        inner4 = self.inner4(torch.cat([self.lateral4(p4), upsample_nearest(self.reduce5(inner5))], 1))
        out3 = self.out3(torch.cat([self.lateral3(p3), upsample_nearest(self.reduce4(inner4))], 1))
        out4 = self.out4(torch.cat([self.down3(out3), inner4], 1))
        out5 = self.out5(torch.cat([self.down4(out4), inner5], 1))
        return tuple(conv(feat) for conv, feat in zip(self.widen, (out3, out4, out5), strict=True))

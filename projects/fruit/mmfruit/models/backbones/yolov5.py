"""YOLOv5 v6.1's backbone."""

from collections.abc import Sequence
from itertools import pairwise

from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.yolo_blocks import YOLOModule, build_c3_block, build_yolov5_conv, pool_spatial_pyramid


class _SPPF(nn.Module):
    """Fast spatial pyramid pooling, which keeps the shape of its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = build_yolov5_conv(channels, channels // 2, 1)
        self.mix = build_yolov5_conv(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(pool_spatial_pyramid(self.reduce(x)))


@MODELS.register_module()
class YOLOv5Backbone(YOLOModule):
    """CSPDarknet, whose outputs are layers 4, 6 and 9 in the YOLOv5s-BQC paper. The defaults are those of YOLOv5s.

    Args:
        widths: The channels of the stem and of each stage.
        depths: The number of bottlenecks in each stage's C3 block.
    """

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 512), depths: Sequence[int] = (1, 2, 3, 1)) -> None:
        super().__init__()
        self.stem = build_yolov5_conv(3, widths[0], 6, stride=2)
        self.stages = nn.ModuleList()
        for (in_channels, out_channels), num_blocks in zip(pairwise(widths), depths, strict=True):
            downsample = build_yolov5_conv(in_channels, out_channels, 3, stride=2)
            c3_block = build_c3_block(out_channels, out_channels, num_blocks=num_blocks)
            self.stages.append(nn.Sequential(downsample, c3_block))
        self.pool = _SPPF(widths[-1])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map images (B, 3, H, W) to the feature maps of the last three stages, at strides 8, 16 and 32."""
        feats = [self.stem(x)]
        for stage in self.stages:
            feats.append(stage(feats[-1]))
        return feats[-3], feats[-2], self.pool(feats[-1])

"""The blocks that the YOLO backbones and necks share."""

from functools import partial
from typing import Any, override

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.models.layers import CSPLayer
from mmengine.model import BaseModule
from torch import Tensor, nn

# At YOLO's momentum of 0.03, the running statistics lag so far behind a run of a few hundred steps that its AP halves.
_NORM_CFG = {"type": "BN", "momentum": 0.1, "eps": 0.001}
# YOLOv5's activation.
_SILU_CFG = {"type": "SiLU"}
# YOLOv7-tiny's activation.
_LEAKY_RELU_CFG = {"type": "LeakyReLU", "negative_slope": 0.1}


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, *, act_cfg: dict[str, Any]
) -> ConvModule:
    """Build a convolution with BatchNorm and an activation, whose output size is the input size over `stride`."""
    padding = (kernel_size - 1) // 2
    return ConvModule(in_channels, out_channels, kernel_size, stride, padding, norm_cfg=_NORM_CFG, act_cfg=act_cfg)


build_yolov5_conv = partial(_build_conv, act_cfg=_SILU_CFG)
build_yolov7_conv = partial(_build_conv, act_cfg=_LEAKY_RELU_CFG)
# YOLOv5's C3 block is MMDetection's `CSPLayer`.
build_c3_block = partial(CSPLayer, norm_cfg=_NORM_CFG, act_cfg=_SILU_CFG)


def pool_spatial_pyramid(x: Tensor, kernel_size: int = 5) -> Tensor:
    """Concatenate a feature map with its maxima over three window sizes: by default 5x5, 9x9 and 13x13.

    Args:
        x: The feature map (B, C, H, W).
        kernel_size: The smallest window's size, which is odd.

    Returns:
        A feature map (B, 4 * C, H, W).
    """
    feats = [x]
    # Repeating the pooling gives the larger windows at less cost.
    for _ in range(3):
        feats.append(F.max_pool2d(feats[-1], kernel_size, stride=1, padding=kernel_size // 2))
    return torch.cat(feats, 1)


def upsample_nearest(x: Tensor) -> Tensor:
    """Double the size of a feature map by nearest-neighbor interpolation.

    Args:
        x: The feature map (B, C, H, W).

    Returns:
        A feature map (B, C, 2 * H, 2 * W).
    """
    return F.interpolate(x, scale_factor=2.0)


class ELANBlock(nn.Module):
    """YOLOv7-tiny's block. It fuses four branches: two 1x1 convolutions, and two 3x3 ones chained on the second.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output. Each branch has half as many.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        mid_channels = out_channels // 2
        self.side = build_yolov7_conv(in_channels, mid_channels, 1)
        self.chain = nn.ModuleList(
            [
                build_yolov7_conv(in_channels, mid_channels, 1),
                build_yolov7_conv(mid_channels, mid_channels, 3),
                build_yolov7_conv(mid_channels, mid_channels, 3),
            ]
        )
        self.mix = build_yolov7_conv(4 * mid_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to (B, out_channels, H, W)."""
        branch_outputs = [self.side(x)]
        for conv in self.chain:
            x = conv(x)
            branch_outputs.append(x)
        return self.mix(torch.cat(branch_outputs, 1))


class YOLOModule(BaseModule):
    """A module with PyTorch's default initialization, for which YOLO's learning rates are tuned. MMCV's is larger."""

    @override
    def init_weights(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.reset_parameters()

"""The lightweight receptive field block of the jujube SSD paper."""

import torch
from mmcv.cnn import ConvModule, DepthwiseSeparableConvModule
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.separable_conv import BATCH_NORM_CFG


def _build_conv(in_channels: int, out_channels: int, kernel_size: tuple[int, int] = (1, 1)) -> nn.Module:
    padding = (kernel_size[0] // 2, kernel_size[1] // 2)
    return ConvModule(in_channels, out_channels, kernel_size, padding=padding, norm_cfg=BATCH_NORM_CFG)


def _build_dilated_conv(channels: int, dilation: int) -> nn.Module:
    return DepthwiseSeparableConvModule(
        channels, channels, 3, padding=dilation, dilation=dilation, norm_cfg=BATCH_NORM_CFG
    )


class _ParallelConvs(nn.ModuleList):
    """Sums a horizontal and a vertical convolution of the same input."""

    def forward(self, x: Tensor) -> Tensor:
        horizontal_conv, vertical_conv = self
        return horizontal_conv(x) + vertical_conv(x)


@MODELS.register_module()
class LightRFB(nn.Module):
    """Three branches with receptive fields of 3, 9 and 15 cells, which are fused and added to the input.

    Args:
        in_channels: The channels of the input and the output.
        reduction: The ratio of `in_channels` to the channels of each branch.
    """

    def __init__(self, in_channels: int, reduction: int = 8) -> None:
        super().__init__()
        channels = in_channels // reduction
        convs_by_dilation: dict[int, list[nn.Module]] = {
            1: [],
            3: [_ParallelConvs([_build_conv(channels, channels, (1, 3)), _build_conv(channels, channels, (3, 1))])],
            5: [_build_conv(channels, channels, (1, 5)), _build_conv(channels, channels, (5, 1))],
        }
        self.branches = nn.ModuleList(
            nn.Sequential(_build_conv(in_channels, channels), *convs, _build_dilated_conv(channels, dilation))
            for dilation, convs in convs_by_dilation.items()
        )
        self.mix = ConvModule(len(self.branches) * channels, in_channels, 1, norm_cfg=BATCH_NORM_CFG, act_cfg=None)

    def forward(self, x: Tensor) -> Tensor:
        """Refine `x` (B, in_channels, H, W), keeping its shape."""
        branch_outputs = torch.cat([branch(x) for branch in self.branches], 1)
        return (x + self.mix(branch_outputs)).relu()

"""The depthwise separable 3x3 convolutions that FruitNet's and EfficientDet's necks share with their heads."""

from mmcv.cnn import DepthwiseSeparableConvModule
from timm.layers import SeparableConv2d

BATCH_NORM_CFG = {"type": "BN"}


def build_separable_block(channels: int, stride: int = 1) -> DepthwiseSeparableConvModule:
    """Build FruitNet's block.

    Args:
        channels: The channels of the input and the output.
        stride: The stride of the depthwise convolution.

    Returns:
        A depthwise and a pointwise convolution, each with BatchNorm, then ReLU.
    """
    return DepthwiseSeparableConvModule(
        channels, channels, 3, stride, padding=1, norm_cfg=BATCH_NORM_CFG, dw_act_cfg=None
    )


def build_separable_conv(in_channels: int, out_channels: int) -> SeparableConv2d:
    """Build EfficientDet's convolution.

    Args:
        in_channels: The channels of the input.
        out_channels: The channels of the output.

    Returns:
        A depthwise and a pointwise convolution, with biases and without normalization or activation.
    """
    return SeparableConv2d(in_channels, out_channels, bias=True)

"""EfficientDet's bidirectional feature pyramid."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmfruit.models.layers.separable_conv import build_separable_conv
from mmfruit.models.layers.weighted_fusion import FusionWeights

# P3 to P7.
NUM_BIFPN_LEVELS = 5


def _build_projection(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels))


def _downsample_feat(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, stride=2, padding=1)


class _FusionNode(nn.Module):
    """A weighted sum of feature maps of one shape, followed by a convolution."""

    def __init__(self, num_inputs: int, channels: int) -> None:
        super().__init__()
        self.weights = FusionWeights(num_inputs)
        self.mix = nn.Sequential(nn.SiLU(), build_separable_conv(channels, channels), nn.BatchNorm2d(channels))

    def forward(self, *feats: Tensor) -> Tensor:
        first_feat, *other_feats = self.weights(feats)
        return self.mix(sum(other_feats, first_feat))


class _BiFPNLayer(nn.Module):
    """One top-down and one bottom-up pass over the five levels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.top_down = nn.ModuleList(_FusionNode(2, channels) for _ in range(NUM_BIFPN_LEVELS - 1))
        self.bottom_up = nn.ModuleList(_FusionNode(num_inputs, channels) for num_inputs in (3, 3, 3, 2))

    def forward(self, feats: Sequence[Tensor], shortcuts: Sequence[Tensor]) -> list[Tensor]:
        """Fuse `feats`, P3 to P7. `shortcuts` are the third inputs of the bottom-up nodes of P4 to P6."""
        inner_feats = [feats[-1]]
        for node, feat in zip(self.top_down, reversed(feats[:-1]), strict=True):
            upsampled = F.interpolate(inner_feats[0], scale_factor=2.0)
            # Downsampling rounds an odd size up, so the upsampled map can be one cell too large.
            upsampled = upsampled[:, :, : feat.shape[2], : feat.shape[3]]
            inner_feats.insert(0, node(feat, upsampled))

        outputs = [inner_feats[0]]
        for index, node in enumerate(self.bottom_up):
            optional_shortcut = shortcuts[index : index + 1]  # Empty for P7.
            outputs.append(node(inner_feats[index + 1], _downsample_feat(outputs[-1]), *optional_shortcut))
        return outputs


@MODELS.register_module()
class BiFPN(BaseModule):
    """A stack of bidirectional pyramid layers with weighted fusion.

    Args:
        in_channels: The channels of the three inputs, at strides 8, 16 and 32.
        out_channels: The channels of every output level.
        layers: The number of BiFPN layers.
    """

    def __init__(self, in_channels: Sequence[int], out_channels: int, layers: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_build_projection(channels, out_channels) for channels in in_channels)
        # The first layer projects P4 and P5 a second time for its shortcuts.
        self.shortcuts = nn.ModuleList(_build_projection(channels, out_channels) for channels in in_channels[1:])
        self.extra = _build_projection(in_channels[-1], out_channels)
        self.layers = nn.ModuleList(_BiFPNLayer(out_channels) for _ in range(layers))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Add two coarser levels, and fuse all five.

        Args:
            inputs: Three feature maps (B, in_channels[i], H_i, W_i).

        Returns:
            Five feature maps (B, out_channels, H_i, W_i), at strides 8 to 128.
        """
        p6 = _downsample_feat(self.extra(inputs[-1]))
        feats = [projection(feat) for projection, feat in zip(self.lateral, inputs, strict=True)]
        feats += [p6, _downsample_feat(p6)]
        shortcuts = [projection(feat) for projection, feat in zip(self.shortcuts, inputs[1:], strict=True)]
        shortcuts.append(p6)
        for layer in self.layers:
            feats = layer(feats, shortcuts)
            shortcuts = feats[1:-1]
        return tuple(feats)

"""EfficientDet's head."""

from collections.abc import Sequence
from typing import Any, override

import torch.nn.functional as F
from mmdet.models import AnchorHead
from mmdet.registry import MODELS
from mmengine.model import bias_init_with_prob
from torch import Tensor, nn

from mmfruit.models.layers.separable_conv import build_separable_conv
from mmfruit.models.necks.bifpn import NUM_BIFPN_LEVELS


class _ConvTower(nn.Module):
    """Convolutions that all levels share, each with a separate BatchNorm per level."""

    def __init__(self, in_channels: int, num_convs: int, out_channels: int, initial_bias: float) -> None:
        super().__init__()
        self.convs = nn.ModuleList(build_separable_conv(in_channels, in_channels) for _ in range(num_convs))
        self.norms: Any = nn.ModuleList(
            nn.ModuleList(nn.BatchNorm2d(in_channels) for _ in range(num_convs)) for _ in range(NUM_BIFPN_LEVELS)
        )
        self.last = build_separable_conv(in_channels, out_channels)
        nn.init.constant_(self.last.conv_pw.bias, initial_bias)

    def forward(self, x: Tensor, level_index: int) -> Tensor:
        for conv, norm in zip(self.convs, self.norms[level_index], strict=True):
            x = F.silu(norm(conv(x)))
        return self.last(x)


@MODELS.register_module()
class EfficientDetHead(AnchorHead):
    """RetinaNet's head with separable convolutions.

    Args:
        stacked_convs: The number of convolutions before the last one, in each of the two branches.
        **kwargs: Passed to `AnchorHead`.
    """

    def __init__(self, stacked_convs: int, **kwargs: Any) -> None:
        self.stacked_convs = stacked_convs
        super().__init__(init_cfg=None, **kwargs)

    @override
    def _init_layers(self) -> None:
        cls_channels = self.num_base_priors * self.cls_out_channels
        reg_channels = self.num_base_priors * 4
        self.classify = _ConvTower(self.in_channels, self.stacked_convs, cls_channels, bias_init_with_prob(0.01))
        self.regress = _ConvTower(self.in_channels, self.stacked_convs, reg_channels, initial_bias=0)

    @override
    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Predict the class logits and box deltas of each level's anchors, A per cell.

        Args:
            x: Five feature maps (B, in_channels, H_i, W_i).

        Returns:
            `cls_scores`, each (B, A * K, H_i, W_i), and `bbox_preds`, each (B, A * 4, H_i, W_i).
        """
        cls_scores = [self.classify(feat, level_index) for level_index, feat in enumerate(x)]
        bbox_preds = [self.regress(feat, level_index) for level_index, feat in enumerate(x)]
        return cls_scores, bbox_preds

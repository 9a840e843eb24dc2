"""BiFPN's fast normalized fusion."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FusionWeights(nn.Module):
    """Scales each input by a learned weight. The weights are non-negative and sum to one.

    Args:
        num_inputs: The number of feature maps to fuse.
    """

    def __init__(self, num_inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_inputs))

    def forward(self, feats: Sequence[Tensor]) -> list[Tensor]:
        """Apply the weights.

        Args:
            feats: `num_inputs` feature maps (B, C_i, H, W).

        Returns:
            Each feature map times its weight, for the caller to sum or concatenate.
        """
        weights = self.weight.relu()
        normalized_weights = weights / (weights.sum() + 1e-4)
        return [feat * normalized_weights[index] for index, feat in enumerate(feats)]

"""Refining a box from the features along its edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The positions at which an edge is sampled, as fractions of its length.
_EDGE_POSITIONS = (0.2, 0.4, 0.6, 0.8)
# The width of each edge's hidden layer.
_HIDDEN_CHANNELS = 64


class EdgeRefiner(nn.Module):
    """Moves each edge of a box, by a small network on the finest feature map along that edge and at the box's center.

    A cell near the center of a large fruit sees its outline only coarsely. This runs on candidate boxes alone, so
    its cost does not grow with the image.

    Args:
        in_channels: The channels of the feature map.
        channels: The channels that it is reduced to before sampling.
        stride: The feature map's stride.
    """

    sample_points: Tensor
    cell_offsets: Tensor

    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.register_buffer("sample_points", _build_sample_points(), persistent=False)
        self.register_buffer("cell_offsets", torch.arange(2)[:, None, None], persistent=False)
        self.reduce = nn.Conv2d(in_channels, channels, 1)
        edge_channels = self.sample_points.shape[1] * channels
        self.hidden = nn.ModuleList(nn.Linear(edge_channels, _HIDDEN_CHANNELS) for _ in range(4))
        self.output = nn.ModuleList(nn.Linear(_HIDDEN_CHANNELS, 1) for _ in range(4))
        # Training starts from the unrefined boxes.
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, feat: Tensor, bboxes: Tensor, batch_indices: Tensor) -> Tensor:
        """Refine boxes.

        Args:
            feat: The output (B, channels, H, W) of `reduce`.
            bboxes: The boxes (N, 4), in pixels.
            batch_indices: The image (N,) of each box.

        Returns:
            The refined boxes (N, 4).
        """
        sizes = bboxes[:, 2:] - bboxes[:, :2]
        points = bboxes[:, None, None, :2] + self.sample_points * sizes[:, None, None]
        edge_feats = self._sample_features(feat, points, batch_indices).transpose(0, 1)
        hidden_feats = _apply_linear_layers(self.hidden, edge_feats).relu()
        offsets = _apply_linear_layers(self.output, hidden_feats).reshape(4, -1).T
        # An edge's error grows with the box, but less than in proportion.
        offset_scales = sizes.clamp(min=1).sqrt().repeat(1, 2)
        return bboxes + offsets * offset_scales

    def _sample_features(self, feat: Tensor, points: Tensor, batch_indices: Tensor) -> Tensor:
        """Interpolate `feat` at `points` (N, 4, S, 2), in pixels, and return (N, 4, S * channels)."""
        # Not `grid_sample`: it reads each channel separately, which makes it several times slower in ONNX Runtime.
        _, _, height, width = feat.shape
        cell_feats = feat.permute(0, 2, 3, 1).flatten(0, 2)
        # The x and y (2, N, 4 * S) are processed together, because each operation has a fixed cost in an export.
        positions = points.flatten(1, 2).permute(2, 0, 1) / self.stride - 0.5
        lower_positions = positions.floor()
        column_weights, row_weights = (positions - lower_positions)[..., None].unbind()
        # Clamped as integers, since the NaN positions of a diverged run must not raise before its loss is checked.
        columns, rows = (lower_positions.long()[:, None] + self.cell_offsets).clamp(min=0).unbind()
        row_starts = (batch_indices[:, None] * height + rows.clamp(max=height - 1)) * width
        left_indices, right_indices = (row_starts + columns.clamp(max=width - 1)[:, None]).unbind()
        left_feats = F.embedding(left_indices, cell_feats)
        right_feats = F.embedding(right_indices, cell_feats)
        top_feats, bottom_feats = _interpolate(left_feats, right_feats, column_weights).unbind()
        samples = _interpolate(top_feats, bottom_feats, row_weights)
        return samples.reshape(-1, 4, self.sample_points.shape[1] * self.reduce.out_channels)


def _apply_linear_layers(layers: nn.ModuleList, inputs: Tensor) -> Tensor:
    """Apply each of four `layers` to its row of `inputs` (4, N, C), in one operation."""
    weights = torch.stack([layer.get_parameter("weight").T for layer in layers])
    biases = torch.stack([layer.get_parameter("bias")[None] for layer in layers])
    return inputs @ weights + biases


def _interpolate(start: Tensor, end: Tensor, weights: Tensor) -> Tensor:
    """`torch.lerp` exports as twice as many operations."""
    return start + weights * (end - start)


def _build_sample_points() -> Tensor:
    """Return the points (4, S, 2) on the left, top, right and bottom edge of a unit box, each with its center."""
    center = [0.5, 0.5]
    left = [[0.0, position] for position in _EDGE_POSITIONS]
    top = [[position, 0.0] for position in _EDGE_POSITIONS]
    right = [[1.0, position] for position in _EDGE_POSITIONS]
    bottom = [[position, 1.0] for position in _EDGE_POSITIONS]
    return torch.tensor([[*edge, center] for edge in (left, top, right, bottom)])

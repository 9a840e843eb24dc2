"""A detector for pretraining, with an auxiliary loss on the color of each fruit."""

from typing import override

import torch
from mmdet.models import SingleStageDetector
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from torch import Tensor

from mmfruit.models.task_modules.dynamic_assigner import select_candidate_priors
from mmfruit.models.utils import concat_gt_instances, flatten_predictions, get_grid_sizes

# The RGB centers of the histogram's bins: red, orange, yellow, green, white, brown, purple and black.
_PALETTE = (
    (200, 40, 35),
    (230, 120, 40),
    (220, 190, 60),
    (100, 150, 50),
    (200, 205, 190),
    (110, 75, 50),
    (80, 40, 90),
    (25, 25, 25),
)
# The standard deviation of a bin, in the space of `_embed_colors`. It is about half the distance between bins.
_BIN_WIDTH = 0.07
# The weight of brightness relative to chromaticity. It is low because shading changes brightness.
_BRIGHTNESS_WEIGHT = 0.25
# Added to the sum of a pixel's channels, because the chromaticity of a dark pixel is mostly noise.
_DARK_LEVEL = 30
# The rows and columns at which a box is sampled, as fractions of its size. All lie inside an inscribed ellipse.
_SAMPLE_POSITIONS = (0.2, 0.32, 0.44, 0.56, 0.68, 0.8)
# The activation of a full bin, which is about that of the head's other features.
_FULL_BIN_ACTIVATION = 2
_LOSS_WEIGHT = 0.3


@MODELS.register_module()
class ColorSupervisedDetector(SingleStageDetector):
    """A FruitNet whose first head features are trained to hold the color histogram of the fruit at each cell.

    With `fruit` as its only class, a detector learns to ignore color, which most grades depend on. This loss keeps
    color available to the class predictors of a fine-tuned model. It adds no parameters, and no work to inference.
    """

    @override
    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        batch_gt_instances, batch_gt_instances_ignore, batch_img_metas = unpack_gt_instances(batch_data_samples)
        head = self.bbox_head
        feats = head.run_towers(self.extract_feat(batch_inputs))
        losses = head.loss_by_feat(
            head.run_predictors(feats), batch_gt_instances, batch_img_metas, batch_gt_instances_ignore
        )

        gt_bboxes, _, batch_indices = concat_gt_instances(batch_gt_instances)
        normalized_pixels = sample_box_pixels(batch_inputs, gt_bboxes, batch_indices)
        pixels = normalized_pixels * self.data_preprocessor.std.flatten() + self.data_preprocessor.mean.flatten()
        # The square root gives weight to a small blemish or blush.
        targets = _FULL_BIN_ACTIVATION * compute_color_histograms(pixels).sqrt()
        return losses | {"loss_color": self._compute_color_loss(feats, gt_bboxes, batch_indices, targets)}

    def _compute_color_loss(
        self, feats: list[Tensor], gt_bboxes: Tensor, batch_indices: Tensor, targets: Tensor
    ) -> Tensor:
        """Return the squared error between `targets` (G, bins) and the features at each box's candidate priors."""
        color_feats = flatten_predictions([feat[:, : len(_PALETTE)] for feat in feats], len(_PALETTE))
        strides = gt_bboxes.new_tensor(self.bbox_head.strides)
        prior_indices, valid_mask = select_candidate_priors(gt_bboxes, strides, get_grid_sizes(feats))
        errors = (color_feats[batch_indices[:, None], prior_indices] - targets[:, None]).square().sum(-1)
        box_errors = (errors * valid_mask).sum(1) / valid_mask.sum(1).clamp(min=1)
        return _LOSS_WEIGHT * box_errors.sum() / max(1, len(box_errors))


def sample_box_pixels(images: Tensor, bboxes: Tensor, batch_indices: Tensor) -> Tensor:
    """Sample a grid of pixels inside each box.

    Args:
        images: The batch (B, 3, H, W).
        bboxes: Boxes (G, 4) that lie inside their images.
        batch_indices: The image (G,) of each box.

    Returns:
        The pixels (G, S, 3).
    """
    positions = bboxes.new_tensor(_SAMPLE_POSITIONS)
    sizes = bboxes[:, 2:] - bboxes[:, :2]
    points = bboxes[:, None, :2] + torch.cartesian_prod(positions, positions) * sizes[:, None]
    columns, rows = points.long().unbind(-1)
    return images[batch_indices[:, None], :, rows, columns]


def compute_color_histograms(pixels: Tensor) -> Tensor:
    """Assign each pixel softly to the palette's colors.

    Args:
        pixels: RGB values (G, S, 3) from 0 to 255.

    Returns:
        The histograms (G, bins), each of which sums to 1.
    """
    differences = _embed_colors(pixels)[:, :, None] - _embed_colors(pixels.new_tensor(_PALETTE))
    logits = -differences.square().sum(-1) / (2 * _BIN_WIDTH**2)
    return logits.softmax(-1).mean(1)


def _embed_colors(colors: Tensor) -> Tensor:
    """Convert RGB values (..., 3) to chromaticity and weighted brightness (..., 4)."""
    channel_sums = colors.sum(-1, keepdim=True)
    brightness = channel_sums / (3 * 255)
    return torch.cat([colors / (channel_sums + _DARK_LEVEL), _BRIGHTNESS_WEIGHT * brightness], -1)

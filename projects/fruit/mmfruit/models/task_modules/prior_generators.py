"""Prior generators whose shapes come from SSD's rule, from YOLO's table, or from clustering a dataset's boxes."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf, sqrt
from typing import override

import numpy as np
import torch
from mmdet.models.task_modules import YOLOAnchorGenerator
from mmdet.registry import TASK_UTILS
from scipy.cluster.vq import kmeans
from torch import Tensor

# For each level, the width and height of each prior as fractions of the input size.
type PriorShapes = list[list[list[float]]]

# An SSD level is fitted to boxes of up to this many strides. Larger boxes go to the next level.
_MAX_BOX_SIZE_IN_STRIDES = 4
# The number of jittered boxes that are clustered.
_NUM_SAMPLES = 4000
# An SSD level with fewer samples than this per prior keeps its default shapes.
_MIN_SAMPLES_PER_PRIOR = 10
# The standard deviation of the jitter of a sample's log-scale.
_SCALE_JITTER_STD = 0.2
# The standard deviation of the independent jitter of its log-width and log-height.
_ASPECT_JITTER_STD = 0.05


def compute_ssd_shapes(ratios: Sequence[Sequence[float]]) -> PriorShapes:
    """Apply SSD's rule: the first level has scale 0.1, and the others rise evenly from 0.2 to 0.9.

    Args:
        ratios: For each level, the aspect ratios above 1. Each also gives its reciprocal.

    Returns:
        For each level, two squares and then two shapes per ratio.
    """
    scale_step = 0.7 / (len(ratios) - 2)
    scales = [0.1] + [0.2 + scale_step * index for index in range(len(ratios))]
    shapes = []
    for (scale, next_scale), level_ratios in zip(pairwise(scales), ratios, strict=True):
        intermediate_scale = sqrt(scale * next_scale)
        squares = [[scale, scale], [intermediate_scale, intermediate_scale]]
        width_factors = [sqrt(ratio) ** exponent for ratio in level_ratios for exponent in (1, -1)]
        rectangles = [[scale * factor, scale / factor] for factor in width_factors]
        shapes.append(squares + rectangles)
    return shapes


@TASK_UTILS.register_module()
class SSDPriorGenerator(YOLOAnchorGenerator):
    """SSD's priors. If every level has a stride, they suit an input of any shape, and otherwise a square one.

    Args:
        input_size: The size of the network's input, in pixels.
        strides: The stride of each level. None spaces that level's cells evenly over the input.
        ratios: The aspect ratios of each level, as in `compute_ssd_shapes`.
        shapes: Prior shapes that replace those of SSD's rule.
        offsets: For each level, the center of its first cell, in cells. By default 0.5.
    """

    def __init__(
        self,
        input_size: int,
        strides: Sequence[int | None],
        ratios: Sequence[Sequence[float]],
        shapes: PriorShapes | None = None,
        offsets: Sequence[float] | None = None,
    ) -> None:
        self.input_size = input_size
        self.offsets = offsets or [0.5] * len(strides)
        self.configured_strides = strides
        self.shapes = shapes or compute_ssd_shapes(ratios)
        # The parent's constructor requires the same number of priors on every level, which SSD300 does not have.
        # Its attributes are therefore set here.
        self.strides = [(stride or input_size,) * 2 for stride in strides]
        self.base_sizes = [
            [(width * input_size, height * input_size) for width, height in level_shapes]
            for level_shapes in self.shapes
        ]
        self.base_anchors = [self.gen_single_level_base_anchors(sizes, center=(0, 0)) for sizes in self.base_sizes]
        self.use_box_type = False

    @override
    def single_level_grid_priors(
        self, featmap_size: tuple[int, int], level_idx: int, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> Tensor:
        """Generate the priors of one level, centered on its cells.

        Args:
            featmap_size: The level's H and W.
            level_idx: The level's index.
            dtype: Ignored, because half precision cannot represent pixel coordinates exactly.
            device: The device of the result.

        Returns:
            The boxes (H * W * priors per cell, 4), in float32.
        """
        stride = self.configured_strides[level_idx]

        def compute_cell_centers(num_cells: int) -> Tensor:
            grid_centers = torch.arange(num_cells, dtype=torch.float32, device=device) + self.offsets[level_idx]
            return grid_centers * (stride or self.input_size / int(num_cells))

        height, width = featmap_size
        y, x = torch.meshgrid(compute_cell_centers(height), compute_cell_centers(width), indexing="ij")
        shifts = torch.stack([x, y, x, y], -1).view(-1, 1, 4)
        return (shifts + self.base_anchors[level_idx].to(device)).view(-1, 4)

    @override
    def grid_anchors(self, featmap_sizes: Sequence[tuple[int, int]], device: str = "cpu") -> list[Tensor]:
        """Return `grid_priors`. MMDeploy calls this older name, and the parent's centers priors on cell corners."""
        return self.grid_priors(featmap_sizes, device=device)

    def fit_shapes(self, box_shapes: np.ndarray) -> PriorShapes:
        """Cluster boxes into prior shapes, level by level.

        Args:
            box_shapes: The width and height (N, 2) of the training boxes, as fractions of the input size.

        Returns:
            As many shapes as `self.shapes` has. A level with too few boxes keeps its own.
        """
        rng = np.random.default_rng(0)
        log_shapes = _sample_log_shapes(box_shapes, rng)
        box_sizes = np.exp(log_shapes.mean(1)) * self.input_size
        fitted_shapes = []
        min_size = 0.0
        for stride, default_shapes in zip(self.configured_strides, self.shapes, strict=True):
            # A level with the stride of the one before it still takes larger boxes.
            max_size = max(stride * _MAX_BOX_SIZE_IN_STRIDES, 2 * min_size) if stride else inf
            level_samples = log_shapes[(box_sizes >= min_size) & (box_sizes < max_size)]
            num_priors = len(default_shapes)
            has_enough_samples = len(level_samples) >= _MIN_SAMPLES_PER_PRIOR * num_priors
            level_shapes = _cluster_shapes(level_samples, num_priors, rng) if has_enough_samples else []
            fitted_shapes.append(level_shapes if len(level_shapes) == num_priors else default_shapes)
            min_size = max_size
        return fitted_shapes


@TASK_UTILS.register_module()
class YOLOPriorGenerator(SSDPriorGenerator):
    """YOLO's anchors.

    Args:
        input_size: The long edge of the network's input, in pixels.
        strides: The stride of each level.
        base_sizes: For each level, the width and height of each anchor, in pixels.
        shapes: Prior shapes that replace `base_sizes`.
    """

    def __init__(
        self,
        input_size: int,
        strides: Sequence[int],
        base_sizes: Sequence[Sequence[Sequence[float]]],
        shapes: PriorShapes | None = None,
    ) -> None:
        super().__init__(input_size, strides, ratios=[], shapes=shapes or np.divide(base_sizes, input_size).tolist())

    @override
    def fit_shapes(self, box_shapes: np.ndarray) -> PriorShapes:
        """Cluster all of `box_shapes` (N, 2) at once, and give the smallest anchors to the finest level."""
        rng = np.random.default_rng(0)
        anchors_per_level = len(self.shapes[0])
        num_anchors = anchors_per_level * len(self.shapes)
        anchor_shapes = _cluster_shapes(_sample_log_shapes(box_shapes, rng), num_anchors, rng)
        # The largest shape replaces any empty cluster.
        anchor_shapes += anchor_shapes[-1:] * (num_anchors - len(anchor_shapes))
        stride_ranks = [sorted(self.strides).index(stride) for stride in self.strides]
        return [anchor_shapes[rank * anchors_per_level : (rank + 1) * anchors_per_level] for rank in stride_ranks]


def _sample_log_shapes(box_shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the logarithms of `box_shapes` (N, 2) with jitter, because augmentation and new images vary the scale."""
    log_shapes = rng.choice(np.log(box_shapes), _NUM_SAMPLES)
    scale_jitter = rng.normal(0, _SCALE_JITTER_STD, (_NUM_SAMPLES, 1))
    aspect_jitter = rng.normal(0, _ASPECT_JITTER_STD, (_NUM_SAMPLES, 2))
    return log_shapes + scale_jitter + aspect_jitter


def _cluster_shapes(log_shapes: np.ndarray, num_clusters: int, rng: np.random.Generator) -> list[list[float]]:
    """Return the k-means centroids of `log_shapes` (N, 2) as shapes, by ascending area. Empty clusters are dropped."""
    centroids, _ = kmeans(log_shapes, num_clusters, iter=3, rng=rng)
    return sorted(np.exp(centroids).round(4).tolist(), key=np.prod)

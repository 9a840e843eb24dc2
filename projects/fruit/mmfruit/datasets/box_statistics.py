"""The input size, crop size and crop counts that suit the boxes of a dataset."""

from collections.abc import Sequence
from math import prod

import numpy as np

from mmfruit.structures.annotations import ImageRecord

# Input and crop sizes are multiples of the network's largest stride.
_SIZE_DIVISOR = 32
# The quantile of box size that determines the input size.
_SMALL_BOX_QUANTILE = 0.1
# The size in pixels that a box at that quantile should reach: three cells of the finest feature map.
_SMALL_BOX_TARGET_SIZE = 24
# The lower bound of the input size, unless the images are smaller.
_MIN_INPUT_SIZE = 256
# The upper bound of the input size.
_MAX_INPUT_SIZE = 1920
# The quantile of box size that determines the crop size.
_LARGE_BOX_QUANTILE = 0.9
# The ratio of the crop size to the long edge of a box at that quantile.
_CROP_MARGIN_FACTOR = 1.5
# The lower bound of the crop size, unless the input size is smaller.
_MIN_CROP_SIZE = 192
# The number of crops of an image is proportional to its box count raised to this power.
_BOX_COUNT_EXPONENT = 0.7


def compute_median_image_size(records: Sequence[ImageRecord]) -> list[int]:
    """Find the image of median area.

    Args:
        records: The training images.

    Returns:
        Its width and height, in pixels.
    """
    sizes_by_area = sorted(([record.width, record.height] for record in records), key=prod)
    return sizes_by_area[len(records) // 2]


def fit_input_size(records: Sequence[ImageRecord], input_scale: float = 1) -> int:
    """Choose the input size at which the small boxes are large enough to detect.

    Args:
        records: The training images, with at least one box that is not ignored.
        input_scale: How many times larger the network needs a small box than one with a feature map at stride 8.

    Returns:
        The long edge in pixels. Up to rounding it is at most `input_scale` times the images' own, since upscaling
        adds no information.
    """
    box_scales = np.sqrt(_compute_relative_box_sizes(records).prod(1))
    small_box_scale = np.quantile(box_scales, _SMALL_BOX_QUANTILE)
    input_size = np.clip(input_scale * _SMALL_BOX_TARGET_SIZE / small_box_scale, _MIN_INPUT_SIZE, _MAX_INPUT_SIZE)
    median_long_edge = np.median([max(record.width, record.height) for record in records])
    return _round_size(min(input_scale * median_long_edge, input_size))


def fit_crop_size(records: Sequence[ImageRecord], input_size: int) -> int:
    """Choose a crop size that contains all but the largest boxes, with a margin.

    Args:
        records: The training images, with at least one box that is not ignored.
        input_size: The long edge to which the images are resized, in pixels.

    Returns:
        The size of the square crops, in pixels.
    """
    box_long_edges = _compute_relative_box_sizes(records).max(1)
    large_box_size = input_size * np.quantile(box_long_edges, _LARGE_BOX_QUANTILE)
    crop_size = max(_MIN_CROP_SIZE, _CROP_MARGIN_FACTOR * large_box_size)
    return _round_size(min(input_size, crop_size))


def count_crops_per_image(records: Sequence[ImageRecord], input_size: int, crop_size: int) -> int:
    """Count the crops that cover a typical image, so that an epoch has as many pixels as one of whole images.

    Args:
        records: The training images.
        input_size: The long edge to which the images are resized, in pixels.
        crop_size: The size of the square crops, in pixels.

    Returns:
        The mean number of crops per image and epoch, at least 1.
    """
    aspect_ratios = [min(record.width, record.height) / max(record.width, record.height) for record in records]
    area_ratio = float(np.median(aspect_ratios)) * (input_size / crop_size) ** 2
    return max(1, round(area_ratio))


def allocate_crops(records: Sequence[ImageRecord], mean_crop_count: int) -> list[int]:
    """Distribute an epoch's crops by box count, because a few crowded images often contain most of the small boxes.

    Args:
        records: The training images.
        mean_crop_count: The mean number of crops per image, before rounding.

    Returns:
        The number of crops of each image, at least 1.
    """
    box_counts = np.array([max(1, len(record.boxes)) for record in records])
    weights = box_counts**_BOX_COUNT_EXPONENT * [record.weight for record in records]
    crop_counts = (mean_crop_count * weights / weights.mean()).round().astype(int)
    return np.maximum(1, crop_counts).tolist()


def _round_size(size: float) -> int:
    return max(2, round(size / _SIZE_DIVISOR)) * _SIZE_DIVISOR


def _compute_relative_box_sizes(records: Sequence[ImageRecord]) -> np.ndarray:
    """Return the width and height (N, 2) of the boxes that are not ignored, as fractions of their image's long edge."""
    boxes = np.concatenate(
        [record.get_xyxy()[~record.get_ignore_flags()] / max(record.width, record.height) for record in records]
    )
    return boxes[:, 2:] - boxes[:, :2]

"""Geometric augmentation, with one affine warp per source image.

Points and sizes are (2,) arrays of x and y. A window is a (2, 2) array: the top-left and the bottom-right corner of a
rectangle of the output image.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, override

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes

from mmfruit.datasets.transforms.color import sample_log_uniform
from mmfruit.datasets.transforms.loading import Sample, get_gt_bboxes
from mmfruit.media.resize import get_input_shape

# ImageNet's mean, which normalization maps to zero.
_PADDING_BGR = (104, 116, 124)
# A box whose visible fraction is below this is dropped.
_MIN_VISIBLE_FRACTION_TO_KEEP = 0.1
# A kept box whose visible fraction is below this is marked as ignored.
_MIN_VISIBLE_FRACTION_TO_TRAIN = 0.4
# The matrix of a rotation by 90 degrees.
_ROTATION_90 = [[0, -1], [1, 0]]
# The direction from a mosaic's center to each of its quadrants.
_QUADRANT_DIRECTIONS = [[-1, -1], [-1, 1], [1, -1], [1, 1]]


class _GroundTruth(NamedTuple):
    """The boxes (N, 4) in one window of the output image, with their labels (N,) and ignore flags (N,)."""

    bboxes: np.ndarray
    labels: np.ndarray
    ignore_flags: np.ndarray


@TRANSFORMS.register_module()
class RandomView(BaseTransform):
    """Randomly scale, translate, flip and rotate an image and its boxes into a square output image.

    It replaces `img`, `img_shape`, `gt_bboxes`, `gt_bboxes_labels` and `gt_ignore_flags`.

    Args:
        size: The size of the output image, in pixels.
        keep_ratio: Whether a scale of 1 resizes the image's long edge to `size`, instead of both edges.
        zoom: The range from which the scale is sampled, log-uniformly.
        stretch: The maximum factor of the aspect ratio jitter.
        flip_horizontal: The probability of a horizontal flip.
        flip_vertical: The probability of a vertical flip.
        quarter_turns: Whether to rotate by a random multiple of 90 degrees.
        mosaic: The probability that the output combines four images, which meet at a random point.
    """

    def __init__(
        self,
        size: int,
        keep_ratio: bool = False,
        zoom: tuple[float, float] = (1, 1),
        stretch: float = 1,
        flip_horizontal: float = 0,
        flip_vertical: float = 0,
        quarter_turns: bool = False,
        mosaic: float = 0,
    ) -> None:
        self.input_size, _ = get_input_shape(size, size, size, keep_ratio)
        self.output_size = self.input_size
        self.keep_ratio = keep_ratio
        self.scale_range = zoom
        self.max_aspect_jitter = stretch
        self.flip_probs = np.array([flip_horizontal, flip_vertical])
        self.should_rotate = quarter_turns
        self.mosaic_prob = mosaic

    @override
    def transform(self, results: Sample) -> Sample:
        output_image = np.empty((self.output_size, self.output_size, 3), np.uint8)
        scale = self._sample_scale(results)
        if self.mosaic_prob and np.random.random() < self.mosaic_prob:
            window_gts = list(self._render_mosaic(results, scale, output_image))
        else:
            full_window = np.array([[0, 0], [self.output_size, self.output_size]])
            window_gts = [self._render_window(results, scale, output_image, full_window)]
        return results | {
            "img": output_image,
            "img_shape": output_image.shape[:2],
            "gt_bboxes": HorizontalBoxes(np.concatenate([gt.bboxes for gt in window_gts])),
            "gt_bboxes_labels": np.concatenate([gt.labels for gt in window_gts]),
            "gt_ignore_flags": np.concatenate([gt.ignore_flags for gt in window_gts]),
        }

    def _sample_scale(self, sample: Sample) -> float:
        return sample_log_uniform(*self.scale_range)

    def _render_window(
        self, sample: Sample, scale: float, output_image: np.ndarray, window: np.ndarray
    ) -> _GroundTruth:
        """Fill `window` of `output_image` with a random transform of `sample`."""
        matrix, warped_size = self._sample_matrix(sample, scale)
        image_center = self._sample_image_center(sample, matrix, warped_size, window)
        return _warp_sample(sample, matrix, image_center, output_image, window)

    def _render_mosaic(self, first_sample: Sample, scale: float, output_image: np.ndarray) -> Iterator[_GroundTruth]:
        """Fill `output_image` with up to four images of one `scale`, each with a corner at the mosaic's center."""
        relative_shift = scale * np.random.uniform(-0.5, 0.5, 2) + np.random.uniform(-0.1, 0.1, 2)
        mosaic_center = np.round(self.input_size * (0.5 + relative_shift))
        for sample, direction, window in _iter_quadrants(first_sample, mosaic_center, self.output_size):
            matrix, warped_size = self._sample_matrix(sample, scale)
            image_center = mosaic_center + direction * warped_size / 2
            yield _warp_sample(sample, matrix, image_center, output_image, window)

    def _sample_matrix(self, sample: Sample, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a random linear transform (2, 2) of the image of `sample`, and the image's size after it."""
        image_size = _get_image_size(sample)
        width_jitter = sample_log_uniform(1 / self.max_aspect_jitter, self.max_aspect_jitter) ** 0.5
        relative_size = image_size / image_size.max() if self.keep_ratio else 1
        scaled_size = self.input_size * scale * np.array([width_jitter, 1 / width_jitter]) * relative_size
        flip_signs = np.where(np.random.random(2) < self.flip_probs, -1, 1)
        num_rotations = np.random.randint(4) if self.should_rotate else 0
        rotation = np.linalg.matrix_power(_ROTATION_90, num_rotations)
        matrix = rotation @ np.diag(flip_signs * scaled_size / image_size)
        return matrix, np.abs(rotation) @ scaled_size

    def _sample_image_center(
        self, sample: Sample, matrix: np.ndarray, warped_size: np.ndarray, window: np.ndarray
    ) -> np.ndarray:
        """Return a random position at which a larger image covers `window`, and a smaller one lies inside it."""
        window_size = window[1] - window[0]
        return window.mean(0) + (warped_size - window_size) * np.random.uniform(-0.5, 0.5, 2)


@TRANSFORMS.register_module()
class RandomCrops(RandomView):
    """Take a random square crop of the image, at the scale at which the network runs on the whole image.

    A mosaic consists of four such crops, each with its own scale.

    Args:
        crop: The size of the output image, in pixels. It is rounded to a multiple of 32.
        on_fruit: The probability that the crop is positioned to contain a random ground-truth box.
        box_size_range: The range, in output pixels, to which the image's median box is scaled, as far as `zoom`
            allows. It shows each of several datasets at the same scales. None samples from `zoom` alone.
        **kwargs: Passed to `RandomView`. `size` is the long edge of the whole image at a scale of 1.
    """

    def __init__(
        self, crop: int, on_fruit: float, box_size_range: tuple[float, float] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.output_size, _ = get_input_shape(crop, crop, crop, keep_ratio=True)
        self.object_crop_prob = on_fruit
        self.box_size_range = box_size_range

    @override
    def _sample_scale(self, sample: Sample) -> float:
        gt_bboxes = get_gt_bboxes(sample)
        if self.box_size_range is None or not len(gt_bboxes):
            return super()._sample_scale(sample)
        box_sizes = np.sqrt((gt_bboxes[:, 2:] - gt_bboxes[:, :2]).prod(1))
        median_size = np.median(box_sizes) * self.input_size / _get_image_size(sample).max()
        return sample_log_uniform(*np.clip(np.divide(self.box_size_range, median_size), *self.scale_range))

    @override
    def _sample_image_center(
        self, sample: Sample, matrix: np.ndarray, warped_size: np.ndarray, window: np.ndarray
    ) -> np.ndarray:
        gt_bboxes = get_gt_bboxes(sample)[~sample["gt_ignore_flags"]]
        if not len(gt_bboxes) or np.random.random() >= self.object_crop_prob:
            return super()._sample_image_center(sample, matrix, warped_size, window)
        box_corners = gt_bboxes[np.random.randint(len(gt_bboxes))].reshape(2, 2)
        # Relative to the image's center, in pixels of the output image.
        warped_corners = (box_corners - _get_image_size(sample) / 2) @ matrix.T
        window_size = window[1] - window[0]
        margin = window_size - np.ptp(warped_corners, axis=0)
        shift = margin * np.random.uniform(-0.5, 0.5, 2) - warped_corners.mean(0)
        max_shift = np.abs(warped_size - window_size) / 2
        return window.mean(0) + shift.clip(-max_shift, max_shift)

    @override
    def _render_mosaic(self, first_sample: Sample, scale: float, output_image: np.ndarray) -> Iterator[_GroundTruth]:
        mosaic_center = np.round(self.output_size * np.random.uniform(0.3, 0.7, 2))
        for sample, _, window in _iter_quadrants(first_sample, mosaic_center, self.output_size):
            yield self._render_window(sample, self._sample_scale(sample), output_image, window)


def _get_image_size(sample: Sample) -> np.ndarray:
    height, width = sample["img"].shape[:2]
    return np.array([width, height])


def _iter_quadrants(
    first_sample: Sample, mosaic_center: np.ndarray, output_size: int
) -> Iterator[tuple[Sample, np.ndarray, np.ndarray]]:
    """Yield a sample, the direction and the window for each non-empty quadrant around `mosaic_center`."""
    for index, direction in enumerate(np.random.permutation(_QUADRANT_DIRECTIONS)):
        outer_corner = output_size * (direction > 0)
        window = np.sort([mosaic_center, outer_corner], axis=0).clip(0, output_size).astype(int)
        if (window[1] > window[0]).all():
            sample = first_sample if index == 0 else first_sample["load_random_sample"]()
            yield sample, direction, window


def _warp_sample(
    sample: Sample, matrix: np.ndarray, image_center: np.ndarray, output_image: np.ndarray, window: np.ndarray
) -> _GroundTruth:
    """Fill `window` of `output_image` with `sample`, transformed by `matrix` and centered on `image_center`."""
    translation = image_center - matrix @ _get_image_size(sample) / 2
    # OpenCV's origin is the center of the first pixel, and that of boxes is its corner.
    pixel_translation = translation - window[0] + matrix.sum(1) / 2 - 0.5
    affine_matrix = np.column_stack([matrix, pixel_translation])
    (left, top), (right, bottom) = window.tolist()
    output_image[top:bottom, left:right] = cv2.warpAffine(
        sample["img"], affine_matrix, (right - left, bottom - top), borderValue=_PADDING_BGR
    )

    # A flip or a rotation swaps a box's corners, so they are sorted again.
    warped_corners = np.sort(get_gt_bboxes(sample).reshape(-1, 2, 2) @ matrix.T + translation, axis=1)
    clipped_corners = warped_corners.clip(*window)
    visible_fractions = (np.diff(clipped_corners, axis=1) / np.diff(warped_corners, axis=1)).prod((1, 2))
    keep_mask = visible_fractions >= _MIN_VISIBLE_FRACTION_TO_KEEP
    ignore_flags = sample["gt_ignore_flags"] | (visible_fractions < _MIN_VISIBLE_FRACTION_TO_TRAIN)
    bboxes = clipped_corners[keep_mask].reshape(-1, 4).astype(np.float32)
    return _GroundTruth(bboxes, sample["gt_bboxes_labels"][keep_mask], ignore_flags[keep_mask])

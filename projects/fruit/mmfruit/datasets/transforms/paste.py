"""Pasting procedural fruit, whose boxes are exact where human annotations are loose."""

from collections.abc import Iterator
from typing import override

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes
from numpy.random import normal, randint, random, uniform

from mmfruit.datasets.transforms.color import sample_log_uniform
from mmfruit.datasets.transforms.loading import Sample, get_gt_bboxes
from mmfruit.datasets.transforms.rendering import (
    Sprite,
    render_belt,
    render_fruit,
    render_leaf,
    render_shadow,
    render_skin,
    sample_fruit_color,
)

# In the instance map, a pixel of the source image.
_UNCOVERED = 0
# In the instance map, a pixel of a leaf or a stem. Pasted fruit are numbered from the next value.
_FOLIAGE = 1
# A pasted fruit whose visible fraction is below this is marked as ignored.
_MIN_VISIBLE_FRACTION = 0.25
# An annotated box is marked as ignored when more than this fraction of it is covered.
_MAX_COVERED_FRACTION_TO_TRAIN = 0.2
# An annotated box is dropped when more than this fraction of it is covered.
_MAX_COVERED_FRACTION_TO_KEEP = 0.85


@TRANSFORMS.register_module()
class PasteFruit(BaseTransform):
    """Paste a cluster of procedural fruit of label 0, partly hidden by each other and by leaves.

    Each box encloses the visible pixels of its fruit.

    Args:
        prob: The probability of pasting into a sample.
        size_range: The range of a fruit's length, in pixels.
        max_count: The largest number of fruit in a sample.
        belt_prob: The probability that a plain belt replaces the image under the pasted fruit.
    """

    def __init__(self, prob: float, size_range: tuple[int, int], max_count: int = 8, belt_prob: float = 0) -> None:
        self.prob = prob
        self.size_range = size_range
        self.max_count = max_count
        self.belt_prob = belt_prob

    @override
    def transform(self, results: Sample) -> Sample:
        if random() >= self.prob:
            return results
        source = results["img"]
        gt_bboxes = get_gt_bboxes(results)
        is_belt = random() < self.belt_prob
        image = render_belt(*source.shape[:2]) if is_belt else source.copy()
        instance_map = np.full(source.shape[:2], _FOLIAGE if is_belt else _UNCOVERED, np.uint8)

        full_areas: list[float] = []
        for sprite, center, is_fruit in self._sample_objects(source, gt_bboxes, is_belt):
            _paste_sprite(image, instance_map, sprite, center, _FOLIAGE + 1 + len(full_areas) if is_fruit else _FOLIAGE)
            if is_fruit:
                full_areas.append(sprite.alpha.sum())

        pasted_bboxes, pasted_ignore_flags = _find_visible_boxes(instance_map, full_areas)
        covered = _compute_covered_fractions(instance_map, gt_bboxes)
        keep_mask = covered <= _MAX_COVERED_FRACTION_TO_KEEP
        ignore_flags = results["gt_ignore_flags"] | (covered > _MAX_COVERED_FRACTION_TO_TRAIN)
        return results | {
            "img": image,
            "gt_bboxes": HorizontalBoxes(np.concatenate([gt_bboxes[keep_mask], pasted_bboxes])),
            "gt_bboxes_labels": np.pad(results["gt_bboxes_labels"][keep_mask], (0, len(pasted_bboxes))),
            "gt_ignore_flags": np.concatenate([ignore_flags[keep_mask], pasted_ignore_flags]),
        }

    def _sample_objects(
        self, source: np.ndarray, gt_bboxes: np.ndarray, is_belt: bool
    ) -> Iterator[tuple[Sprite, np.ndarray, bool]]:
        """Yield each sprite, its center (2,) and whether it is a fruit, from back to front."""
        extent = np.array(source.shape[1::-1])
        typical_size = sample_log_uniform(*self.size_range)
        light_direction = np.array([normal(0, 0.6), normal(-0.3, 0.6), 1])
        light_direction /= np.linalg.norm(light_direction)
        exposure = np.clip(source[::16, ::16].mean() / 110, 0.4, 1.1) ** uniform(0, 1)
        color = sample_fruit_color()
        center = extent * uniform(0.15, 0.85, 2)
        # Fewer large fruit, which would only hide each other.
        for _ in range(randint(1, 1 + min(self.max_count, 1 + int((extent.min() / typical_size) ** 2)))):
            size = max(8, round(typical_size * sample_log_uniform(0.7, 1.3)))
            color = color if random() < 0.7 else sample_fruit_color()
            if len(gt_bboxes) and random() < 0.25:
                skin = _crop_skin(source, gt_bboxes[randint(len(gt_bboxes))], size)
            else:
                skin = render_skin(size, color * float(exposure))
            fruit = render_fruit(skin, light_direction)
            # One shadow per lamp. Otherwise a real belt's shadows, which are as round as fruit, are detected.
            for _ in range(randint(4) if is_belt else 0):
                yield render_shadow(fruit), center + _sample_offset(size * uniform(0.2, 1)), False
            yield fruit, center, True
            if not is_belt and random() < 0.5:
                leaf_color = source[randint(extent[1]), randint(extent[0])].astype(np.float32)
                leaf = render_leaf(round(min(size * uniform(0.8, 2), extent.min() / 2)), leaf_color)
                yield leaf, center + _sample_offset(size * uniform(0.4, 1.2)), False
            touches_previous = random() < 0.65
            center = center + _sample_offset(size * uniform(0.5, 1)) if touches_previous else extent * random(2)
            center = center.clip(0, extent)


def _sample_offset(length: float) -> np.ndarray:
    angle = uniform(0, 2 * np.pi)
    return length * np.array([np.cos(angle), np.sin(angle)])


def _crop_skin(image: np.ndarray, bbox: np.ndarray, size: int) -> np.ndarray:
    """Return the central half of an annotated fruit as a texture (size, size, 3)."""
    patch_size = np.maximum(2, (bbox[2:] - bbox[:2]) / 2).astype(int)
    patch = cv2.getRectSubPix(image, patch_size.tolist(), ((bbox[:2] + bbox[2:]) / 2).tolist())
    return cv2.resize(patch, (size, size)).astype(np.float32)


def _paste_sprite(
    image: np.ndarray, instance_map: np.ndarray, sprite: Sprite, center: np.ndarray, instance_id: int
) -> None:
    """Blend `sprite` into `image` at `center`, and mark its pixels in `instance_map`."""
    size = len(sprite.alpha)
    origin = (center - size / 2).astype(int)
    (left, top), (right, bottom) = np.clip([origin, origin + size], 0, image.shape[1::-1])
    if left == right or top == bottom:
        return
    window = np.s_[top:bottom, left:right]
    sprite_window = np.s_[top - origin[1] : bottom - origin[1], left - origin[0] : right - origin[0]]
    # A sharp edge would tell a pasted fruit from a photographed one.
    sigma = sample_log_uniform(0.3, 1.2)
    alpha = cv2.GaussianBlur(sprite.alpha, (5, 5), sigma)[sprite_window]
    colors = cv2.convertScaleAbs(cv2.GaussianBlur(sprite.colors, (5, 5), sigma)[sprite_window])
    image[window] = cv2.blendLinear(colors, image[window], alpha, 1 - alpha)
    instance_map[window][alpha > 0.5] = instance_id


def _find_visible_boxes(instance_map: np.ndarray, full_areas: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes (N, 4) of the pasted fruit that are visible, and their ignore flags (N,)."""
    bboxes = []
    ignore_flags = []
    for instance_id, full_area in enumerate(full_areas, _FOLIAGE + 1):
        mask = (instance_map == instance_id).view(np.uint8)
        if visible_area := cv2.countNonZero(mask):
            left, top, width, height = cv2.boundingRect(mask)
            bboxes.append([left, top, left + width, top + height])
            ignore_flags.append(visible_area < _MIN_VISIBLE_FRACTION * full_area)
    return np.array(bboxes, np.float32).reshape(-1, 4), np.array(ignore_flags, bool)


def _compute_covered_fractions(instance_map: np.ndarray, bboxes: np.ndarray) -> np.ndarray:
    """Return the fraction (N,) of each of `bboxes` (N, 4) that pasted objects cover."""
    integral = cv2.integral((instance_map != _UNCOVERED).view(np.uint8))
    left, top = np.floor(bboxes[:, :2]).astype(int).T
    right, bottom = np.ceil(bboxes[:, 2:]).astype(int).clip(max=instance_map.shape[::-1]).T
    covered_area = integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left]
    return covered_area / np.maximum(1, (right - left) * (bottom - top))

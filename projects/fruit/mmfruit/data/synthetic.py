"""Synthetic images of ripe and unripe berries among leaves, for the demo and the tests."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmfruit.structures.annotations import Box

_DEFAULT_WIDTH = 320
_DEFAULT_HEIGHT = 240
_NUM_LEAVES = 40
_NUM_SEEDS_PER_BERRY = 12
_BACKGROUND_IMAGE_PROBABILITY = 0.1

_CLASS_RGB = {"ripe": (205, 35, 45), "unripe": (205, 220, 150)}
_SOIL_RGB = (85, 65, 50)
_LEAF_RGB = (45, 110, 50)
_SEED_RGB = (235, 215, 110)


def draw_synthetic_image(
    rng: np.random.Generator, width: int = _DEFAULT_WIDTH, height: int = _DEFAULT_HEIGHT
) -> tuple[np.ndarray, list[Box]]:
    """Draw up to 7 berries on a background of leaves. About one image in ten has no berry.

    Args:
        rng: The source of randomness.
        width: The image's width, in pixels.
        height: The image's height, in pixels.

    Returns:
        The image, (height, width, 3) uint8 in RGB order, and the berries' boxes.
    """
    image = np.full((height, width, 3), _SOIL_RGB, np.uint8)
    image_size = np.array([width, height])

    def draw_ellipse(center: np.ndarray, radii: np.ndarray, color: tuple[int, ...], angle: float = 0) -> None:
        jittered_color = (np.array(color) * rng.uniform(0.8, 1.15) + rng.normal(0, 6, 3)).clip(0, 255).tolist()
        cv2.ellipse(image, (center.tolist(), (2 * radii).tolist(), angle), jittered_color, cv2.FILLED, cv2.LINE_AA)

    for _ in range(_NUM_LEAVES):
        center = rng.uniform(0, image_size)
        radii = rng.uniform(0.03, [0.16, 0.07]) * width
        draw_ellipse(center, radii, _LEAF_RGB, angle=rng.uniform(0, 180))

    circles: list[tuple[np.ndarray, float]] = []
    boxes = []
    num_attempts = 0 if rng.random() < _BACKGROUND_IMAGE_PROBABILITY else rng.integers(2, 8)
    for _ in range(num_attempts):
        radii = rng.uniform(0.05, 0.11) * width * np.array([1, rng.uniform(1, 1.25)])
        center = rng.uniform(radii, image_size - radii)
        if any(np.linalg.norm(center - other_center) < 0.9 * (radii[1] + radius) for other_center, radius in circles):
            continue
        label = str(rng.choice(list(_CLASS_RGB)))
        draw_ellipse(center, radii, _CLASS_RGB[label])
        for offset in rng.uniform(-0.65, 0.65, (_NUM_SEEDS_PER_BERRY, 2)):
            draw_ellipse(center + offset * radii, radii * 0.05, _SEED_RGB)
        calyx_center = center - [0, 0.8 * radii[1]]
        draw_ellipse(calyx_center, radii * [0.45, 0.18], _LEAF_RGB)
        circles.append((center, radii[1]))
        boxes.append(Box(label, *(center - radii).tolist(), *(center + radii).tolist()))
    noisy_image = image + rng.normal(0, 5, image.shape)
    return noisy_image.clip(0, 255).astype(np.uint8), boxes


def write_synthetic_dataset(
    data_root: Path, seed: int = 0, size: tuple[int, int] = (_DEFAULT_WIDTH, _DEFAULT_HEIGHT), **image_counts: int
) -> None:
    """Write a YOLO dataset of synthetic images: `write_synthetic_dataset(data_root, train=80, val=10)`.

    Args:
        data_root: The directory to write into.
        seed: The random seed.
        size: Each image's width and height, in pixels.
        **image_counts: The number of images in each subdirectory.
    """
    rng = np.random.default_rng(seed)
    classes = list(_CLASS_RGB)
    for split, image_count in image_counts.items():
        (data_root / split).mkdir(parents=True)
        for index in range(image_count):
            image, boxes = draw_synthetic_image(rng, *size)
            image_path = data_root / split / f"{index:04}.jpg"
            Image.fromarray(image).save(image_path, quality=90)
            rows = [_format_yolo_row(box, classes.index(box.label), *size) for box in boxes]
            image_path.with_suffix(".txt").write_text("".join(rows), encoding="utf-8")
    (data_root / "classes.txt").write_text("\n".join(classes) + "\n", encoding="utf-8")


def _format_yolo_row(box: Box, class_id: int, image_width: int, image_height: int) -> str:
    center_x = (box.x0 + box.x1) / 2 / image_width
    center_y = (box.y0 + box.y1) / 2 / image_height
    width = (box.x1 - box.x0) / image_width
    height = (box.y1 - box.y0) / image_height
    return f"{class_id} {center_x:.5f} {center_y:.5f} {width:.5f} {height:.5f}\n"

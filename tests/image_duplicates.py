"""Transforms that make near-duplicates, and synthetic frames of a conveyor belt."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.structures.annotations import Box, ImageRecord

BELT_WIDTH = 320
BELT_HEIGHT = 240
BELT_CLASS_RGB = {"ripe": (190, 50, 40), "unripe": (150, 190, 80)}


def _resize_randomly(image, rng):
    scale = rng.uniform(0.4, 1.5)
    return image.resize((round(image.width * scale), round(image.height * scale)))


def _add_noise(image, rng):
    noise = rng.normal(0, rng.uniform(5, 25), (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def _jitter_camera(image, rng):
    left, top = rng.uniform(0, 0.015, 2) * image.size
    return image.resize(image.size, box=(left, top, left + 0.985 * image.width, top + 0.985 * image.height))


TRANSFORMS = {
    "identical": lambda image, rng: image,
    "resized": _resize_randomly,
    "flipped": lambda image, rng: image.transpose(int(rng.integers(0, 2))),
    "rotated": lambda image, rng: image.transpose(int(rng.integers(2, 5))),
    "blurred": lambda image, rng: image.filter(ImageFilter.GaussianBlur(rng.uniform(0.002, 0.008) * max(image.size))),
    "noisy": _add_noise,
    "brightness": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(0.5, 1.5)),
    "contrast": lambda image, rng: ImageEnhance.Contrast(image).enhance(rng.uniform(0.5, 1.5)),
    "camera jitter": _jitter_camera,
}


def sample_belt_object(rng, center, radius):
    """Return an object's box and color. `radius` is a fraction of the belt's width."""
    radii = rng.uniform(0.8, 1.2, 2) * radius * BELT_WIDTH
    label = list(BELT_CLASS_RGB)[rng.integers(2)]
    color = rng.normal(BELT_CLASS_RGB[label], 12).astype(int)
    return Box(label, *(center - radii).tolist(), *(center + radii).tolist()), tuple(color.tolist())


def draw_belt(objects):
    """Draw one fixed view of a belt, with its rails and stripes, and `objects` from `sample_belt_object` on it."""
    image = Image.new("RGB", (BELT_WIDTH, BELT_HEIGHT), (60, 90, 140))
    draw = ImageDraw.Draw(image)
    for x in range(0, BELT_WIDTH, 40):
        draw.line((x, 0, x, BELT_HEIGHT), (45, 70, 115), 3)
    for y in (0, BELT_HEIGHT - 20):
        draw.rectangle((0, y, BELT_WIDTH, y + 20), (190, 190, 195))
    for box, color in objects:
        draw.ellipse(box[1:5], color)
    return image


def draw_independent_belt_frame(rng, num_objects, radius=0.05, centered=False):
    """Return a frame with new objects, and their boxes."""
    objects = []
    for _ in range(num_objects):
        center = rng.normal((160, 120), 8) if centered else rng.uniform((20, 40), (300, 200))
        objects.append(sample_belt_object(rng, center, radius))
    return draw_belt(objects), [box for box, _ in objects]


def save_dataset(data_root, images, boxes_by_image=None, names=None, save_options=None):
    """Save `images`, by default as numbered JPEG files, and return them as a dataset without splits."""
    data_root.mkdir(exist_ok=True)
    records = []
    for index, image in enumerate(images):
        image_path = data_root / (names[index] if names else f"{index}.jpg")
        image.save(image_path, **{"quality": 85} | (save_options[index] if save_options else {}))
        records.append(ImageRecord(image_path, *image.size, tuple(boxes_by_image[index]) if boxes_by_image else ()))
    return AnnotatedDataset(data_root, tuple(BELT_CLASS_RGB), tuple(records))

"""Procedural fruit, leaves and belts, for `PasteFruit`. Colors are float32 BGR in [0, 255]."""

import colorsys
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import normal, randint, random, uniform

from mmfruit.datasets.transforms.color import sample_log_uniform

# The angles at which an outline's radius is defined.
_ANGLES = np.linspace(-np.pi, np.pi, 256, dtype=np.float32)
# Hue ranges in degrees, equally likely: red, orange to yellow, green twice, and any.
_HUE_RANGES = ((-15, 15), (15, 60), (60, 110), (65, 100), (0, 360))


class Sprite(NamedTuple):
    """An object's colors (S, S, 3) and its opacity (S, S) in [0, 1]."""

    colors: np.ndarray
    alpha: np.ndarray


def sample_fruit_color() -> np.ndarray:
    """Return a color (3,) that a fruit may have."""
    hue = uniform(*_HUE_RANGES[randint(len(_HUE_RANGES))]) % 360 / 360
    saturation = uniform(0.4, 0.95) if random() < 0.85 else uniform(0, 0.4)
    return 255 * np.array(colorsys.hsv_to_rgb(hue, saturation, uniform(0.3, 1))[::-1], np.float32)


def _sample_noise(size: int, cell_count: int) -> np.ndarray:
    """Return smooth noise (size, size) of about unit variance, with `cell_count` cells along each axis."""
    cells = normal(size=(cell_count, cell_count)).astype(np.float32)
    return cv2.resize(cells, (size, size), interpolation=cv2.INTER_CUBIC)


def _rasterize_outline(size: int, radii: np.ndarray, aspect_ratio: float) -> tuple[np.ndarray, ...]:
    """Return x, y, the distance from the center and alpha, each (size, size), for a randomly rotated outline.

    `radii` holds the outline's radius at each of `_ANGLES`. Coordinates are scaled to 1 on the outline.
    """
    axis = np.linspace(-1, 1, size, dtype=np.float32) * (1 + 2 / size)
    rotation = uniform(0, 2 * np.pi)
    cosine, sine = np.float32(np.cos(rotation)), np.float32(np.sin(rotation))
    along = cosine * axis + sine * axis[:, None]
    across = (cosine * axis[:, None] - sine * axis) * np.float32(aspect_ratio)
    angle_indices = ((np.arctan2(across, along) + np.pi) * ((len(_ANGLES) - 1) / (2 * np.pi))).astype(np.intp)
    inverse_radius = (radii.max() / radii).astype(np.float32)[angle_indices]
    along *= inverse_radius
    across *= inverse_radius
    distance = cv2.magnitude(along, across)
    alpha = ((1 - distance) * (size / 2 / aspect_ratio) + 0.5).clip(0, 1)
    return cosine * along - sine * across, sine * along + cosine * across, distance, alpha


def _sample_fruit_radii() -> np.ndarray:
    radii = np.ones_like(_ANGLES)
    irregularity = sample_log_uniform(0.01, 0.15)
    for harmonic in range(3, 8):
        radii += normal(0, irregularity / harmonic) * np.cos(harmonic * _ANGLES + uniform(0, 2 * np.pi))
    # Tapered, like an egg or a strawberry.
    return radii + uniform(0, 0.07) * np.cos(3 * _ANGLES)


def render_skin(size: int, color: np.ndarray) -> np.ndarray:
    """Return a texture (size, size, 3) around `color`, with a blush and speckles."""
    other_color = sample_fruit_color() if random() < 0.35 else color * uniform(0.75, 1.2, 3).astype(np.float32)
    blush = (0.3 + 0.3 * _sample_noise(size, randint(2, 5))).clip(0, 1)
    speckles = 1 + sample_log_uniform(0.005, 0.1) * _sample_noise(size, randint(8, 40))
    return cv2.merge([(first + blush * (second - first)) * speckles for first, second in zip(color, other_color)])  # noqa: B905


def _draw_blemishes(colors: np.ndarray) -> np.ndarray:
    """Return `colors` (S, S, 3) with patches of rot, which are brown, or of mold, which are gray."""
    noise = _sample_noise(len(colors), randint(3, 14))
    opacity = ((noise - uniform(0.2, 1.5)) * sample_log_uniform(1, 6)).clip(0, uniform(0.6, 1))
    blemish_color = np.array([45, 70, 105] if random() < 0.6 else [165, 170, 170]) * uniform(0.35, 1.3)
    texture = 1 + 0.12 * _sample_noise(len(colors), 40)
    blemish = cv2.merge([texture * float(channel) for channel in blemish_color])
    return cv2.blendLinear(blemish, colors, opacity, 1 - opacity)


def _sample_rib_shading(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return factors (S, S) that darken the furrows which radiate from a stalk, as on a beefsteak tomato."""
    stalk_x, stalk_y = uniform(-0.7, 0.7, 2).tolist()
    angles = np.arctan2(y - stalk_y, x - stalk_x)
    ribs = np.abs(np.sin(angles * (randint(4, 12) / 2) + 0.4 * _sample_noise(len(x), 4)))
    return 1 - uniform(0.1, 0.5) * (1 - ribs) ** 3


def _draw_calyx(colors: np.ndarray) -> None:
    size = len(colors)
    vertex_count = 2 * randint(4, 7)
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + normal(0, 0.15, vertex_count)
    radii = size * sample_log_uniform(0.05, 0.4) * uniform(0.6, 1, vertex_count)
    radii[::2] *= 0.25
    vertices = size * uniform(0.2, 0.8, 2) + np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None]
    color = np.array([uniform(20, 70), 120, uniform(60, 130)]) * uniform(0.3, 1.3)
    cv2.fillPoly(colors, [vertices.astype(np.int32)], color.tolist())


def render_fruit(skin: np.ndarray, light_direction: np.ndarray) -> Sprite:
    """Shade a rounded fruit.

    Args:
        skin: Its texture (S, S, 3), which sets its size.
        light_direction: A unit vector (3,), with z towards the camera.

    Returns:
        The fruit, with Lambertian shading and a highlight.
    """
    aspect_ratio = sample_log_uniform(1, 1.3 if random() < 0.8 else 2.2)
    x, y, distance, alpha = _rasterize_outline(len(skin), _sample_fruit_radii(), aspect_ratio)
    z = np.sqrt((1 - distance * distance).clip(0))
    light_x, light_y, light_z = light_direction.tolist()
    diffuse = (x * light_x + y * light_y + z * light_z).clip(0, 1)
    ambient = uniform(0.3, 0.85)
    highlight = np.exp(((x - light_x / 2) ** 2 + (y - light_y / 2) ** 2).clip(max=1) * -sample_log_uniform(4, 80))
    shading = ambient + (1.1 - ambient) * diffuse
    if random() < 0.2:
        shading *= _sample_rib_shading(x, y)
    if random() < 0.2:
        skin = _draw_blemishes(skin)
    colors = skin * cv2.merge([shading] * 3) + cv2.merge([highlight * sample_log_uniform(10, 170)] * 3)
    if random() < 0.4:
        _draw_calyx(colors)
    return Sprite(colors, alpha)


def render_shadow(sprite: Sprite) -> Sprite:
    """Return the soft shadow of `sprite`, with a margin for its blur. At most half opaque, it occludes nothing."""
    size = len(sprite.alpha)
    sharp_alpha = np.pad(sprite.alpha, size // 5)
    kernel_size = max(1, round(size * sample_log_uniform(0.02, 0.25)))
    alpha = cv2.blur(sharp_alpha, (kernel_size, kernel_size)) * np.float32(uniform(0.2, 0.49))
    return Sprite(np.zeros((*alpha.shape, 3), np.float32), alpha)


def render_leaf(size: int, color: np.ndarray) -> Sprite:
    """Return a flat, pointed leaf of `color` (3,), at most `size` pixels long. Some are as narrow as a stem."""
    pointed = 1 - uniform(0.15, 0.45) * np.abs(np.sin(_ANGLES))
    serrated = uniform(0, 0.05) * np.sin(randint(8, 30) * _ANGLES)
    aspect_ratio = sample_log_uniform(1, 3) if random() < 0.7 else sample_log_uniform(5, 14)
    x, y, _, alpha = _rasterize_outline(size, pointed + serrated, aspect_ratio)
    fold = np.tanh(20 * (x * normal() + y * normal())) * uniform(0, 0.2)
    shading = 1 + fold + 0.12 * _sample_noise(size, 4) + 0.06 * _sample_noise(size, 20)
    return Sprite(cv2.merge([shading * channel for channel in color]), alpha)


def render_belt(height: int, width: int) -> np.ndarray:
    """Return a plain, unevenly lit background (height, width, 3) in uint8, often with slats or rollers."""
    size = max(height, width)
    shading = 1 + 0.12 * _sample_noise(size, 3) + uniform(0, 0.08) * _sample_noise(size, size // 3)
    for axis_shape in ((1, -1), (-1, 1)):
        if random() < 0.5:
            wave = np.sin(np.arange(size) / sample_log_uniform(1.5, 20) + uniform(0, 2 * np.pi)) - uniform(-0.9, 0.9)
            shading *= 1 + uniform(0, 0.5) * np.tanh(sample_log_uniform(1, 8) * wave).reshape(axis_shape)
    color = uniform(20, 230) * np.exp(normal(0, sample_log_uniform(0.02, 0.5), 3))
    return cv2.convertScaleAbs(cv2.merge([shading[:height, :width] * float(channel) for channel in color]))

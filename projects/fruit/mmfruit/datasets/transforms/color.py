"""Photometric augmentation of BGR images, in uint8."""

from math import log
from typing import override

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmfruit.datasets.transforms.loading import Sample


def sample_log_uniform(low: float, high: float) -> float:
    """Sample a value whose logarithm is uniformly distributed, from NumPy's global generator.

    Args:
        low: The lower bound, above 0.
        high: The upper bound.

    Returns:
        A value between `low` and `high`.
    """
    return float(np.exp(np.random.uniform(log(low), log(high))))


@TRANSFORMS.register_module()
class RandomBrightness(BaseTransform):
    """Randomly change the brightness and contrast of `img`.

    Hue and saturation indicate ripeness, so both are preserved: the channels of a pixel are scaled by the same factor,
    which is limited so that none of them clips.

    Args:
        gain: The brightness factor is sampled from `1 / gain` to `gain`.
        gamma: The exponent of the contrast curve is sampled from `1 / gamma` to `gamma`.
    """

    def __init__(self, gain: float, gamma: float = 1) -> None:
        self.gain = gain
        self.gamma = gamma

    @override
    def transform(self, results: Sample) -> Sample:
        gain = sample_log_uniform(1 / self.gain, self.gain)
        gamma = sample_log_uniform(1 / self.gamma, self.gamma)
        input_levels = np.arange(256).clip(1) / 255
        output_levels = np.minimum(gain * input_levels**gamma, 1)
        factor_table = (output_levels / input_levels).astype(np.float32)

        channels = cv2.split(results["img"])
        blue, green, red = channels
        brightness = cv2.max(cv2.max(blue, green), red)
        pixel_factors = cv2.LUT(brightness, factor_table)
        scaled_channels = [cv2.multiply(channel, pixel_factors, dtype=cv2.CV_8U) for channel in channels]
        return results | {"img": cv2.merge(scaled_channels)}


@TRANSFORMS.register_module()
class RandomBlurAndNoise(BaseTransform):
    """Randomly apply Gaussian blur and Gaussian noise to `img`.

    Args:
        blur: The maximum standard deviation of the blur, in pixels.
        noise: The maximum standard deviation of the noise, in intensity levels from 0 to 255.
        chance: The probability of each of the two, which are independent.
    """

    def __init__(self, blur: float, noise: float, chance: float) -> None:
        self.max_blur_std = blur
        self.max_noise_std = noise
        self.prob = chance

    @override
    def transform(self, results: Sample) -> Sample:
        image = results["img"]
        if np.random.random() < self.prob:
            blur_std = self.max_blur_std * np.random.uniform(0.1, 1)
            image = cv2.GaussianBlur(image, (0, 0), blur_std)
        if np.random.random() < self.prob:
            # Unlike the global generator, a `Generator` can sample in float32.
            rng = np.random.default_rng(np.random.randint(2**31))
            noise_std = np.random.uniform(0, self.max_noise_std)
            noise = rng.standard_normal(image.shape, np.float32) * noise_std
            image = cv2.add(image, noise, dtype=cv2.CV_8U)
        return results | {"img": image}


@TRANSFORMS.register_module()
class RandomColor(BaseTransform):
    """Rotate the hue, scale the saturation and shift the white balance. Not for classes that differ by color.

    Args:
        prob: The probability of changing a sample.
        hue: The largest rotation, in degrees.
        saturation: The largest factor, or its inverse.
        white_balance: The standard deviation of each channel's log gain.
    """

    def __init__(self, prob: float, hue: float, saturation: float, white_balance: float) -> None:
        self.prob = prob
        self.hue = hue
        self.saturation = saturation
        self.white_balance = white_balance

    @override
    def transform(self, results: Sample) -> Sample:
        if np.random.random() >= self.prob:
            return results
        # All three are linear, so one matrix does them in one pass.
        to_gray = np.full((3, 3), 1 / 3)
        rotation, _ = cv2.Rodrigues(np.full(3, np.radians(np.random.uniform(-self.hue, self.hue)) / np.sqrt(3)))
        saturation = sample_log_uniform(1 / self.saturation, self.saturation)
        gains = np.exp(np.random.normal(0, self.white_balance, (3, 1)))
        matrix = gains * (to_gray + saturation * (rotation - to_gray))
        return results | {"img": cv2.transform(results["img"], matrix)}

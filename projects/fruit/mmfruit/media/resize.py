"""The one resize that training, testing and prediction all use."""

import cv2
import numpy as np

# Bilinear sampling reads two pixels per axis, so it skips pixels at much higher downscale factors than this.
_MAX_BILINEAR_DOWNSCALE = 2.5
# The factors by which a JPEG decoder can downscale, largest first.
_JPEG_DOWNSCALE_FACTORS = (8, 4, 2)
# The coarsest stride of any network. The input's width and height are multiples of it.
_STRIDE = 32


def get_input_shape(width: int, height: int, size: int, keep_ratio: bool) -> tuple[int, int]:
    """Return the network's input shape for an image.

    Args:
        width: The image's width in pixels.
        height: The image's height in pixels.
        size: The input's long edge in pixels.
        keep_ratio: Keep the image's aspect ratio. Both dimensions are then rounded to the stride, which distorts the
            image by a few percent and leaves nothing to pad. Otherwise the input is square.

    Returns:
        The input's width and height in pixels.
    """
    if not keep_ratio:
        return size, size
    long_edge = max(width, height)
    column_count = max(1, round(width / long_edge * size / _STRIDE))
    row_count = max(1, round(height / long_edge * size / _STRIDE))
    return column_count * _STRIDE, row_count * _STRIDE


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize an image without aliasing.

    Args:
        image: An (H, W, C) array.
        width: The output's width in pixels. 0, from scaling a very narrow image, counts as 1.
        height: The output's height in pixels, likewise.

    Returns:
        A (height, width, C) array.
    """
    width = max(1, width)
    height = max(1, height)
    # First by the factor that a JPEG is decoded at, so that a file and its decoded array give the same result.
    max_factor = min(image.shape[1] // width, image.shape[0] // height)
    if factor := next((factor for factor in _JPEG_DOWNSCALE_FACTORS if factor <= max_factor), None):
        image = cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    downscale = max(image.shape[1] / width, image.shape[0] / height)
    interpolation = cv2.INTER_AREA if downscale > _MAX_BILINEAR_DOWNSCALE else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)

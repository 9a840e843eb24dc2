"""Conversion of any pixel format to 8 bits per channel."""

import numpy as np
from PIL import ExifTags, Image

from mmfruit.media.memory_file import ImageFile

# The first bytes of a TIFF file, in either byte order.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
# The bit depths that cameras store in wider integers without scaling them up.
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
# Samples of up to 14 bits leave the high byte of a 16-bit sample below this.
_HIGH_BYTE_LIMIT = 2 ** (14 - 8)
# The offset of the bit depth in a PNG file, whose first chunk is always IHDR.
_PNG_BIT_DEPTH_OFFSET = 24


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image of any mode to 8-bit RGB, with transparent pixels on white.

    Args:
        image: The image. It is returned as it is if it needs no conversion.

    Returns:
        An image of mode RGB.
    """
    # Pillow would clip these modes at 255.
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_uint8(np.asarray(image)))
    # The annotator never saw the color under a transparent pixel.
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_bgr_array(image: Image.Image) -> np.ndarray:
    """Convert an image as `to_rgb` does, to a read-only (H, W, 3) uint8 array in BGR order."""
    buffer = to_rgb(image).tobytes("raw", "BGR")
    return np.frombuffer(buffer, np.uint8).reshape(image.height, image.width, 3)


def is_low_byte_needed(image: Image.Image, path: ImageFile) -> bool:
    """Return whether `image`, loaded from `path`, is a 16-bit color image that may use at most 14 bits.

    Pillow keeps only the high byte of 16-bit color samples, which leaves such an image nearly black.
    """
    if image.format not in {"PNG", "TIFF"} or image.mode not in {"RGB", "RGBA"} or not _is_16_bit(image, path):
        return False
    return int(np.asarray(image)[..., :3].max()) < _HIGH_BYTE_LIMIT


def decode_wide_samples(path: ImageFile) -> Image.Image | None:
    """Decode an image with 16-bit or floating-point color samples, which Pillow cannot hold, to 8 bits.

    Args:
        path: A PNG or TIFF file. A TIFF is EXIF-transposed, as Pillow does on loading it.

    Returns:
        An image of mode L, RGB or RGBA, or None if the file cannot be decoded.
    """
    # Imported here, since reading other images needs no OpenCV.
    import cv2

    from mmfruit.media.opencv_logging import silence_opencv

    content = path.read_bytes()
    # OpenCV returns uninitialized memory for these.
    if _is_planar_tiff(content):
        raise ValueError("its color channels are separate planes of over 8 bits; save it with interleaved channels")
    try:
        with silence_opencv():
            samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        return None
    if samples is None:
        return None
    if samples.ndim == 2:
        return Image.fromarray(_to_uint8(samples))
    image = Image.fromarray(_to_uint8(samples[..., 2::-1]))
    if samples.shape[2] == 4:
        image.putalpha(Image.fromarray(_to_uint8(samples[..., 3])))
    return image


def _is_planar_tiff(content: bytes) -> bool:
    if not content.startswith(TIFF_SIGNATURES):
        return False
    tags = Image.Exif()
    tags.load(content)
    return tags.get(ExifTags.Base.PlanarConfiguration) == 2 and tags.get(ExifTags.Base.SamplesPerPixel, 1) > 1


def _is_16_bit(image: Image.Image, path: ImageFile) -> bool:
    if image.format == "TIFF":
        return np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)) == 16
    with path.open("rb") as file:
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        return file.read(1) == bytes([16])


def _to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale `samples` by the smallest bit depth that holds them, or from [0, 1] if they are normalized floats."""
    if samples.dtype.kind == "f":
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
        # By the mean, since highlights may exceed 1.
        if samples.mean() <= 1:
            return np.rint(samples.clip(0, 1) * 255).astype(np.uint8)
    if samples.dtype.kind != "u":
        samples = samples.clip(0, 2**31).astype(np.uint32)
    used_bits = int(samples.max()).bit_length()
    bit_depth = next((depth for depth in _SENSOR_BIT_DEPTHS if depth >= used_bits), used_bits)
    # An editor widens 8 bits to 16 by repeating the byte, which identifies even a dark image as 16-bit.
    if 8 < bit_depth < 16 and not (samples % 257).any():
        bit_depth = 16
    return (samples >> (bit_depth - 8)).astype(np.uint8)

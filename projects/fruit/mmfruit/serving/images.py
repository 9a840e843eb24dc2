"""Checking an uploaded image before it is decoded, and encoding images for the page."""

import cv2
import numpy as np
from PIL import ExifTags, Image
from starlette.exceptions import HTTPException

from mmfruit.errors import InputError
from mmfruit.media.image_io import open_image, to_decoded_image
from mmfruit.media.memory_file import MemoryFile
from mmfruit.media.pixel_formats import TIFF_SIGNATURES
from mmfruit.media.resize import resize_image
from mmfruit.utils.html import to_data_url

# Pillow's names of the accepted formats. Its rarely used decoders are not exposed to the network.
_UPLOAD_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "GIF", "PPM")
# The longest edge of a preview, in pixels.
_PREVIEW_SIZE = 1280
_PREVIEW_QUALITY = 85


def validate_image(content: bytes, max_megapixels: float) -> None:
    """Raise `HTTPException` unless `content` has the header of an image of at most `max_megapixels`."""
    if not content:
        raise HTTPException(400, "upload: is empty; send an image's bytes as the body, or as a multipart file")
    try:
        image_format, width, height = _read_format_and_size(content)
    except InputError as error:
        status = 413 if isinstance(error.__context__, Image.DecompressionBombError) else 400
        raise HTTPException(status, f"upload: {error.cause}") from None
    except Exception:  # Pillow's parsers raise many types for a corrupt header.
        raise HTTPException(400, "upload: not an image, or corrupt") from None
    if image_format not in _UPLOAD_FORMATS:
        raise HTTPException(415, f"upload: has the format {image_format}; expected {', '.join(_UPLOAD_FORMATS)}")
    if width * height > max_megapixels * 10**6:
        raise HTTPException(413, f"upload: {width}x{height} pixels exceed --max-megapixels {max_megapixels:g}")


def _read_format_and_size(content: bytes) -> tuple[str | None, int, int]:
    # `open_image` decodes a TIFF that Pillow cannot open.
    if content.startswith(TIFF_SIGNATURES):
        exif = Image.Exif()
        exif.load(content)
        # Pillow parses a tag when it is read, so a corrupt one would otherwise fail later.
        tags = dict(exif)
        return "TIFF", int(tags[ExifTags.Base.ImageWidth]), int(tags[ExifTags.Base.ImageLength])
    with open_image(MemoryFile(content)) as image:
        return image.format, image.width, image.height


def encode_preview(source: np.ndarray | bytes) -> str:
    """Return a JPEG data URL of `source`, a BGR array or an image file's bytes, as the detector sees it."""
    image, width, height = to_decoded_image(source, _PREVIEW_SIZE, True)
    if (scale_factor := _PREVIEW_SIZE / max(width, height)) < 1:
        image = resize_image(image, max(1, round(width * scale_factor)), max(1, round(height * scale_factor)))
    _, encoded_image = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _PREVIEW_QUALITY])
    return to_data_url(encoded_image.tobytes(), "jpeg")

"""Image decoding. A decoded image is an EXIF-transposed (H, W, 3) uint8 array, in OpenCV's BGR order."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmfruit.errors import InputError
from mmfruit.media.memory_file import ImageFile, MemoryFile
from mmfruit.media.pixel_formats import TIFF_SIGNATURES, decode_wide_samples, is_low_byte_needed, to_bgr_array, to_rgb
from mmfruit.utils.threads import get_thread_count

# The suffixes of the files that count as images in a directory.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif"}
)
# The suffix of annotated images, which are never read as inputs.
DRAWN_SUFFIX = ".drawn.jpg"
# The largest phone cameras take 200 megapixels.
MAX_PIXELS = 300_000_000
# More threads than this do not decode faster than a network consumes.
_MAX_DECODER_COUNT = 8
# Pillow's names of the formats that its JPEG decoder reads.
_JPEG_FORMATS = frozenset({"JPEG", "MPO"})
# The last marker of a JPEG file.
_JPEG_END_MARKER = b"\xff\xd9"
# The operation that displays an image, by its EXIF orientation.
_TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

type ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | MemoryFile | np.ndarray | Image.Image
type _Region = tuple[float, float, float, float]


class ImageHeader(NamedTuple):
    """An image's size, read without decoding it.

    Args:
        width: The EXIF-transposed width in pixels.
        height: The EXIF-transposed height in pixels.
        orientation: The EXIF orientation, from 1 to 8.
    """

    width: int
    height: int
    orientation: int

    @property
    def is_transposed(self) -> bool:
        """Whether the orientation swaps the width and the height."""
        return self.orientation >= 5


class DecodedImage(NamedTuple):
    """An image, possibly decoded at a reduced size.

    Args:
        image: The EXIF-transposed (H, W, 3) uint8 array, in BGR order.
        width: The original's width in pixels, which may exceed W.
        height: The original's height in pixels, which may exceed H.
    """

    image: np.ndarray
    width: int
    height: int


class _PixelLimitOverride:
    """Raises Pillow's pixel limit to `MAX_PIXELS` while any thread is in the block. Pillow has only a global one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._original_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._original_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._original_limit and max(self._original_limit, MAX_PIXELS)
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                Image.MAX_IMAGE_PIXELS = self._original_limit


_pixel_limit_override = _PixelLimitOverride()


def get_decoder_count() -> int:
    """Return the number of threads that decode images or video."""
    return min(_MAX_DECODER_COUNT, get_thread_count())


def create_decoder_pool() -> ThreadPoolExecutor:
    """Return a pool of `get_decoder_count()` threads. Pillow releases the GIL while it decodes."""
    return ThreadPoolExecutor(get_decoder_count())


def is_image(path: Path) -> bool:
    """Return whether the name of `path` is that of an input image."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.endswith(DRAWN_SUFFIX)


def read_header(path: ImageFile) -> ImageHeader:
    """Read an image's size and orientation.

    Args:
        path: The image file.

    Returns:
        Its header. `InputError` is raised if the file is not an image.
    """
    with open_image(path) as image:
        return _get_header(image)


def read_image(path: ImageFile, min_size: int | None = None, long_edge: bool = False) -> DecodedImage:
    """Decode an image file.

    Args:
        path: The image file.
        min_size: Decode a JPEG at 1/2, 1/4 or 1/8 of its size, if both dimensions still reach this many pixels.
        long_edge: Require only the long edge to reach `min_size`.

    Returns:
        The image and its original size. `InputError` is raised if the file cannot be decoded.
    """
    with open_image(path) as opened_image:
        width, height, _ = _get_header(opened_image)
        if min_size and long_edge:
            min_size = max(1, min_size * min(width, height) // max(width, height))
        image, _ = _load_image(opened_image, path, min_size)
        return DecodedImage(to_bgr_array(_apply_orientation(image)), width, height)


def read_thumbnail(path: Path, size: int) -> np.ndarray:
    """Decode an image file to a square, without applying its EXIF orientation.

    Args:
        path: The image file.
        size: The square's width in pixels.

    Returns:
        A (size, size, 3) uint8 array, in RGB order.
    """
    with open_image(path) as opened_image:
        image, region = _load_image(opened_image, path, size)
        return np.asarray(to_rgb(image).resize((size, size), Image.Resampling.BILINEAR, region))


def to_decoded_image(source: ImageSource, min_size: int | None = None, long_edge: bool = False) -> DecodedImage:
    """Convert any supported source to a decoded image.

    Args:
        source: A path, an image file's bytes, a PIL image, or a gray, BGR or BGRA uint8 array as OpenCV returns it.
        min_size: For a path or bytes, as in `read_image`.
        long_edge: For a path or bytes, as in `read_image`.

    Returns:
        The image and its original size.
    """
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source), min_size, long_edge)
    if isinstance(source, bytes | bytearray | memoryview):
        source = MemoryFile(bytes(source))
    if isinstance(source, MemoryFile):
        return read_image(source, min_size, long_edge)
    if isinstance(source, Image.Image):
        image = to_bgr_array(_apply_orientation(source))
    elif isinstance(source, np.ndarray):
        image = _to_three_channels(source)
    else:
        raise InputError(type(source).__name__, "expected a path, an image file's bytes, a NumPy array or a PIL image")
    return DecodedImage(image, image.shape[1], image.shape[0])


def _to_three_channels(array: np.ndarray) -> np.ndarray:
    channel_shape = array.shape[2:]
    if array.dtype != np.uint8 or array.ndim < 2 or not array.size or channel_shape not in {(), (3,), (4,)}:
        raise InputError("array", f"expected uint8 (H, W, 3) in BGR order, got {array.dtype} {array.shape}")
    return array if channel_shape == (3,) else np.asarray(to_rgb(Image.fromarray(array)))


@contextmanager
def open_image(path: ImageFile) -> Iterator[Image.Image]:
    """Open `path` without decoding it, and translate the block's decoding errors to `InputError`."""
    try:
        with _pixel_limit_override, _identify_image(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # Pillow would run it as a program, in Ghostscript.
            if image.format == "EPS":
                raise UnidentifiedImageError
            yield image
    except Image.DecompressionBombError:
        raise InputError(path, f"has more than {MAX_PIXELS // 10**6} megapixels, which is the limit") from None
    except UnidentifiedImageError:
        raise InputError(path, "not an image, or corrupt") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError) as error:
        raise InputError(path, getattr(error, "strerror", None) or f"cannot be decoded: {error}") from None


def _identify_image(path: ImageFile) -> Image.Image:
    """Open `path` by its content: phones and messengers give HEIC files the suffix .jpg."""
    path_or_buffer = path.open("rb") if isinstance(path, MemoryFile) else path
    try:
        return Image.open(path_or_buffer)
    except UnidentifiedImageError:
        with path.open("rb") as file:
            signature = file.read(8)
        if signature.endswith(b"ftyp"):
            from pillow_heif import HeifImageFile

            # libheif applies the container's rotation, and the plugin resets the EXIF orientation to 1.
            return HeifImageFile(BytesIO(path.read_bytes()))
        if signature.startswith(TIFF_SIGNATURES) and (image := decode_wide_samples(path)):
            return image
        raise


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is absent or invalid."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except IndexError:
        # The tag has no value.
        return 1
    return orientation if orientation in range(1, 9) else 1


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not write the other tags back, which fails on an invalid one."""
    # First, since loading a TIFF applies its orientation and removes the tag.
    image.load()
    method = _TRANSPOSE_METHODS.get(_get_orientation(image))
    return image if method is None else image.transpose(method)


def _get_header(image: Image.Image) -> ImageHeader:
    header = ImageHeader(*image.size, _get_orientation(image))
    # Pillow already reports a TIFF's EXIF-transposed size.
    if header.is_transposed and image.format != "TIFF":
        return header._replace(width=header.height, height=header.width)
    return header


def _load_image(image: Image.Image, path: ImageFile, min_size: int | None) -> tuple[Image.Image, _Region | None]:
    """Return the loaded image, and the region that the original covers: a reduced JPEG's size is rounded up."""
    if image.format in _JPEG_FORMATS:
        try:
            return _load_jpeg(image, min_size)
        except OSError:
            if loaded := _load_jpeg_without_end_marker(path, min_size):
                return loaded
            raise
    image.load()
    if is_low_byte_needed(image, path) and (rescaled_image := decode_wide_samples(path)):
        # Pasted, so that the image keeps its EXIF orientation.
        image.paste(rescaled_image)
    return image, None


def _load_jpeg(image: Image.Image, min_size: int | None) -> tuple[Image.Image, _Region | None]:
    mode_and_region = image.draft(None, (min_size, min_size)) if min_size else None
    image.load()
    return image, mode_and_region[1] if mode_and_region else None


def _load_jpeg_without_end_marker(path: ImageFile, min_size: int | None) -> tuple[Image.Image, _Region | None] | None:
    """Some cameras omit the end marker. No other data is missing if different paddings give the same pixels."""
    content = path.read_bytes()
    padded_files = [BytesIO(content + padding * 64 + _JPEG_END_MARKER) for padding in (b"\0", b"U")]
    image, region = _load_jpeg(Image.open(padded_files[0]), min_size)
    other_image, _ = _load_jpeg(Image.open(padded_files[1]), min_size)
    return (image, region) if image.tobytes() == other_image.tobytes() else None

"""Drawing boxes on images."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from io import BytesIO
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ImageColor
from PIL.JpegImagePlugin import JpegImageFile

from mmfruit.media.image_io import DRAWN_SUFFIX, read_image
from mmfruit.media.resize import resize_image
from mmfruit.structures.detections import Detections
from mmfruit.utils.atomic_write import atomic_write
from mmfruit.visualization.captions import CaptionPainter
from mmfruit.visualization.fonts import load_font, select_font
from mmfruit.visualization.palette import select_class_colors

# Smaller images are enlarged to this long edge, so that captions do not hide small objects.
_DISPLAY_SIZE = 1280
# In pixels at the display size.
_FONT_SIZE = 14
# In pixels at the display size.
_LINE_WIDTH = 2
_JPEG_QUALITY = 90


class BoxOverlay(NamedTuple):
    """A box to draw.

    Attributes:
        box: x0, y0, x1, y1 in pixels of the original image.
        caption: The text beside the box, which may be empty.
        color: A color string that Pillow accepts.
    """

    box: Sequence[float]
    caption: str
    color: str


def get_annotated_image_names(image_paths: Sequence[Path]) -> dict[Path, Path]:
    """Name the annotated copies of images, keeping their subdirectories so that no two names collide.

    Args:
        image_paths: The source images.

    Returns:
        For each source, a relative path that ends in `DRAWN_SUFFIX`.
    """
    absolute_paths = {path: Path(os.path.normpath(path.absolute())) for path in image_paths}
    names_by_depth = zip(*(path.parent.parts for path in absolute_paths.values()), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, names_by_depth)))
    annotated_names = {}
    for image_path, absolute_path in absolute_paths.items():
        directory_names = list(absolute_path.parent.parts[common_depth:])
        # Across Windows drives there is no common directory, so the drive letter becomes one.
        if not common_depth:
            directory_names[0] = directory_names[0].strip(":\\/")
        annotated_names[image_path] = Path(*directory_names, absolute_path.name + DRAWN_SUFFIX)
    return annotated_names


def is_annotated_image(path: Path) -> bool:
    """Return whether `path` is a JPEG as `draw_overlays` encodes it. An editor or a camera encodes differently."""
    try:
        with JpegImageFile(path) as image:
            has_own_encoding = image.quantization == _get_quantization_tables()
            return has_own_encoding and max(image.size) >= _DISPLAY_SIZE and not image.getexif()
    except OSError, SyntaxError:
        return False


@cache
def _get_quantization_tables() -> dict[int, list[int]]:
    content = _encode_jpeg(np.zeros((1, 1, 3), np.uint8))
    return JpegImageFile(BytesIO(content)).quantization


def _encode_jpeg(image: np.ndarray) -> bytes:
    _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return content.tobytes()


def draw_box(image: np.ndarray, box: Sequence[float], color: str, line_width: int) -> None:
    """Outline a box. The line lies inside it, where a thick line of OpenCV's would be centered on its edge.

    Args:
        image: The (H, W, 3) BGR array to draw on.
        box: x0, y0, x1, y1 in pixels.
        color: A color string that Pillow accepts.
        line_width: In pixels.
    """
    x0, y0, x1, y1 = map(int, box)
    bgr_color = ImageColor.getrgb(color)[::-1]
    for inset in range(line_width):
        cv2.rectangle(image, (x0 + inset, y0 + inset), (x1 - inset, y1 - inset), bgr_color)


def draw_overlays(
    image_path: Path,
    overlays: Iterable[BoxOverlay],
    font_file: str | None,
    output_path: Path,
    display_size: int = _DISPLAY_SIZE,
) -> None:
    """Write a copy of an image with boxes and captions.

    Args:
        image_path: The source image.
        overlays: The boxes, from the bottom one to the top one, whose caption takes precedence.
        font_file: A font from `select_font`.
        output_path: The JPEG file to write.
        display_size: The long edge in pixels that line widths and captions are sized for.
    """
    source_image, width, height = read_image(image_path, display_size)
    scale_factor = max(display_size, *source_image.shape) / max(width, height)
    output_size = (max(1, round(width * scale_factor)), max(1, round(height * scale_factor)))
    image = resize_image(source_image, *output_size)
    display_scale = max(output_size) / display_size
    font = load_font(font_file, round(_FONT_SIZE * display_scale))
    overlays = [overlay._replace(box=[value * scale_factor for value in overlay.box]) for overlay in overlays]
    for box, _, color in overlays:
        draw_box(image, box, color, round(_LINE_WIDTH * display_scale))
    caption_painter = CaptionPainter(image, font)
    for box, caption, color in reversed(overlays):
        if caption:
            caption_painter.draw_caption(box, caption, color)
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_bytes(_encode_jpeg(image))


def draw_detections(
    image_path: Path, detections: Detections, output_path: Path, display_size: int = _DISPLAY_SIZE
) -> None:
    """Write a copy of an image with each detection's box, class and score.

    Args:
        image_path: The source image.
        detections: Its detections. Higher scores are drawn on top.
        output_path: The JPEG file to write.
        display_size: The long edge in pixels that line widths and captions are sized for.
    """
    font_file, display_names = select_font(detections.classes)
    colors = select_class_colors(detections.classes)
    overlays = [
        BoxOverlay(box, f"{display_names[class_id]} {score:.2f}", colors[class_id])
        for box, score, class_id in zip(detections.boxes, detections.scores, detections.class_ids, strict=True)
    ]
    draw_overlays(image_path, reversed(overlays), font_file, output_path, display_size)

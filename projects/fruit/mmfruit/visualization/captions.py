"""Captions that do not overlap."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import ceil

import numpy as np
from PIL import Image, ImageDraw

from mmfruit.media.pixel_formats import to_bgr_array
from mmfruit.visualization.fonts import Font

# Pixels between the text and the left and right edges of its background.
_PADDING = 2
# Every two-digit score of ten classes.
_CACHED_CAPTION_COUNT = 1024


class CaptionPainter:
    """Draws black text on colored backgrounds, and remembers which pixels they cover.

    Args:
        image: The (H, W, 3) BGR array to draw on.
        font: The captions' font.
    """

    def __init__(self, image: np.ndarray, font: Font) -> None:
        self._image = image
        self._font = font
        self._covered_mask = np.zeros(image.shape[:2], bool)

    def draw_caption(self, box: Sequence[float], text: str, color: str) -> tuple[int, int, int, int] | None:
        """Draw `text` at the first free position along the top or bottom edge of `box`.

        Args:
            box: x0, y0, x1, y1 in pixels.
            text: The caption.
            color: Its background, as a string that Pillow accepts.

        Returns:
            The caption's x0, y0, x1, y1, or None if every position would overlap an earlier caption.
        """
        x0, y0, x1, y1 = map(round, box)
        caption = _render_caption(text, color, self._font)
        height, width, _ = caption.shape
        image_height, image_width = self._covered_mask.shape
        # Outside the box before inside it, where the caption hides the fruit.
        for top in (y0 - height, y1, y0, y1 - height):
            for left in (x0, x1 - width):
                x = max(0, min(left, image_width - width))
                y = max(0, min(top, image_height - height))
                if not self._covered_mask[y : y + height, x : x + width].any():
                    self._paste_caption(caption, x, y)
                    return x, y, x + width, y + height
        return None

    def draw_legend(self, entries: Iterable[tuple[str, str]]) -> None:
        """Draw `entries`, each a text and its color, from the top left corner, in as many rows as they need."""
        x = 0
        y = 0
        for text, color in entries:
            caption = _render_caption(text, color, self._font)
            height, width, _ = caption.shape
            if x and x + width > self._covered_mask.shape[1]:
                x = 0
                y += height
            self._paste_caption(caption, x, y)
            x += width

    def _paste_caption(self, caption: np.ndarray, x: int, y: int) -> None:
        region = np.s_[y : y + caption.shape[0], x : x + caption.shape[1]]
        visible_height, visible_width = self._covered_mask[region].shape
        self._covered_mask[region] = True
        self._image[region] = caption[:visible_height, :visible_width]


@lru_cache(_CACHED_CAPTION_COUNT)
def _render_caption(text: str, color: str, font: Font) -> np.ndarray:
    """Return a BGR array. It is cached because rendering takes a hundred times as long as pasting."""
    width = ceil(font.getlength(text)) + 2 * _PADDING
    height = ceil(font.getbbox("Ag")[3]) + 1
    caption = Image.new("RGB", (width, height), color)
    ImageDraw.Draw(caption).text((_PADDING, 0), text, "black", font)
    return to_bgr_array(caption)

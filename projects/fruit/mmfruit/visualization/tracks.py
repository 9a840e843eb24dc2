"""A video annotated with the counting lines, each fruit's id and current grade, and the totals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from mmfruit.counting.counter import Counter, TrackedFruit
from mmfruit.media.resize import resize_image
from mmfruit.media.video_io import Frame
from mmfruit.media.video_writer import open_video_writer, read_video_comment
from mmfruit.visualization.boxes import draw_box
from mmfruit.visualization.captions import CaptionPainter
from mmfruit.visualization.fonts import load_font, select_font
from mmfruit.visualization.palette import select_class_colors

# The metadata comment that identifies an annotated video, which may be replaced.
_VIDEO_COMMENT = "Annotated by mmfruit count"
# Lines are 1 pixel wide, and text has its nominal size, per this many pixels of the frame's long edge.
_REFERENCE_LONG_EDGE = 640
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)


def is_annotated_video(path: Path) -> bool:
    """Return whether `open_annotated_video` wrote the file at `path`."""
    return read_video_comment(path) == _VIDEO_COMMENT


@contextmanager
def open_annotated_video(path: Path, counter: Counter, size: tuple[int, int]) -> Iterator[Callable[[Frame], None]]:
    """Write an annotated MP4 file, in which each frame keeps its time.

    Args:
        path: The file to write.
        counter: The counter whose state is drawn.
        size: The width and height of the counter's first frame.

    Returns:
        A context manager of a function to call with each frame, after `counter` has had it.
    """
    painter = TrackPainter(counter, size)
    with open_video_writer(path, size, _VIDEO_COMMENT) as write_image:
        yield lambda frame: write_image(painter.annotate_image(frame.image), frame.seconds)


class TrackPainter:
    """Draws a counter's lines, tracks and totals.

    Args:
        counter: The counter whose state is drawn.
        size: The width and height of the counter's first frame.
    """

    def __init__(self, counter: Counter, size: tuple[int, int]) -> None:
        self._counter = counter
        self._size = size
        self._scale = max(1, round(max(size) / _REFERENCE_LONG_EDGE))
        classes = list(counter.counts)
        # A single line needs no name.
        line_names = [line.name for line in counter.lines] if len(counter.lines) > 1 else []
        font_file, display_names = select_font([*classes, *line_names])
        self._font = load_font(font_file, 11 * self._scale)
        self._display_names = dict(zip(classes, display_names, strict=False))
        self._line_captions = display_names[len(classes) :]
        self._colors = dict(zip(classes, select_class_colors(classes), strict=True))

    def annotate_image(self, image: np.ndarray) -> np.ndarray:
        """Return an annotated copy, of `size`, of the (H, W, 3) BGR `image` that the counter has just had."""
        canvas = resize_image(image, *self._size)
        self._draw_lines(canvas)
        graded_fruit = [
            (fruit, self._counter.rule.select_grade(fruit.votes)[0]) for fruit in self._counter.visible_fruit
        ]
        for fruit, grade in graded_fruit:
            draw_box(canvas, fruit.box, self._colors[grade], self._scale + 1)

        caption_painter = CaptionPainter(canvas, self._font)
        totals = [
            (f"{self._display_names[grade]} {total}", self._colors[grade])
            for grade, total in self._counter.counts.items()
        ]
        caption_painter.draw_legend(totals)
        for line, caption in zip(self._counter.lines, self._line_captions, strict=False):
            caption_painter.draw_caption([*line.end, *line.end], caption, "white")
        # The oldest track first, so that a caption keeps its position from frame to frame.
        for fruit, grade in graded_fruit:
            caption_painter.draw_caption(fruit.box, f"{fruit.id} {self._display_names[grade]}", self._colors[grade])
        for fruit, _ in graded_fruit:
            if fruit.is_counted:
                self._draw_counted_mark(canvas, fruit)
        return canvas

    def _draw_lines(self, canvas: np.ndarray) -> None:
        for line in self._counter.lines:
            start, end = np.array([line.start, line.end]).astype(np.int32).tolist()
            # The outline keeps it visible on a white belt.
            cv2.line(canvas, start, end, _BLACK, 4 * self._scale)
            cv2.line(canvas, start, end, _WHITE, 2 * self._scale)

    def _draw_counted_mark(self, canvas: np.ndarray, fruit: TrackedFruit) -> None:
        x0, y0, x1, y1 = fruit.box
        center = (round((x0 + x1) / 2), round((y0 + y1) / 2))
        # In black and white, since the class's color may be the fruit's own.
        cv2.circle(canvas, center, 5 * self._scale, _BLACK, cv2.FILLED)
        cv2.circle(canvas, center, 4 * self._scale - 1, _WHITE, cv2.FILLED)

"""The frames of a video file."""

from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmfruit.errors import InputError


class Frame(NamedTuple):
    """One frame of a video.

    Args:
        image: The (H, W, 3) uint8 array in BGR order, rotated as the video's metadata specifies.
        number: The frame's index, from 0.
        seconds: The time since the first frame.
        gap_count: How many times a live source has been lost before this frame.
        captured_at: The Unix time at which a live source's frame arrived.
    """

    image: np.ndarray
    number: int
    seconds: float
    gap_count: int = 0
    captured_at: float | None = None


def read_frames(path: Path) -> Generator[Frame]:
    """Decode a video file. No other file or URL is opened, whatever the file refers to.

    Args:
        path: The video file.

    Returns:
        A generator of every frame. For a truncated or corrupt file, it raises `InputError` after the last one.
    """
    # Imported here, so that commands on images do not load FFmpeg.
    from mmfruit.media.video_decoder import VideoDecoder, open_video_file

    if not path.is_file():
        raise InputError(path, "no such file")
    with open_video_file(path) as container:
        decoder = VideoDecoder(container)
        for number, (image, seconds) in enumerate(decoder.decode_images()):
            yield Frame(image, number, seconds)
        if damage := decoder.describe_damage():
            raise InputError(path, damage)

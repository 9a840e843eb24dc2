"""Writing an MP4 file whose frames keep their own timestamps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter

from mmfruit.errors import InputError
from mmfruit.media.video_decoder import open_video_file
from mmfruit.utils.atomic_write import atomic_write

# Timestamp ticks per second: exact for all common frame rates, and within MPEG-4's limit of 65,535.
_TICKS_PER_SECOND = 60_000
# The duration of a video's only frame, in ticks.
_DEFAULT_DURATION = _TICKS_PER_SECOND // 25
# A constant quantizer, from 1 (best) to 31, which keeps small text legible.
_ENCODER_OPTIONS = {"qmin": "4", "qmax": "4"}


@contextmanager
def open_video_writer(path: Path, size: tuple[int, int], comment: str) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Write an MP4 file atomically.

    Args:
        path: The file to write.
        size: The video's width and height in pixels.
        comment: Metadata that `read_video_comment` returns.

    Returns:
        A context manager of a function that appends an (H, W, 3) BGR image at a time in seconds.
    """
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", "mp4") as container,
    ):
        container.metadata["comment"] = comment
        encoder = _VideoEncoder(container, size)
        try:
            yield encoder.add_image
            encoder.flush()
        except av.ArgumentError as error:
            raise InputError(path, f"cannot be written at {size[0]}x{size[1]}: {error.strerror}") from None


def read_video_comment(path: Path) -> str | None:
    """Return the comment in the metadata of the video at `path`, or None if it has none or is not a video."""
    try:
        with open_video_file(path) as container:
            return container.metadata.get("comment")
    except InputError:
        return None


class _VideoEncoder:
    def __init__(self, container: OutputContainer, size: tuple[int, int]) -> None:
        self._container = container
        self._time_base = Fraction(1, _TICKS_PER_SECOND)
        self._stream = container.add_stream("mpeg4", options=_ENCODER_OPTIONS, time_base=self._time_base)
        self._stream.cctx.width, self._stream.cctx.height = size
        self._reformatter = VideoReformatter()
        self._first_seconds: float | None = None
        self._timestamp = -1
        self._duration = _DEFAULT_DURATION

    def add_image(self, image: np.ndarray, seconds: float) -> None:
        if self._first_seconds is None:
            self._first_seconds = seconds
        timestamp = max(self._timestamp + 1, round((seconds - self._first_seconds) * _TICKS_PER_SECOND))
        if timestamp:
            self._duration = timestamp - self._timestamp
        self._timestamp = timestamp
        frame = self._reformatter.reformat(av.VideoFrame.from_ndarray(image, "bgr24"), format="yuv420p")
        frame.pts = timestamp
        frame.time_base = self._time_base
        self._mux_packets(self._stream.encode(frame))

    def flush(self) -> None:
        self._mux_packets(self._stream.encode())

    def _mux_packets(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            # The muxer derives durations from timestamps, except for the last frame's.
            packet.duration = self._duration
            self._container.mux(packet)

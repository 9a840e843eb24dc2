"""The frames of one connection to a camera or a network stream."""

import re
from collections.abc import Generator
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer

from mmfruit.errors import InputError
from mmfruit.media.opencv_logging import silence_opencv
from mmfruit.media.video_decoder import VideoDecoder, is_mp4

# Seconds to wait for a stream to open.
_OPEN_TIMEOUT = 10
# Seconds to wait for more data from an open stream.
_READ_TIMEOUT = 5
# Probing for at most 0.5 s, not 5 s, keeps the first frames from arriving late.
_STREAM_OPTIONS = {"analyzeduration": "500000", "fpsprobesize": "0"}
# Unlike UDP, TCP loses no packets.
_RTSP_OPTIONS = _STREAM_OPTIONS | {"rtsp_flags": "prefer_tcp"}
# Formats that carry no timestamps: FFmpeg assumes a frame rate for them.
_UNTIMED_FORMATS = frozenset({"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"})
# Formats whose size says nothing about the video: that of a playlist, or a camera's placeholder.
_UNSIZED_FORMATS = frozenset({"hls", "dash", "mpjpeg"})

# An (H, W, 3) BGR array, and its time in seconds by the source's clock if the source has one.
type LiveImage = tuple[np.ndarray, float | None]


def is_live(source: str) -> bool:
    """Return whether `source` is a camera's number, a camera's device path or a URL, and not a file's name."""
    return bool(re.fullmatch(r"\d+|/dev/(video\d+|v4l/.+)|\w+://.+", source)) and not Path(source).is_file()


def redact_url(source: str) -> str:
    """Return only the scheme and host of a URL, since cameras also take passwords in its path and its query."""
    scheme, separator, address = source.partition("://")
    if not separator:
        return source
    credentials, _, location = address.rpartition("@")
    # With one of these before it, the `@` may be part of a password in the path or the query.
    host = "..." if re.search(r"[/?#]", credentials) else re.split(r"[/?#]", location)[0]
    return f"{scheme}://{host}"


def read_live_images(source: str) -> Generator[LiveImage]:
    """Connect to a live source once.

    Args:
        source: A string for which `is_live` holds.

    Returns:
        A generator of the images, which ends when the connection does, and is empty if the connection fails.
    """
    return _read_stream(source) if "://" in source else _read_camera(source)


def _read_stream(url: str) -> Generator[LiveImage]:
    options = _RTSP_OPTIONS if url.lower().startswith("rtsp") else _STREAM_OPTIONS
    try:
        container = av.open(url, "r", container_options=options, timeout=(_OPEN_TIMEOUT, _READ_TIMEOUT))
    except av.FFmpegError, OSError:
        return
    with container:
        # Most of its frames would be dropped, and the rest counted again at each reconnection.
        if _is_recording(container):
            raise InputError(redact_url(url), "is a recording, not a live stream; save it, and count the file")
        has_timestamps = container.format.name not in _UNTIMED_FORMATS
        for image, seconds in VideoDecoder(container, low_latency=True).decode_images():
            yield image, seconds if has_timestamps else None


def _is_recording(container: InputContainer) -> bool:
    if container.size and container.format.name not in _UNSIZED_FORMATS:
        return True
    # The duration of a fragmented MP4 stream is only that of its first fragment.
    return bool(container.duration) and not _is_fragmented_mp4(container)


def _is_fragmented_mp4(container: InputContainer) -> bool:
    if not is_mp4(container):
        return False
    has_fragment_brand = re.search("iso[5-9]", container.metadata.get("compatible_brands", ""))
    return bool(has_fragment_brand) or not any(stream.frames for stream in container.streams)


def _read_camera(source: str) -> Generator[LiveImage]:
    """Read through OpenCV, which numbers cameras on every operating system. FFmpeg needs a device name on most."""
    with silence_opencv():
        camera = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    try:
        while True:
            has_image, image = camera.read()
            if not has_image:
                return
            yield image, None
    finally:
        camera.release()

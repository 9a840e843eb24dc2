"""Video decoding with PyAV, and detection of truncated files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from mmfruit.errors import InputError
from mmfruit.media.image_io import get_decoder_count

# The frame rate of a stream that declares none.
_DEFAULT_FPS = 25
# OpenCV's rotation codes, by the number of counterclockwise 90-degree rotations.
_ROTATION_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
# A file may end this many video or audio frames before its declared duration, which includes codec delays.
_DURATION_TOLERANCE_FRAMES = 3
# The size of an MPEG-TS packet in bytes.
_TS_PACKET_SIZE = 188
# The cause reported for a file without a decodable frame.
_NOT_A_VIDEO = "not a video, or corrupt"


@contextmanager
def open_video_file(path: Path) -> Iterator[InputContainer]:
    """Open a video file such that it cannot refer to another file or to a URL, as a playlist does.

    Args:
        path: The video file.

    Returns:
        A context manager of the container. It raises `InputError` if the file is not a video.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(path, str(error.strerror)) from None
    with file:
        try:
            # FFmpeg reads through the file object, so it needs no protocol, not even `file`.
            container = av.open(file, "r", container_options={"protocol_whitelist": "none"})
        except av.FFmpegError, OSError:
            raise InputError(path, _NOT_A_VIDEO) from None
        with container:
            yield container


def is_mp4(container: InputContainer) -> bool:
    """Return whether `container` is of the MP4 and QuickTime family."""
    return "mp4" in container.format.name.split(",")


class VideoDecoder:
    """Decodes the main video stream of a container, and records whether data is missing from it.

    Args:
        container: An open file or stream.
        low_latency: Decode one frame at a time. Otherwise each thread adds a frame of delay.
    """

    def __init__(self, container: InputContainer, low_latency: bool = False) -> None:
        self._container = container
        self._stream = _select_video_stream(container)
        self._low_latency = low_latency
        self._frame_count = 0
        self._failed_packet_count = 0
        self._has_incomplete_end = False
        self._end_seconds = 0.0
        self._max_frame_interval = 0.0

    def decode_images(self) -> Iterator[tuple[np.ndarray, float]]:
        """Yield each frame as an (H, W, 3) BGR array, with its increasing time in seconds since the first frame."""
        if self._stream is None:
            return
        nominal_interval = 1 / float(self._stream.guessed_rate or _DEFAULT_FPS)
        self._max_frame_interval = nominal_interval
        time_base = float(self._stream.time_base)
        # One reformatter for all frames, since setting it up costs more than a conversion.
        reformatter = VideoReformatter()
        seconds = -nominal_interval
        previous_timestamp = None
        for frame in self._decode_frames(self._stream):
            timestamp = frame.best_effort_timestamp
            # Raw streams have no timestamps, and those of concatenated recordings start again.
            if timestamp is None or previous_timestamp is None or timestamp <= previous_timestamp:
                interval = nominal_interval
            else:
                interval = (timestamp - previous_timestamp) * time_base
            seconds += interval
            previous_timestamp = timestamp
            self._max_frame_interval = max(self._max_frame_interval, interval)
            self._frame_count += 1
            image = reformatter.reformat(frame, format="bgr24", threads=1).to_ndarray()
            rotation_code = _get_rotation_code(frame)
            yield image if rotation_code is None else cv2.rotate(image, rotation_code), seconds

    def describe_damage(self) -> str | None:
        """Return what is wrong with a file that `decode_images` has read to its end, or None if it is intact."""
        if self._stream is None or not self._frame_count:
            return _NOT_A_VIDEO
        if self._has_incomplete_end or self._ends_early(self._stream):
            return f"is truncated: it ends after {self._frame_count} frames"
        if self._failed_packet_count:
            return f"is corrupt: {self._failed_packet_count} of its frames cannot be decoded"
        return None

    def _decode_frames(self, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        stream.cctx.thread_type = "SLICE" if self._low_latency else "AUTO"
        stream.cctx.thread_count = get_decoder_count()
        for packet in self._demux_packets(stream):
            is_flush = packet is None
            has_errors = packet is not None and packet.is_corrupt
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                frames = []
                # A recording that starts between two key frames is not corrupt.
                has_errors = bool(self._frame_count)
                self._failed_packet_count += has_errors
            has_errors |= any(frame.decode_error_flags for frame in frames)
            # The last packet's frame comes out of that packet or of the flush.
            self._has_incomplete_end = has_errors or (is_flush and self._has_incomplete_end)
            yield from frames

    def _demux_packets(self, stream: av.VideoStream) -> Iterator[av.Packet | None]:
        """Yield the packets of `stream`, and then None, which flushes the decoder."""
        try:
            # All streams, since the declared duration is that of the longest.
            for packet in self._container.demux():
                timestamp = packet.dts if packet.pts is None else packet.pts
                if timestamp is not None:
                    time_base = float(packet.time_base)
                    duration = (packet.duration or 0) * time_base
                    self._end_seconds = max(self._end_seconds, timestamp * time_base + duration)
                    self._max_frame_interval = max(self._max_frame_interval, duration)
                if packet.size and packet.stream_index == stream.index:
                    yield packet
        except av.FFmpegError, OSError:
            self._has_incomplete_end = True
        yield None

    def _ends_early(self, stream: av.VideoStream) -> bool:
        """Return whether the file is shorter than its container declares."""
        container = self._container
        file_size = container.size or 0
        # The index is exact, whereas an MP4's duration and frame count differ from what an edit list plays.
        if is_mp4(container):
            return any(entry.pos + entry.size > file_size for entry in stream.index_entries)
        if container.format.name == "mpegts":
            # Camcorders add 4 bytes to each packet, and broadcast equipment 16.
            return all(file_size % (_TS_PACKET_SIZE + extra_bytes) for extra_bytes in (0, 4, 16))
        if container.format.name == "avi":
            # FFmpeg scales an AVI's duration to the file's size, but not its frame count.
            declared_seconds = stream.frames * float(stream.time_base)
        elif container.duration and container.duration_estimation_method == "stream":
            declared_seconds = container.duration / av.time_base
        else:
            return False
        return declared_seconds - self._end_seconds > _DURATION_TOLERANCE_FRAMES * self._max_frame_interval


def _select_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the first video stream that has a decoder and is not cover art."""
    streams = (stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic)
    return next((stream for stream in streams if stream.cctx is not None), None)


def _get_rotation_code(frame: av.VideoFrame) -> int | None:
    try:
        return _ROTATION_CODES.get(round(frame.rotation / 90) % 4)
    except ValueError:
        # The display matrix is degenerate.
        return None

"""An H.264 camera on loopback, which repeats a video file."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from loopback_servers import HOST

FPS = 30
# Without B-frames, as cameras encode.
_ENCODER_OPTIONS = {"preset": "superfast", "tune": "zerolatency", "g": str(FPS)}


def write_h264_video(path: Path, images: Iterable[np.ndarray], size: tuple[int, int]) -> Path:
    """Write BGR `images` of `size` to `path` as a camera encodes them, and return `path`."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, _ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = size
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def send_frames(video_path: Path, output: Any, format_name: str, frame_count: int, is_paced: bool) -> Iterator[float]:
    """Send a video's packets, from its start again when it ends.

    Args:
        video_path: A file from `write_h264_video`.
        output: A URL or a binary file object.
        format_name: FFmpeg's name of the output's format.
        frame_count: The number of frames to send.
        is_paced: Send `FPS` frames a second. Otherwise as fast as the client reads.

    Returns:
        An iterator that sends one frame per step, and gives the Unix time at which that began.
    """
    options = {"rtsp_transport": "tcp"} if format_name == "rtsp" else {"flush_packets": "1"}
    with av.open(video_path) as source, av.open(output, "w", format_name, container_options=options) as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        payloads = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        start_time = time.monotonic()
        for number, (payload, is_keyframe) in enumerate(islice(cycle(payloads), frame_count)):
            if is_paced:
                time.sleep(max(0, start_time + number / FPS - time.monotonic()))
            packet = av.Packet(payload)
            packet.stream = stream
            packet.is_keyframe = is_keyframe
            packet.time_base = Fraction(1, FPS)
            packet.pts = packet.dts = number
            send_time = time.time()
            container.mux(packet)
            yield send_time


@contextmanager
def serve_camera(video_path: Path, frame_count: int, is_paced: bool) -> Iterator[tuple[str, list[float]]]:
    """Serve `send_frames` as FLV over HTTP, to the first client. Yields the URL, and the frames' send times so far."""
    send_times: list[float] = []

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            if send_times:
                self.send_error(503)
                return
            self.send_response(200)
            self.end_headers()
            with suppress(ConnectionError, av.FFmpegError):
                send_times.extend(send_frames(video_path, self.wfile, "flv", frame_count, is_paced))

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}/belt.flv", send_times
        finally:
            server.shutdown()

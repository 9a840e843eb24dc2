"""Builders of video files and of a camera on loopback."""

import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import numpy as np


def encode_video(file, images, codec="libx264", fps=25, timestamps=None, rotation=0, audio_seconds=0, **open_options):
    """Write BGR `images` to a path or a file object. `timestamps` are in frame intervals."""
    images = list(images)
    with av.open(file, "w", **open_options) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.cctx.height, stream.cctx.width, _ = images[0].shape
        stream.cctx.gop_size = 10
        stream.cctx.thread_count = 1
        if rotation:
            stream.set_display_rotation(rotation)
        audio_stream = container.add_stream("aac", rate=8000) if audio_seconds else None
        for timestamp, image in zip(timestamps or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts = timestamp
            frame.time_base = Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(np.zeros((2, 8000 * audio_seconds), np.float32), "fltp", "stereo")
            silence.sample_rate = 8000
            silence.pts = 0
            container.mux([*audio_stream.encode(silence), *audio_stream.encode()])
    return file


@contextmanager
def serve_http(*responses):
    """Answer each connection with the next of `responses`: headers and an iterable of bytes, or None for an error.

    Yields the URL, and the list of the responses not yet sent.
    """
    remaining_responses = list(responses)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not remaining_responses or not (response := remaining_responses.pop(0)):
                self.send_error(503)
                return
            headers, chunks = response
            self.send_response(200)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks:
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://user:secret@127.0.0.1:{server.server_port}/belt?token=secret", remaining_responses
        finally:
            server.shutdown()

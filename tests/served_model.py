"""`mmfruit serve` on a thread, with a detector that has no network, and a client for it."""

import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from io import BytesIO
from unittest.mock import patch

import numpy as np
from PIL import Image

import mmfruit
from mmfruit.cli import main
from mmfruit.serving.server import Server
from patch_detector import PatchDetector
from video_files import encode_video

# Seconds after which a test stops waiting for another thread.
TIMEOUT = 30
MARKUP = "<img src=x onerror=alert(1)>"
# The box of the one object in `encode_image`.
BOX = [40, 20, 100, 60]


class MarkupDetector(PatchDetector):
    """Its first class name is HTML. It calls `on_detect` with each batch."""

    classes = (MARKUP, "未熟")

    def on_detect(self, images):
        pass

    def detect(self, images, score_threshold, on_stage_end=None):
        self.on_detect(images)
        return [replace(detections, classes=self.classes) for detections in super().detect(images, score_threshold)]


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, TIMEOUT))

    def send_request(self, method, path, body=None, headers=None):
        """Return the status and the parsed JSON. A list as `body` is sent as JSON."""
        with self.connect() as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, list) else body, headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)

    def get_json(self, path):
        status, value = self.send_request("GET", path)
        assert status == 200
        return value

    def set_lines(self, lines):
        return self.send_request("PUT", "/lines", [{"name": name, "endpoints": line} for name, line in lines.items()])

    def wait_for_state(self, predicate):
        """Return the first state of the live view for which `predicate` is true."""
        return wait_until(lambda: state if predicate(state := self.get_json("/live")) else None)


def wait_until(get_result):
    deadline = time.monotonic() + TIMEOUT
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT} s"
        time.sleep(0.02)
    return result


@contextmanager
def run_server(*argv, detector=None):
    """Run `mmfruit serve` with `argv` after its weights, and yield a `Client`."""
    argv = ["serve", "model.onnx", *map(str, argv), "--port", "0"]
    statuses = []
    thread = threading.Thread(target=lambda: statuses.append(main(argv)), daemon=True)
    with (
        patch.object(mmfruit, "load", lambda *_, **__: detector or MarkupDetector()),
        patch.object(Server, "run", autospec=True, side_effect=Server.run) as run,
    ):
        thread.start()
        wait_until(lambda: statuses or (run.called and run.call_args.args[0].started))
    assert not statuses
    server, [listener] = run.call_args.args
    try:
        yield Client(listener.getsockname()[1])
    finally:
        server.should_exit = True
        thread.join(TIMEOUT)
    assert statuses == [0]


def encode_image(size=(200, 100), image_format="PNG", **options):
    image = Image.new("RGB", size)
    image.paste("white", BOX)
    buffer = BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def render_belt(frame_number, size=(320, 240)):
    """Three objects move right, 8 px a frame. The last passes x = 160 in frame 28, and ends at x = 216."""
    image = np.zeros((240, 320, 3), np.uint8)
    for index in range(3):
        left = 8 * frame_number - 40 * index
        image[24 + 72 * index : 56 + 72 * index, max(0, left) : max(0, left + 32)] = 100 + 50 * index
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.NEAREST))


def write_belt_video(path, fps):
    """Write 36 frames of `render_belt`, losslessly."""
    return encode_video(path, map(render_belt, range(36)), "ffv1", fps)

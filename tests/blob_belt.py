"""A tiny belt of bright squares, and their detector. As a script, this is `mmfruit` with that detector."""

import sys

import cv2
import numpy as np

import mmfruit
from helpers import make_detections
from mmfruit.cli import main
from mmfruit.counting import video_sources
from mmfruit.runtime.base_detector import Detector

LINE = ("--line", "160,0,160,96")
FRAME_SIZE = (320, 96)
# In pixels per frame.
SPEED = 8
# In pixels.
SPACING = 96


class BlobDetector(Detector):
    """Detects the bright squares of `render_frame`, and calls `on_detect` with the number of earlier calls."""

    classes = ("=ripe", "unripe")
    input_size = 320
    keep_ratio = True
    score = 0.5
    call_count = 0

    def on_detect(self, call_count):
        pass

    def detect(self, images, score, on_stage_end=None):
        self.on_detect(self.call_count)
        self.call_count += 1
        results = []
        for image, width, height in images:
            _, _, blobs, _ = cv2.connectedComponentsWithStats((image[..., 1] > 128).astype(np.uint8))
            rows = [("=ripe", 0.9, x, y, x + w, y + h) for x, y, w, h, _ in blobs[1:]]
            results.append(make_detections(rows, (width, height), self.classes))
        return results

    def describe(self):
        return {}


def render_frame(number):
    """A fruit is past the line from frames 21, 33, 45 and so on."""
    image = np.zeros((96, 320, 3), np.uint8)
    for x in range(number * SPEED, -16, -SPACING):
        image[32:64, max(0, x - 16) : x + 16] = 255
    return image


def make_mjpeg_response(frame_numbers, scale=1):
    def iter_parts():
        for number in frame_numbers:
            jpeg = cv2.imencode(".jpg", cv2.resize(render_frame(number), None, fx=scale, fy=scale))[1].tobytes()
            yield (
                f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n".encode() + jpeg + b"\r\n"
            )

    return {"Content-Type": "multipart/x-mixed-replace;boundary=frame"}, iter_parts()


if __name__ == "__main__":
    # Dropped frames would make the counts depend on the machine's load.
    video_sources._QUEUE_LENGTH = 1000
    mmfruit.load = lambda *_, **__: BlobDetector()
    sys.exit(main())

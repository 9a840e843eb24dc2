import queue

import pytest

from mmfruit.counting import video_sources


@pytest.fixture
def camera_images(monkeypatch):
    """A queue of what the camera sends next: an image, or an exception."""
    images = queue.Queue()

    def read_images(_source):
        while True:
            try:
                image = images.get(timeout=0.2)
            except queue.Empty:
                return
            if isinstance(image, Exception):
                raise image
            yield image, None

    monkeypatch.setattr(video_sources, "read_live_images", read_images)
    monkeypatch.setattr(video_sources, "_RETRY_INTERVAL", 0.02)
    # Dropped frames would make the totals depend on the machine's load.
    monkeypatch.setattr(video_sources, "_QUEUE_LENGTH", 1000)
    return images

import threading
from contextlib import closing
from io import BytesIO
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest

import mmfruit
from mmfruit.media import live_video
from mmfruit.media.image_io import get_decoder_count
from mmfruit.runtime.auto_tiling import AutoTiledDetector
from mmfruit.runtime.tiled_detector import TiledDetector
from patch_detector import PatchDetector
from video_files import encode_video, serve_http

STORED_EXPORT = Path(__file__).parents[1] / "stored/format-1/fruitnet.onnx"
# Seconds after which a test stops waiting for another thread.
TIMEOUT = 30
DETECTOR_BUILDERS = {
    "export": lambda: mmfruit.load(STORED_EXPORT, tile=False),
    "batched": PatchDetector,
    "auto-tiled": lambda: AutoTiledDetector(PatchDetector()),
    "tiled": lambda: TiledDetector(PatchDetector()),
}


@pytest.fixture(params=DETECTOR_BUILDERS)
def detector(request):
    return DETECTOR_BUILDERS[request.param]()


def make_frame(index):
    """Return an image whose width, which its result reports, is 64 + `index`."""
    return np.zeros((48, 64 + index, 3), np.uint8)


@pytest.mark.parametrize("live", [False, True])
def test_stream_yields_result_before_next_frame_arrives(detector, live):
    result_received = threading.Semaphore(0)

    def iter_frames():
        for index in range(5):
            yield make_frame(index)
            assert result_received.acquire(timeout=TIMEOUT)

    widths = []
    for detections in detector.stream(iter_frames(), live=live):
        widths.append(detections.width)
        result_received.release()
    assert widths == [64, 65, 66, 67, 68]


@pytest.mark.parametrize("to_sources", [list, iter])
def test_stream_loses_no_frame_of_fast_source(detector, to_sources):
    results = detector.stream(to_sources([make_frame(index) for index in range(37)]))
    assert [detections.width - 64 for detections in results] == list(range(37))


def test_stream_reads_iterator_one_image_per_thread_ahead():
    read_counter = count()
    frames = (make_frame(index) for index in read_counter)
    with closing(mmfruit.load(STORED_EXPORT).stream(frames)) as results:
        for _ in range(5):
            next(results)
    assert next(read_counter) <= 5 + get_decoder_count()


def test_live_stream_skips_to_newest_frame(detector):
    first_result_received = threading.Event()
    all_frames_sent = threading.Event()

    def iter_frames():
        yield make_frame(0)
        first_result_received.wait(TIMEOUT)
        yield from map(make_frame, range(1, 30))
        all_frames_sent.set()

    results = detector.stream(iter_frames(), live=True)
    assert next(results).frame == 0
    first_result_received.set()
    assert all_frames_sent.wait(TIMEOUT)
    assert [(detections.frame, detections.width - 64) for detections in results] == [(29, 29)]


@pytest.mark.parametrize("live", [False, True])
def test_stream_raises_source_exception_after_earlier_result(live):
    def iter_frames():
        yield make_frame(0)
        raise ConnectionError

    results = PatchDetector().stream(iter_frames(), live=live)
    assert next(results).width == 64
    with pytest.raises(ConnectionError):
        next(results)


@pytest.mark.parametrize("live", [False, True])
def test_stream_yields_error_for_invalid_bytes(live):
    (error,) = PatchDetector().stream(b"not an image", live=live)
    assert str(error) == "image bytes: not an image, or corrupt"


def test_closing_stream_releases_camera(monkeypatch):
    camera_released = threading.Event()

    def read_camera(source):
        assert source == "0"
        try:
            while not camera_released.wait(0.001):
                yield make_frame(0), None
        finally:
            camera_released.set()

    monkeypatch.setattr(live_video, "_read_camera", read_camera)
    with closing(PatchDetector().stream(0)) as results:
        assert next(results).width == 64
    assert camera_released.wait(TIMEOUT)


def test_stream_reads_url_until_connection_ends():
    jpeg = cv2.imencode(".jpg", make_frame(0))[1].tobytes()
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
    headers = {"Content-Type": "multipart/x-mixed-replace; boundary=frame"}
    with serve_http((headers, [part] * 20)) as (url, _):
        frame_numbers = [detections.frame for detections in PatchDetector().stream(url)]
    assert frame_numbers == sorted(set(frame_numbers))
    assert frame_numbers[-1] == 19


def test_stream_yields_error_without_password_for_unusable_url():
    recording = encode_video(BytesIO(), [make_frame(0)] * 5, format="matroska").getvalue()
    with serve_http(None, ({"Content-Length": str(len(recording))}, [recording])) as (url, _):
        errors = [*PatchDetector().stream(url), *PatchDetector().stream(url)]
    assert [error.cause[:14] for error in errors] == ["cannot be open", "is a recording"]
    assert not any("secret" in str(error) for error in errors)


def test_stream_reads_directory_with_numeric_name():
    Path("0").mkdir()
    cv2.imwrite("0/a.png", make_frame(0))
    assert [detections.path for detections in PatchDetector().stream("0")] == [Path("0/a.png")]

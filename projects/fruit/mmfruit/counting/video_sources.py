"""A source's frames with their detections: all of a file's, or the latest of a camera's or a stream's."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import cast

import numpy as np

from mmfruit.counting.source_monitor import SourceMonitor
from mmfruit.errors import InputError
from mmfruit.media.live_video import read_live_images, redact_url
from mmfruit.media.video_io import Frame, read_frames
from mmfruit.runtime.base_detector import Detector
from mmfruit.structures.detections import Detections
from mmfruit.utils.logging import logger

# The number of frames that wait for the detector: enough for a network's jitter.
_QUEUE_LENGTH = 4
# A full queue holds a frame back for this fraction of its interval. Below 1, so that a backlog always shrinks.
_BACKPRESSURE_FRACTION = 0.9
# The longest frame interval in seconds. A longer one is a jump in the source's clock.
_MAX_FRAME_INTERVAL = 5
# Seconds between attempts to connect.
_RETRY_INTERVAL = 0.5
# Seconds between checks for a stop request while no frame arrives.
_POLL_INTERVAL = 0.1

type DetectedFrame = tuple[Frame, Detections]


def detect_in_video_file(path: Path, detector: Detector, score_threshold: float) -> Generator[DetectedFrame]:
    """Detect fruit in every frame of a video file.

    Args:
        path: The video file.
        detector: The detector.
        score_threshold: The lowest score of a detection.

    Returns:
        A generator of frames with their detections. For a truncated file, it raises `InputError` after the last one.
    """
    pending_frames: deque[Frame] = deque()
    errors = []

    def iter_images() -> Iterator[np.ndarray]:
        try:
            for frame in read_frames(path):
                pending_frames.append(frame)
                yield frame.image
        except InputError as error:
            errors.append(error)

    for detections in detector.stream(iter_images(), score_threshold):
        yield pending_frames.popleft(), cast(Detections, detections)
    if errors:
        raise errors[0]


class LiveVideoSource:
    """A camera or a stream. A thread reads it and keeps only the latest frames, so delay and memory stay bounded.

    Args:
        source: A camera's number or device path, or a URL.
        reconnect_timeout: Seconds for which to retry a source that is down, at the start or later.
        stop_event: Ends the frames when it is set.
    """

    def __init__(self, source: str, reconnect_timeout: float, stop_event: threading.Event) -> None:
        self._source = source
        self._name = redact_url(source)
        self.monitor = SourceMonitor(self._name)
        self._reconnect_timeout = reconnect_timeout
        self._stop_event = stop_event
        # Separate from `stop_event`: a signal handler that sets an event deadlocks if its thread is setting it too.
        self._closed_event = threading.Event()
        self._queue: deque[Frame] = deque(maxlen=_QUEUE_LENGTH)
        self._queue_changed = threading.Condition()
        self._error: Exception | None = None

    def detect_frames(self, detector: Detector, score_threshold: float) -> Generator[DetectedFrame]:
        """Yield frames with their detections down to `score_threshold`. Raise `InputError` if the source stays down."""
        reader = threading.Thread(target=self._run_reader, daemon=True)
        reader.start()
        try:
            while not self._stop_event.is_set() and (reader.is_alive() or self._queue):
                if frame := self._pop_frame():
                    self.monitor.check_frame(frame)
                    yield frame, detector(frame.image, score_threshold)
        finally:
            self._closed_event.set()
            reader.join()
        if self._error:
            raise self._error

    def _pop_frame(self) -> Frame | None:
        with self._queue_changed:
            if not self._queue_changed.wait_for(lambda: self._queue, _POLL_INTERVAL):
                return None
            self._queue_changed.notify()
            return self._queue.popleft()

    def _push_frame(self, frame: Frame, deadline: float) -> None:
        """Queue `frame`. If the queue is still full at `deadline`, this drops its oldest frame."""
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: len(self._queue) < _QUEUE_LENGTH, deadline - time.monotonic())
            self._queue.append(frame)
            self._queue_changed.notify()

    def _run_reader(self) -> None:
        try:
            push_time = time.monotonic()
            with closing(self._read_frames()) as frames:
                for frame, interval in frames:
                    # Fragmented streams deliver a second of frames at once, which a fast detector need not drop.
                    self._push_frame(frame, deadline=push_time + _BACKPRESSURE_FRACTION * interval)
                    push_time = time.monotonic()
        except Exception as error:
            # Raised again in the thread that counts.
            self._error = error

    def _read_frames(self) -> Generator[tuple[Frame, float]]:
        """Yield the frames of all connections, each with the seconds since the last by the source's clock, or 0."""
        frame_numbers = count()
        start_time = time.monotonic()
        last_arrival_time = start_time
        seconds = 0.0
        gap_count = 0
        for attempt in count():
            has_frames = False
            previous_timestamp = None
            with closing(read_live_images(self._source)) as images:
                for image, timestamp in images:
                    if self._closed_event.is_set():
                        return
                    has_frames = True
                    last_arrival_time = time.monotonic()
                    interval = _compute_interval(previous_timestamp, timestamp)
                    previous_timestamp = timestamp
                    seconds = seconds + interval if interval else max(seconds, last_arrival_time - start_time)
                    yield Frame(image, next(frame_numbers), seconds, gap_count, time.time()), interval
            if self._closed_event.is_set():
                return
            if has_frames:
                gap_count += 1
                logger.warning("%s: lost at %.1f s; fruit that passes now is not counted", self._name, seconds)
            elif time.monotonic() - last_arrival_time > self._reconnect_timeout:
                cause = "did not come back" if gap_count else "cannot be opened, or sent no frames"
                raise InputError(self._name, f"{cause} within {self._reconnect_timeout:g} s")
            elif not attempt:
                logger.warning("%s: cannot be opened; retrying for %g s", self._name, self._reconnect_timeout)
            if self._closed_event.wait(_RETRY_INTERVAL):
                return


def _compute_interval(previous_timestamp: float | None, timestamp: float | None) -> float:
    """Return the seconds between two frames by the source's clock, or 0 if they are unknown."""
    if previous_timestamp is None or timestamp is None:
        return 0
    interval = timestamp - previous_timestamp
    return interval if interval <= _MAX_FRAME_INTERVAL else 0

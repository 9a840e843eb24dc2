"""The loop that takes a source's frames through a counter."""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from math import inf
from pathlib import Path

from mmfruit.counting.config import CountingConfig
from mmfruit.counting.counter import Counter, Event
from mmfruit.counting.source_monitor import SourceMonitor
from mmfruit.counting.video_sources import DetectedFrame, LiveVideoSource, detect_in_video_file
from mmfruit.errors import InputError
from mmfruit.media.live_video import is_live
from mmfruit.media.video_io import Frame
from mmfruit.runtime.base_detector import Detector

# Seconds without a frame after which the state is "no_frames".
_FRAME_TIMEOUT = 2


class CountingPipeline:
    """Counts a source's frames. Its totals stay valid when the source fails or the run is stopped.

    Args:
        counter: The counter. It may be replaced between two frames, as in `on_frame`.
        stop_event: Ends the run between two frames when it is set, so that the totals equal the events.
        monitor: A live source's monitor, for `get_state`.
    """

    def __init__(self, counter: Counter, stop_event: threading.Event, monitor: SourceMonitor | None = None) -> None:
        self.counter = counter
        self.frame_count = 0
        self.dropped_frame_count = 0
        self.gap_count = 0
        self._stop_event = stop_event
        self._monitor = monitor
        self._last_frame_time = -inf

    def count_frames(
        self,
        frames: Iterable[DetectedFrame],
        on_event: Callable[[Event], None] | None = None,
        on_frame: Callable[[Frame], None] | None = None,
    ) -> None:
        """Count until `frames` ends or `stop_event` is set.

        Args:
            frames: The frames with their detections.
            on_event: Called with each event, at once.
            on_frame: Called with each frame after the counter has had it, for drawing.
        """
        for frame, detections in frames:
            if frame.gap_count > self.gap_count:
                self.counter.restart()
                self.gap_count = frame.gap_count
            events = self.counter.add(detections, frame.number, frame.seconds, frame.captured_at)
            self._last_frame_time = time.monotonic()
            self.frame_count += 1
            self.dropped_frame_count = frame.number + 1 - self.frame_count
            if on_event:
                for event in events:
                    on_event(event)
            if on_frame:
                on_frame(frame)
            if self._stop_event.is_set():
                return

    def get_state(self) -> str:
        """Return "counting", or why fruit is not counted: "no_frames", "black" or "frozen". Any thread may call it."""
        if time.monotonic() - self._last_frame_time > _FRAME_TIMEOUT:
            return "no_frames"
        return (self._monitor and self._monitor.fault) or "counting"

    def get_summary(self) -> dict[str, object]:
        """Return the totals, with the keys of `count --json`."""
        summary: dict[str, object] = {
            "counts": self.counter.counts,
            "frames": self.frame_count,
            "dropped_frames": self.dropped_frame_count,
            "gaps": self.gap_count,
        }
        if len(self.counter.lines) > 1:
            summary["lines"] = self.counter.counts_by_line
        return summary


def create_counter(detector: Detector, config: CountingConfig) -> Counter:
    """Return a counter for `detector` with the settings of `config`, which must have a line."""
    if config.rule == "vote" and config.defects:
        raise InputError("--rule vote", "takes no --defects")
    counter = Counter(
        detector,
        config.lines,
        [] if config.rule == "vote" else config.defects,
        config.defect_frames,
        direction=config.direction,
        pixels_per_mm=config.pixels_per_mm,
        size_bands=config.size_bands,
        ejector_distance_mm=config.ejector_distance_mm,
    )
    if config.rule == "defect" and not counter.rule.defects:
        raise InputError("--rule defect", f"needs --defects CLASS..., from {', '.join(detector.classes)}")
    return counter


def create_pipeline(
    detector: Detector, source: str, config: CountingConfig, stop_event: threading.Event
) -> tuple[CountingPipeline, Generator[DetectedFrame]]:
    """Build the counter and its video source.

    Args:
        detector: What `mmfruit.load` returns, given `config.score`.
        source: A video file's path, a camera's number or device path, or a URL.
        config: The settings, with at least one line.
        stop_event: Ends the run when it is set.

    Returns:
        The pipeline, and the frames for its `count_frames`. The source is opened when the first frame is requested,
        and the caller must close the generator.
    """
    counter = create_counter(detector, config)
    if not is_live(source):
        frames = detect_in_video_file(Path(source), counter.detector, counter.score)
        return CountingPipeline(counter, stop_event), frames
    live_source = LiveVideoSource(source, config.wait, stop_event)
    frames = live_source.detect_frames(counter.detector, counter.score)
    return CountingPipeline(counter, stop_event, live_source.monitor), frames

"""Counting a video source in the background, for the page to show."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Self

from mmfruit.counting.counter import Counter, TrackedFruit
from mmfruit.counting.pipeline import CountingPipeline, create_pipeline
from mmfruit.counting.video_sources import DetectedFrame
from mmfruit.errors import InputError
from mmfruit.media.live_video import is_live
from mmfruit.media.video_io import Frame, read_frames
from mmfruit.serving.images import encode_preview
from mmfruit.serving.line_editor import LineEditor
from mmfruit.utils.logging import logger

# Seconds between a failure of the source and the next attempt.
_RETRY_DELAY = 1
# A file pauses when no page has asked for a frame for this many seconds.
_VIEWER_TIMEOUT = 2
# Seconds between checks for a viewer.
_POLL_INTERVAL = 0.05
# The longest that a file's frame is shown, in seconds.
_MAX_FRAME_INTERVAL = 1
# Seconds to wait for the thread at the end. FFmpeg cannot be interrupted while it connects.
_STOP_TIMEOUT = 2

# For each line, its name and its counts in the order of the classes.
type _Totals = list[dict[str, object]]


@dataclass(frozen=True)
class _Snapshot:
    """A frame, and the counter's state after it. `sequence` numbers the snapshots from 1, across restarts."""

    frame: Frame
    sequence: int
    pipeline: CountingPipeline
    description: dict[str, object]

    @cached_property
    def preview(self) -> str:
        return encode_preview(self.frame.image)


class LiveView:
    """Counts a source inside a `with` block, and keeps its latest frame. It writes and publishes no events.

    A file plays in a loop at its own speed, and only while it is watched. Changing the lines resets the totals.

    Args:
        source: A video file's path, a camera's number or device path, or a URL.
        line_editor: The lines, the other settings and the detector, which nothing else may run.
    """

    def __init__(self, source: str, line_editor: LineEditor) -> None:
        self.line_editor = line_editor
        self._source = source
        self._is_live = is_live(source)
        self._snapshot: _Snapshot | None = None
        self._error: str | None = None
        # The revision of the lines with which a file last played to its end, and the totals then.
        self._file_totals: tuple[int, _Totals] | None = None
        self._viewed_at = -inf
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_source, daemon=True)
        if not self._is_live:
            with closing(read_frames(Path(source))) as frames:
                next(frames, None)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join(_STOP_TIMEOUT if self._is_live else None)

    @property
    def source_name(self) -> str:
        """The source's name for clients. It has no part of a URL but the scheme, since any may hold a password."""
        if not self._is_live:
            return Path(self._source).name
        scheme, separator, _ = self._source.partition("://")
        return f"{scheme.upper()} stream" if separator else f"Camera {self._source}"

    @property
    def status(self) -> str:
        """One of "connecting", "playing" for a file, and the results of `CountingPipeline.get_state`."""
        if self._error:
            return "no_frames"
        if not (snapshot := self._snapshot):
            return "connecting"
        return snapshot.pipeline.get_state() if self._is_live else "playing"

    def describe(self, known_sequence: int = 0) -> dict[str, object]:
        """Return the state for the page, with the latest frame unless its sequence number is `known_sequence`."""
        self._viewed_at = time.monotonic()
        state = {"status": self.status, "error": self._error, **self.line_editor.describe()}
        if (file_totals := self._file_totals) and file_totals[0] == state["revision"]:
            state["file_totals"] = file_totals[1]
        if (snapshot := self._snapshot) and snapshot.sequence != known_sequence:
            state["frame"] = {"sequence": snapshot.sequence, "preview": snapshot.preview, **snapshot.description}
        return state

    def _run_source(self) -> None:
        while not self._stop_event.is_set():
            try:
                self._count_source()
            except Exception as error:
                # Another exception's message may hold the URL.
                cause = error.cause if isinstance(error, InputError) else f"failed with {type(error).__name__}"
                self._error = f"{self.source_name}: {cause}"
                logger.error("%s", self._error)
                self._stop_event.wait(_RETRY_DELAY)
            self._stop_event.wait(_POLL_INTERVAL)

    def _count_source(self) -> None:
        editor = self.line_editor
        pipeline, frames = create_pipeline(editor.detector, self._source, editor.config, self._stop_event)
        with closing(frames):
            shown_frames = frames if self._is_live else self._pace_frames(frames)
            pipeline.count_frames(
                self._apply_lines(pipeline, shown_frames), on_frame=lambda frame: self._store_snapshot(frame, pipeline)
            )

    def _pace_frames(self, frames: Iterable[DetectedFrame]) -> Iterator[DetectedFrame]:
        """Yield a file's `frames` at their times, and pause after each while there is no viewer."""
        due_time = time.monotonic()
        previous_seconds = 0.0
        for frame, detections in frames:
            interval = min(frame.seconds - previous_seconds, _MAX_FRAME_INTERVAL)
            previous_seconds = frame.seconds
            due_time = max(due_time + interval, time.monotonic())
            self._stop_event.wait(due_time - time.monotonic())
            yield frame, detections
            while time.monotonic() - self._viewed_at > _VIEWER_TIMEOUT:
                if self._stop_event.wait(_POLL_INTERVAL):
                    return

    def _apply_lines(self, pipeline: CountingPipeline, frames: Iterable[DetectedFrame]) -> Iterator[DetectedFrame]:
        """Yield `frames`, with a counter for the current lines in `pipeline`. A change ends a file, to replay it."""
        editor = self.line_editor
        revision = 0
        for frame, detections in frames:
            # The lines of a file are in pixels of its first frame. A camera's next run starts at its present size.
            if self._is_live or not revision:
                editor.fit_to_frame((detections.width, detections.height))
            layout = editor.layout
            if layout.revision != revision:
                if revision and not self._is_live:
                    return
                revision = layout.revision
                pipeline.counter = editor.create_counter(layout.lines)
            yield frame, detections
        if not self._is_live and not self._stop_event.is_set():
            self._file_totals = (revision, _describe_totals(pipeline.counter))

    def _store_snapshot(self, frame: Frame, pipeline: CountingPipeline) -> None:
        counter = pipeline.counter
        description: dict[str, object] = {
            "size": counter.frame_size,
            "number": frame.number,
            "dropped_frames": pipeline.dropped_frame_count,
            "tracks": [_describe_fruit(fruit, counter) for fruit in counter.visible_fruit],
            "totals": _describe_totals(counter),
        }
        sequence = self._snapshot.sequence + 1 if self._snapshot else 1
        self._snapshot = _Snapshot(frame, sequence, pipeline, description)
        self._error = None


def _describe_fruit(fruit: TrackedFruit, counter: Counter) -> dict[str, object]:
    grade, _ = counter.rule.select_grade(fruit.votes)
    box = [round(coordinate, 1) for coordinate in fruit.box]
    return {"id": fruit.id, "label": grade, "box": box, "is_counted": fruit.is_counted}


def _describe_totals(counter: Counter) -> _Totals:
    return [{"line": name, "counts": list(counts.values())} for name, counts in counter.counts_by_line.items()]

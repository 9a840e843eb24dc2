"""Warnings about a live source's faults, as they happen."""

from math import inf

import numpy as np

from mmfruit.media.video_io import Frame
from mmfruit.utils.logging import logger

# Only every n-th row and column is examined.
_SAMPLE_STRIDE = 8
# An image is black if this fraction of its samples is at most `_MAX_BLACK_VALUE`. The rest may be a clock overlay.
_MIN_BLACK_FRACTION = 0.99
# The brightest 8-bit value that counts as black.
_MAX_BLACK_VALUE = 20
# Seconds for which an image must be black or unchanged to be reported.
_MIN_FAULT_DURATION = 2
# Seconds between warnings about dropped frames.
_DROP_WARNING_INTERVAL = 10


class SourceMonitor:
    """Logs a black or frozen image, its recovery, and dropped frames.

    Args:
        source_name: The source's name in messages.
    """

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._previous_samples = np.zeros(0, np.uint8)
        self._fault: str | None = None
        self._fault_start_seconds = 0.0
        self._is_fault_reported = False
        self._frame_count = 0
        self._reported_drop_count = 0
        self._drop_warning_seconds = -inf

    @property
    def fault(self) -> str | None:
        """The reported fault, "black" or "frozen", until the image recovers. Otherwise None."""
        return self._fault if self._is_fault_reported else None

    def check_frame(self, frame: Frame) -> None:
        """Examine the next frame that is counted."""
        self._check_image(frame)
        self._frame_count += 1
        drop_count = frame.number + 1 - self._frame_count
        is_warning_due = frame.seconds - self._drop_warning_seconds >= _DROP_WARNING_INTERVAL
        if drop_count > self._reported_drop_count and is_warning_due:
            message = "%s: dropping frames at %.1f s (%d so far), as detection is slower than the source"
            logger.warning(message, self._source_name, frame.seconds, drop_count)
            self._reported_drop_count = drop_count
            self._drop_warning_seconds = frame.seconds

    def _check_image(self, frame: Frame) -> None:
        fault = self._detect_fault(frame.image[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE].copy())
        if fault != self._fault:
            if self._is_fault_reported:
                logger.warning("%s: the image is no longer %s at %.1f s", self._source_name, self._fault, frame.seconds)
            self._fault = fault
            self._fault_start_seconds = frame.seconds
            self._is_fault_reported = False
        elif fault and not self._is_fault_reported and frame.seconds - self._fault_start_seconds >= _MIN_FAULT_DURATION:
            logger.warning(
                "%s: the image has been %s since %.1f s", self._source_name, fault, self._fault_start_seconds
            )
            self._is_fault_reported = True

    def _detect_fault(self, samples: np.ndarray) -> str | None:
        # A working sensor's noise changes some pixels even when the belt is halted.
        is_frozen = np.array_equal(samples, self._previous_samples)
        self._previous_samples = samples
        if np.count_nonzero(samples <= _MAX_BLACK_VALUE) >= _MIN_BLACK_FRACTION * samples.size:
            return "black"
        return "frozen" if is_frozen else None

"""The counting lines that the page edits, and saving them."""

import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmfruit.counting.config import CountingConfig, apply_overrides, format_config, save_lines, validate_lines
from mmfruit.counting.counter import Counter
from mmfruit.counting.line import Line
from mmfruit.counting.pipeline import create_counter
from mmfruit.errors import InputError
from mmfruit.runtime.base_detector import Detector
from mmfruit.utils.output_guard import validate_output_file

# Each line costs time in every frame.
_MAX_LINE_COUNT = 32

# Each line's x0, y0, x1, y1 in pixels, by name.
type Lines = dict[str, list[float]]
# A width and a height in pixels.
type Size = tuple[int, int]


class LineLayout(NamedTuple):
    """The lines at one time.

    Args:
        lines: The lines, in pixels of `frame_size`.
        frame_size: The source's size, or None before its first frame.
        revision: Increases with each change.
        notice: Why the lines were changed, if the user did not change them.
    """

    lines: Lines
    frame_size: Size | None = None
    revision: int = 0
    notice: str | None = None


class LineEditor:
    """Holds lines that a counter accepts. Thread-safe.

    Args:
        detector: The detector of the counters.
        config: The counting settings, with the initial lines.
        config_path: The file that `save_config` writes, if any.
        overwrite: Allow writing that file even if it is read-only.

    Attributes:
        layout: The current lines. It is replaced, never modified.
    """

    def __init__(
        self, detector: Detector, config: CountingConfig, config_path: Path | None = None, overwrite: bool = False
    ) -> None:
        self.detector = detector
        # The lines of a source without any depend on its size, which is not known yet.
        self.config = apply_overrides(config, lines=config.lines or _create_default_lines(config, (2, 2)))
        self.config_path = config_path
        self.layout = LineLayout(config.lines)
        self._overwrite = overwrite
        self._saved_lines = config.lines
        self._lock = threading.Lock()
        # Settings that do not suit the detector fail here, at the start.
        self.create_counter(self.config.lines)

    def create_counter(self, lines: Lines) -> Counter:
        """Return a new counter for `lines`, with the other settings of the config."""
        return create_counter(self.detector, apply_overrides(self.config, lines=lines))

    def fit_to_frame(self, frame_size: Size) -> None:
        """Scale the lines to `frame_size`, drop those outside it, and add one across its center if none is left."""
        with self._lock:
            layout = self.layout
            if frame_size == layout.frame_size:
                return
            lines = layout.lines
            notices = []
            if layout.frame_size:
                scale_factors = np.tile(np.divide(frame_size, layout.frame_size), 2)
                lines = {name: np.multiply(line, scale_factors).round(1).tolist() for name, line in lines.items()}
                notices.append("The source changed its size, so the lines were scaled.")
            visible_lines = {}
            for name, endpoints in lines.items():
                try:
                    Line(endpoints, name).validate_inside_frame(*frame_size)
                    visible_lines[name] = endpoints
                except InputError as error:
                    notices.append(f"Left out {name!r}: {error}.")
            lines = visible_lines or _create_default_lines(self.config, frame_size)
            self.layout = LineLayout(lines, frame_size, layout.revision + 1, " ".join(notices) or None)

    def set_lines(self, lines: Lines) -> None:
        """Replace all lines by `lines`, which are untrusted. If `count` would reject them, raise `InputError`."""
        if not 1 <= len(lines) <= _MAX_LINE_COUNT:
            raise InputError("lines", f"expected 1 to {_MAX_LINE_COUNT}, got {len(lines)}")
        validate_lines(lines)
        with self._lock:
            frame_size = self._get_frame_size()
            for line in self.create_counter(lines).lines:
                line.validate_inside_frame(*frame_size)
            self.layout = LineLayout(lines, frame_size, self.layout.revision + 1)

    def save_config(self) -> str:
        """Write the lines to `config_path`, if there is one, keeping its other settings.

        Returns:
            The text of a config file with only the lines: other settings may hold passwords.
        """
        with self._lock:
            self._get_frame_size()
            lines = self.layout.lines
            if self.config_path:
                # `save_lines` refuses a file that is not a config.
                validate_output_file(self.config_path, lambda _: True, self._overwrite)
                try:
                    save_lines(self.config_path, lines)
                except OSError as error:
                    raise InputError(self.config_path, f"cannot be written: {error.strerror}") from None
            self._saved_lines = lines
        return format_config(lines)

    def describe(self) -> dict[str, object]:
        """Return the lines for the page. They are a list, since JavaScript reorders an object's numeric keys."""
        layout = self.layout
        return {
            "lines": [{"name": name, "endpoints": endpoints} for name, endpoints in layout.lines.items()],
            "frame_size": layout.frame_size,
            "revision": layout.revision,
            "notice": layout.notice,
            "is_saved": list(layout.lines.items()) == list(self._saved_lines.items()),
        }

    def _get_frame_size(self) -> Size:
        if not self.layout.frame_size:
            raise InputError("lines", "cannot be changed or saved until the source sends a frame")
        return self.layout.frame_size


def _create_default_lines(config: CountingConfig, frame_size: Size) -> Lines:
    width, height = frame_size
    if config.direction in {"up", "down"}:
        return {"1": [0, height // 2, width, height // 2]}
    return {"1": [width // 2, 0, width // 2, height]}

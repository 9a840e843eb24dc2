"""A fruit's diameter and velocity from its latest detections, and what a sorting machine derives from them."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from math import dist, hypot, inf
from statistics import median
from typing import NamedTuple

import numpy as np

from mmfruit.counting.line import Line
from mmfruit.errors import InputError

# The number of observations kept per fruit.
_MAX_OBSERVATIONS = 24
# The velocity is measured over the last this many fruit widths of a path, over which it changes little.
_VELOCITY_PATH_LENGTH = 2
# The same for the diameter.
_DIAMETER_PATH_LENGTH = 3
# Two observations show the perspective if they are this far apart, in fruit widths.
_MIN_BASELINE = 0.5
# The number of fruit from which the perspective is estimated.
_PERSPECTIVE_SAMPLE_COUNT = 64


class Observation(NamedTuple):
    """One detection of a fruit.

    Args:
        center: x and y in pixels.
        diameter: The mean of the box's width and height in pixels, or None if the frame's edge clips the box.
        seconds: The frame's time, if it is known.
    """

    center: Sequence[float]
    diameter: float | None
    seconds: float | None


class Trajectory:
    """The latest observations of one fruit, oldest first."""

    def __init__(self) -> None:
        self.observations: deque[Observation] = deque(maxlen=_MAX_OBSERVATIONS)

    def select_unclipped(self, width: float) -> list[Observation]:
        """Return the recent observations that have a diameter, or else all that have one. `width` is in pixels."""
        for observations in (self._select_recent(_DIAMETER_PATH_LENGTH * width), self.observations):
            if unclipped := [observation for observation in observations if observation.diameter]:
                return unclipped
        return []

    def measure_velocity(self, width: float) -> tuple[float, float] | None:
        """Return the recent velocity in pixels per second, or None if the frames' times are unknown."""
        observations = self._select_recent(_VELOCITY_PATH_LENGTH * width)
        first = observations[0]
        last = observations[-1]
        if first.seconds is None or last.seconds is None or last.seconds <= first.seconds:
            return None
        duration = last.seconds - first.seconds
        return (last.center[0] - first.center[0]) / duration, (last.center[1] - first.center[1]) / duration

    def _select_recent(self, path_length: float) -> list[Observation]:
        recent: deque[Observation] = deque()
        for observation in reversed(self.observations):
            recent.appendleft(observation)
            if dist(observation.center, recent[-1].center) >= path_length:
                break
        return list(recent)


class DiameterEstimator:
    """Measures diameters at a line's scale. Under perspective, fruit grows or shrinks in the image as it approaches.

    Args:
        line: The line.
    """

    def __init__(self, line: Line) -> None:
        self._line = line
        # Each fruit's relative growth per pixel of distance from the line. One fruit's is noisy, so zeros come first.
        self._growth_rates = deque([0.0, 0.0], maxlen=_PERSPECTIVE_SAMPLE_COUNT)

    def measure_diameter(self, trajectory: Trajectory, width: float) -> float | None:
        """Return the diameter in pixels of a fruit about `width` pixels wide, or None if it was always clipped."""
        if not (observations := trajectory.select_unclipped(width)):
            return None
        distances = self._line.compute_distances(np.array([observation.center for observation in observations]))
        diameters = np.array([observation.diameter for observation in observations])
        # Theil-Sen, since a box that is partly hidden or spans two fruit is an outlier.
        slopes = [
            (second[1] - first[1]) / (second[0] - first[0])
            for first, second in combinations(np.column_stack([distances, diameters]).tolist(), 2)
            if abs(second[0] - first[0]) > _MIN_BASELINE * width
        ]
        if slopes:
            self._growth_rates.append(median(slopes) / median(diameters.tolist()))
        return median((diameters * np.exp(-median(self._growth_rates) * distances)).tolist())


@dataclass(frozen=True)
class Calibration:
    """The dimensions of a sorting line.

    Args:
        pixels_per_mm: The image's scale at the counting line. Without it, lengths are in pixels.
        size_bands: The ascending diameters in mm at which each next size band starts.
        ejector_distance_mm: The distance from the counting line to the ejector.
    """

    pixels_per_mm: float | None = None
    size_bands: Sequence[float] = ()
    ejector_distance_mm: float | None = None

    def __post_init__(self) -> None:
        for name in ("pixels_per_mm", "ejector_distance_mm"):
            if (value := getattr(self, name)) is not None and not 0 < value < inf:
                raise InputError(name, f"expected a positive number, got {value}")
        if not all(lower < upper for lower, upper in pairwise([0, *self.size_bands, inf])):
            raise InputError("size_bands", f"expected ascending positive diameters, got {list(self.size_bands)}")
        if self.pixels_per_mm is None and (len(self.size_bands) or self.ejector_distance_mm):
            name = "ejector_distance_mm" if self.ejector_distance_mm else "size_bands"
            raise InputError(name, "is in mm, so it needs pixels_per_mm (--pixels-per-mm)")

    @property
    def unit(self) -> str:
        """The unit of `convert_length`: "mm" or "px"."""
        return "mm" if self.pixels_per_mm else "px"

    def convert_length(self, pixels: float) -> float:
        """Return a length of `pixels` in `unit`."""
        return pixels / (self.pixels_per_mm or 1)

    def get_size_band(self, diameter_mm: float | None) -> int | None:
        """Return the index of the size band, 0 below the first boundary, or None without bands or a diameter."""
        return bisect_right(self.size_bands, diameter_mm) if len(self.size_bands) and diameter_mm else None

    def compute_ejector_delay(self, velocity: tuple[float, float] | None, traveled_mm: float) -> float | None:
        """Return the seconds until fruit `traveled_mm` past the line reaches the ejector, at `velocity` in mm/s."""
        if self.ejector_distance_mm is None or velocity is None or not any(velocity):
            return None
        return (self.ejector_distance_mm - traveled_mm) / hypot(*velocity)

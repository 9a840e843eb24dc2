"""Where on the belt the latest fruit crossed a line, so that one is recognized after its track has ended."""

import numpy as np

from mmfruit.counting.line import Line

# The number of crossings that are kept.
_CAPACITY = 1024
# The number of segments of the line, each with its own odometer, since lanes may move differently.
_SEGMENT_COUNT = 32
# Two crossings within this distance on the belt are of one fruit, in fruit widths.
_SAME_FRUIT_RADIUS = 0.5
# The same along the line for fruit that returns, since the camera may have moved meanwhile.
_RETURN_RADIUS = 0.75
# The odometers' error, as a fraction of the distance that the belt moves.
_ODOMETER_ERROR = 0.15
# The same while no fruit is in view, when the belt may as well run the other way.
_UNOBSERVED_ODOMETER_ERROR = 2
# The distance from the line that counts as much as a unit of distance along it, in weighing a track's velocity.
_NORMAL_DISTANCE_SCALE = 4

_CROSSING_DTYPE = np.dtype(
    [("offset", float), ("segment", int), ("travel", float), ("drift", float), ("side", int), ("frame", int)]
)


class CrossingHistory:
    """The latest crossings of one line. A crossing's position on the belt is its offset and its odometer reading.

    Args:
        line: The line.
    """

    def __init__(self, line: Line) -> None:
        self._line = line
        self._segment_offsets = (np.arange(_SEGMENT_COUNT) + 0.5) * line.length / _SEGMENT_COUNT
        # By segment, in pixels: the belt's speed through the line, its signed travel, and the possible error of that.
        self._speeds = np.zeros(_SEGMENT_COUNT)
        self._travels = np.zeros(_SEGMENT_COUNT)
        self._drifts = np.zeros(_SEGMENT_COUNT)
        self._crossings = np.zeros(_CAPACITY, _CROSSING_DTYPE)
        self._crossings["offset"] = np.inf
        self._next_index = 0

    def advance_odometers(self, tracks: np.ndarray, elapsed_frames: int) -> None:
        """Move each odometer at the speed of the nearest of the detected `tracks`, or at its last without any."""
        if len(tracks):
            along = self._segment_offsets[:, None] - self._line.compute_offsets(tracks["center"])
            across = self._line.compute_distances(tracks["center"]) / _NORMAL_DISTANCE_SCALE
            nearest_tracks = (np.square(along) + np.square(across)).argmin(1)
            self._speeds = tracks["velocity"][nearest_tracks] @ self._line.normal
        self._travels += elapsed_frames * self._speeds
        relative_error = _ODOMETER_ERROR if len(tracks) else _UNOBSERVED_ODOMETER_ERROR
        self._drifts += relative_error * elapsed_frames * np.abs(self._speeds)

    def record_crossing(
        self, offset: float, distance: float, width: float, frame: int, previous_frame: int, add_if_new: bool
    ) -> bool:
        """Record a track's crossing.

        Args:
            offset: Where it crossed, in pixels along the line.
            distance: Its signed distance from the line now, in pixels.
            width: The fruit's width in pixels.
            frame: The current frame's number.
            previous_frame: The number of the last earlier frame in which the track was detected.
            add_if_new: Whether to record a new fruit. A known one is always updated.

        Returns:
            Whether the fruit is new. It is not if a belt in reverse has brought it back, or if it crossed as another
            track while this one was lost.
        """
        crossings = self._crossings
        side = 1 if distance > 0 else -1
        radius = _SAME_FRUIT_RADIUS * width
        offset_errors = np.abs(crossings["offset"] - offset)
        travel_errors = np.abs(self._travels[crossings["segment"]] - distance - crossings["travel"])
        drifts = self._drifts[crossings["segment"]] - crossings["drift"]
        is_return = crossings["side"] != side
        is_duplicate = (crossings["frame"] > previous_frame) & (crossings["frame"] < frame)
        offset_radii = np.where(is_return, _RETURN_RADIUS * width, radius)
        errors = np.hypot(offset_errors / offset_radii, travel_errors / (radius + drifts))
        errors[~(is_return | is_duplicate)] = np.inf

        index = int(errors.argmin())
        is_new = bool(errors[index] >= 1)
        if is_new and not add_if_new:
            return True
        if is_new:
            index = self._next_index
            self._next_index = (index + 1) % _CAPACITY
        segment = int(np.abs(self._segment_offsets - offset).argmin())
        crossings[index] = (offset, segment, self._travels[segment] - distance, self._drifts[segment], side, frame)
        return is_new

"""Deciding when a track has crossed a line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mmfruit.counting.crossing_history import CrossingHistory
from mmfruit.counting.line import Line
from mmfruit.errors import InputError

# A smaller move, or a smaller distance from a line, may be the box's jitter. In fruit widths.
JITTER = 0.1
# A crossing waits this far past the line for its score to suffice, in fruit widths. Given longer, the score of a
# shadow that hovers at the threshold would reach it by chance.
_MAX_DEFERRAL_DISTANCE = 1


@dataclass(slots=True)
class _TrackState:
    # -1 or 1, or 0 until the track has been clear of the line.
    side: int
    # Where it was last clear of the line.
    anchor: np.ndarray
    has_crossed: bool = False
    # Its latest detection was beyond the line, against its predicted motion.
    is_pending: bool = False
    # Its score was too low when it crossed.
    is_deferred: bool = False


class Gate:
    """A line, and the state of each track relative to it.

    Args:
        line: The line.
        direction: One of `line.directions` to count only crossings in that direction, or None.
    """

    def __init__(self, line: Line, direction: str | None) -> None:
        if direction is not None and direction not in line.directions.values():
            expected = " or ".join(line.directions.values())
            raise InputError("direction", f"expected {expected} for {line.description}, got {direction!r}")
        self.line = line
        self.history = CrossingHistory(line)
        self._direction = direction
        self._states: dict[int, _TrackState] = {}

    def find_crossings(self, tracks: np.ndarray, may_count: Sequence[bool], frame: int) -> list[tuple[int, int]]:
        """Find the fruit that has just crossed the line for the first time.

        Args:
            tracks: Confirmed rows of `BeltTracker.tracks`.
            may_count: For each, whether its score suffices. Otherwise its crossing is deferred, for a short distance.
            frame: The current frame's number.

        Returns:
            For each crossing, its index in `tracks` and the side on which it ends.
        """
        centers = tracks["center"]
        sides = self._compute_sides(centers, tracks["width"]).tolist()
        crossings = []
        for index, (key, side) in enumerate(zip(tracks["key"].tolist(), sides, strict=True)):
            state = self._states.get(key) or self._create_state(tracks[index])
            was_pending = state.is_pending
            state.is_pending = False
            if not side:
                continue
            if state.side == -side:
                # The box that comes and goes between two touching fruit has a low mean score.
                if not state.has_crossed and not may_count[index]:
                    state.is_deferred = True
                    continue
                if state.is_deferred and self._is_past_deferral_distance(tracks[index]):
                    continue
                # A box can hop over the line for one frame, so an unpredicted crossing needs a second frame.
                is_predicted = side * self.line.compute_distances(tracks["predicted_center"][index]) > 0
                if not is_predicted and not was_pending:
                    state.is_pending = True
                    continue
                if self._record_crossing(state, tracks[index], side, frame):
                    crossings.append((index, side))
            state.is_deferred = False
            state.side = side
            state.anchor = centers[index]
        return crossings

    def remove_ended_tracks(self, live_keys: Collection[int]) -> None:
        """Forget every track whose key is not in `live_keys`."""
        self._states = {key: state for key, state in self._states.items() if key in live_keys}

    def _compute_sides(self, points: np.ndarray, widths: np.ndarray) -> np.ndarray:
        distances = self.line.compute_distances(points)
        return np.sign(distances).astype(int) * (np.abs(distances) > JITTER * widths)

    def _is_past_deferral_distance(self, track: np.void) -> bool:
        return abs(self.line.compute_distances(track["center"])) > _MAX_DEFERRAL_DISTANCE * track["width"]

    def _create_state(self, track: np.void) -> _TrackState:
        # From its origin, since it may have crossed before it was confirmed.
        state = _TrackState(int(self._compute_sides(track["origin"], track["width"])), track["origin"])
        self._states[int(track["key"])] = state
        return state

    def _record_crossing(self, state: _TrackState, track: np.void, side: int, frame: int) -> bool:
        """Return whether the track's move to `side` counts."""
        offset = self.line.find_crossing_offset(state.anchor, track["center"])
        if offset is None:
            return False
        is_eligible = self._direction in {None, self.line.directions[side]}
        distance = float(self.line.compute_distances(track["center"]))
        previous_frame = frame - track["detection_gap"]
        is_new = self.history.record_crossing(offset, distance, track["width"], frame, previous_frame, is_eligible)
        is_counted = is_new and is_eligible and not state.has_crossed
        state.has_crossed |= is_eligible or not is_new
        return is_counted

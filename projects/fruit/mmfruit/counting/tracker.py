"""A tracker for fruit on a belt: constant velocity, corrected by the neighbors' motion, and greedy matching."""

import numpy as np

from mmfruit.counting.motion_estimation import (
    Objects,
    compute_proximities,
    compute_squared_distances,
    compute_velocity_similarities,
    estimate_shifts,
)
from mmfruit.structures.box_ops import compute_areas, compute_centers
from mmfruit.structures.detections import Detections

# The number of frames for which a confirmed track may go undetected.
MAX_LOST_FRAMES = 15
# The `detection_index` of a track that has no detection in the latest frame.
UNMATCHED = -1
# A detection matches a track within this distance of its predicted position, in fruit widths.
_MATCH_RADIUS = 0.6
# Their widths may differ by at most this log ratio.
_MAX_LOG_WIDTH_RATIO = 0.6
# Added to the cost of matching a low-score detection, or a lost or unconfirmed track, in fruit widths.
_MATCH_PENALTY = 0.15
# The fraction of a track's own position error that corrects its velocity. It is higher for a young track.
_MIN_VELOCITY_GAIN = 0.4
# A new track takes its velocity from about this far along the belt, in fruit widths. Perspective changes it further on.
_INHERITANCE_RADIUS = 3
# The evidence that confirms a track. A detection adds 1.
_MIN_EVIDENCE = 3
# The same while the detector gives false positives, of which three sometimes line up.
_MIN_EVIDENCE_IN_CLUTTER = 4
# The evidence that an unconfirmed track loses in a frame without a detection. It ends below 1.
_MISS_PENALTY = 0.5
# There is clutter while more than this many tracks per frame end unconfirmed.
_MAX_CLUTTER_RATE = 0.1
# The weight of the latest frame in the running mean of that rate.
_CLUTTER_SMOOTHING = 0.05
# An unconfirmed track's weight in motion estimation. Alone, it stays below `_MIN_SUPPORT`.
_UNCONFIRMED_WEIGHT = 0.35
# The support that a change of velocity needs. A single confirmed track reaches it up to 1.7 widths per frame.
_MIN_SUPPORT = 0.6
# The same in clutter, where a single track would follow a false positive.
_MIN_SUPPORT_IN_CLUTTER = 0.8
# The support that the first velocity of a track without neighbors needs.
_MIN_INITIAL_SUPPORT = 0.2
# The number of frames for which fruit may go undetected after it has entered the frame.
_ENTRY_FRAMES = 2
# A box within this many pixels of the frame's edge is clipped by it.
_EDGE_MARGIN = 4

# One row per track. Lengths are in pixels and times in frames.
_TRACK_DTYPE = np.dtype(
    [
        ("key", int),
        ("center", float, 2),
        ("velocity", float, 2),
        # Its position in the latest frame, as predicted by its velocity alone.
        ("predicted_center", float, 2),
        # Where it was first detected, or where it entered the frame if that was just before.
        ("origin", float, 2),
        ("width", float),
        ("class_id", int),
        ("detection_index", int),
        ("detection_count", int),
        ("lost_count", int),
        # The number of frames since the last detection before the latest frame.
        ("detection_gap", int),
        # It was already in view in the first frame.
        ("is_initial", bool),
        ("evidence", float),
        ("is_confirmed", bool),
    ],
    align=True,
)


def is_unclipped(boxes: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return which of the (..., 4) `boxes` touch no edge of a frame of `frame_size`, a width and a height."""
    return ~np.logical_or(*_find_clipped_edges(boxes, frame_size)).any(-1)


class BeltTracker:
    """Follows fruit from frame to frame. `tracks` is a structured array with one row per track.

    Args:
        across: A (2,) unit vector across the belt, along which its lanes lie side by side.
        score_threshold: A detection below this only continues a track that has two detections.
    """

    def __init__(self, across: np.ndarray, score_threshold: float) -> None:
        self.tracks = np.zeros(0, _TRACK_DTYPE)
        self._across = across
        self._score_threshold = score_threshold
        self._next_key = 0
        self._clutter_rate = 0.0
        self._aspect_ratio = 1.0
        self._frame_size = (0, 0)
        self._update_count = 0

    def update_tracks(self, detections: Detections, elapsed_frames: int) -> None:
        """Move the tracks on by `elapsed_frames`, match them to `detections`, and end and start tracks."""
        self._frame_size = (detections.width, detections.height)
        boxes = self._restore_clipped_boxes(detections.boxes.astype(float))
        objects = Objects(compute_centers(boxes), np.sqrt(compute_areas(boxes)), detections.class_ids)
        is_high_score = detections.scores >= self._score_threshold
        tracks = self.tracks
        previous_centers = tracks["center"].copy()

        self._predict_centers(objects.select_rows(is_high_score), elapsed_frames)
        tracks["detection_index"] = _match_greedily(tracks, objects, is_high_score)
        self._match_new_tracks(previous_centers, objects, is_high_score, elapsed_frames)
        self._apply_matches(objects, elapsed_frames)
        self._end_tracks()
        self._start_tracks(objects, self._find_unmatched_detections(is_high_score))
        self._update_count += 1

    def is_leaving_frame(self, tracks: np.ndarray) -> np.ndarray:
        """Return which of `tracks` have their leading edge outside the frame."""
        return ~self._is_within_frame(tracks["center"] + _compute_headings(tracks) * tracks["width"][:, None] / 2)

    def _is_within_frame(self, points: np.ndarray, margins: np.ndarray | float = 0) -> np.ndarray:
        return ((points >= -margins) & (points <= np.add(self._frame_size, margins))).all(1)

    @property
    def _has_clutter(self) -> bool:
        return self._clutter_rate > _MAX_CLUTTER_RATE

    def _restore_clipped_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Extend boxes beyond the frame's edge to the usual aspect ratio: a clipped box's center moves too slowly."""
        is_start_clipped, is_end_clipped = _find_clipped_edges(boxes, self._frame_size)
        sizes = boxes[:, 2:] - boxes[:, :2]
        unclipped_sizes = sizes[is_unclipped(boxes, self._frame_size)]
        if len(unclipped_sizes):
            total_width, total_height = unclipped_sizes.sum(0)
            self._aspect_ratio = total_width / total_height
        clipped_lengths = np.maximum(0, sizes[:, ::-1] * [self._aspect_ratio, 1 / self._aspect_ratio] - sizes)
        starts = boxes[:, :2] - clipped_lengths * (is_start_clipped & ~is_end_clipped)
        ends = boxes[:, 2:] + clipped_lengths * (is_end_clipped & ~is_start_clipped)
        return np.hstack([starts, ends])

    def _predict_centers(self, detections: Objects, elapsed_frames: int) -> None:
        tracks = self.tracks
        tracks["center"] += elapsed_frames * tracks["velocity"]
        tracks["predicted_center"] = tracks["center"]
        vote_weights = np.where(tracks["is_confirmed"], 1, _UNCONFIRMED_WEIGHT)
        vote_weights *= self._is_within_frame(tracks["center"])
        min_support = _MIN_SUPPORT_IN_CLUTTER if self._has_clutter else _MIN_SUPPORT
        shifts = estimate_shifts(
            _to_objects(tracks), tracks["velocity"], vote_weights, detections, self._across, elapsed_frames, min_support
        )
        tracks["center"] += shifts
        tracks["velocity"] += shifts / elapsed_frames

    def _match_new_tracks(
        self, previous_centers: np.ndarray, objects: Objects, is_high_score: np.ndarray, elapsed_frames: int
    ) -> None:
        """Search again, from a standstill, for tracks of one detection that do not move as their neighbors do."""
        is_candidate = (self.tracks["detection_count"] == 1) & (self.tracks["detection_index"] == UNMATCHED)
        detection_indices = self._find_unmatched_detections(is_high_score)
        if not is_candidate.any() or not len(detection_indices):
            return
        detections = objects.select_rows(detection_indices)
        tracks = self.tracks[is_candidate]
        tracks["center"] = previous_centers[is_candidate]
        tracks["predicted_center"] = tracks["center"]
        shifts = estimate_shifts(
            _to_objects(tracks),
            np.zeros((len(tracks), 2)),
            np.ones(len(tracks)),
            detections,
            self._across,
            elapsed_frames,
            _MIN_INITIAL_SUPPORT,
        )
        tracks["center"] += shifts
        tracks["velocity"] = shifts / elapsed_frames
        matches = _match_greedily(tracks, detections, is_high_score[detection_indices])
        tracks["detection_index"] = np.where(matches == UNMATCHED, UNMATCHED, detection_indices[matches])
        self.tracks[is_candidate] = tracks

    def _find_unmatched_detections(self, is_high_score: np.ndarray) -> np.ndarray:
        matches = self.tracks["detection_index"]
        is_unmatched = is_high_score.copy()
        is_unmatched[matches[matches != UNMATCHED]] = False
        return np.flatnonzero(is_unmatched)

    def _apply_matches(self, objects: Objects, elapsed_frames: int) -> None:
        tracks = self.tracks
        is_matched = tracks["detection_index"] != UNMATCHED
        matches = objects.select_rows(tracks["detection_index"][is_matched])
        residuals = matches.centers - tracks["center"][is_matched]
        frames_since_detection = elapsed_frames * (tracks["lost_count"][is_matched, None] + 1)
        gains = np.maximum(_MIN_VELOCITY_GAIN, 1 / tracks["detection_count"][is_matched, None])
        tracks["velocity"][is_matched] += gains * residuals / frames_since_detection
        tracks["center"][is_matched] = matches.centers
        tracks["width"][is_matched] = matches.widths
        tracks["class_id"][is_matched] = matches.class_ids
        tracks["detection_count"] += is_matched
        tracks["detection_gap"] = np.where(tracks["lost_count"], tracks["detection_gap"], 0) + elapsed_frames
        tracks["lost_count"] = np.where(is_matched, 0, tracks["lost_count"] + 1)
        tracks["evidence"] += np.where(is_matched, 1, -_MISS_PENALTY)
        min_evidence = _MIN_EVIDENCE_IN_CLUTTER if self._has_clutter else _MIN_EVIDENCE
        self._confirm_tracks(np.flatnonzero(~tracks["is_confirmed"] & (tracks["evidence"] >= min_evidence)))

    def _confirm_tracks(self, indices: np.ndarray) -> None:
        """Confirm tracks, and trace those that have just entered back to the edge, where no detector sees fruit."""
        if not len(indices):
            return
        tracks = self.tracks[indices]
        undetected_paths = _compute_headings(tracks) * tracks["width"][:, None] + _ENTRY_FRAMES * tracks["velocity"]
        entry_points = tracks["origin"] - undetected_paths
        has_entered = ~self._is_within_frame(entry_points) & ~tracks["is_initial"]
        self.tracks["origin"][indices[has_entered]] = entry_points[has_entered]
        self.tracks["is_confirmed"][indices] = True

    def _end_tracks(self) -> None:
        tracks = self.tracks
        is_spurious = ~tracks["is_confirmed"] & (tracks["evidence"] < 1)
        self._clutter_rate += _CLUTTER_SMOOTHING * (is_spurious.sum() - self._clutter_rate)
        # A track outlasts its exit by a frame, in which it may cross a line at the frame's edge.
        has_left = (tracks["lost_count"] > 1) & ~self._is_within_frame(tracks["center"], tracks["width"][:, None])
        self.tracks = tracks[~(is_spurious | has_left | (tracks["lost_count"] > MAX_LOST_FRAMES))]

    def _start_tracks(self, objects: Objects, detection_indices: np.ndarray) -> None:
        if not len(detection_indices):
            return
        detections = objects.select_rows(detection_indices)
        tracks = np.zeros(len(detection_indices), _TRACK_DTYPE)
        tracks["key"] = self._next_key + np.arange(len(tracks))
        tracks["center"] = detections.centers
        tracks["predicted_center"] = detections.centers
        tracks["origin"] = detections.centers
        tracks["is_initial"] = self._update_count == 0
        tracks["velocity"] = self._estimate_lane_velocities(detections)
        tracks["width"] = detections.widths
        tracks["class_id"] = detections.class_ids
        tracks["detection_index"] = detection_indices
        tracks["detection_count"] = 1
        tracks["evidence"] = 1
        self._next_key += len(tracks)
        self.tracks = np.concatenate([self.tracks, tracks], dtype=_TRACK_DTYPE)

    def _estimate_lane_velocities(self, detections: Objects) -> np.ndarray:
        """Return the (N, 2) velocities that prevail among the confirmed tracks near each of the N `detections`."""
        neighbors = self.tracks[self.tracks["is_confirmed"]]
        if not len(neighbors):
            return np.zeros_like(detections.centers)
        velocities = neighbors["velocity"]
        proximities = compute_proximities(detections, _to_objects(neighbors), self._across, _INHERITANCE_RADIUS) + 1e-9
        proximities /= 1 + neighbors["lost_count"]
        similarities = compute_velocity_similarities(velocities, velocities, float(neighbors["width"].mean()))
        # The mode, since the mean of two opposite lanes is a standstill.
        typical_neighbors = (proximities @ similarities).argmax(1)
        weights = proximities * similarities[typical_neighbors]
        return weights @ velocities / weights.sum(1, keepdims=True)


def _to_objects(tracks: np.ndarray) -> Objects:
    return Objects(tracks["center"], tracks["width"], tracks["class_id"])


def _find_clipped_edges(boxes: np.ndarray, frame_size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return (..., 2) masks of the boxes' left and top edges, and of their right and bottom edges."""
    return boxes[..., :2] <= _EDGE_MARGIN, boxes[..., 2:] >= np.subtract(frame_size, _EDGE_MARGIN)


def _compute_headings(tracks: np.ndarray) -> np.ndarray:
    """Return (N, 2) unit vectors along the tracks' velocities, zero for a stationary track."""
    return tracks["velocity"] / np.maximum(np.linalg.norm(tracks["velocity"], axis=1, keepdims=True), 1e-9)


def _match_greedily(tracks: np.ndarray, detections: Objects, is_high_score: np.ndarray) -> np.ndarray:
    """Return each track's detection index, or `UNMATCHED`. The pairs of lowest cost are matched first."""
    distances = np.sqrt(compute_squared_distances(tracks["center"], detections.centers)) / tracks["width"][:, None]
    track_indices, detection_indices = np.nonzero(distances < _MATCH_RADIUS)
    log_width_ratios = np.abs(np.log(tracks["width"][track_indices] / detections.widths[detection_indices]))
    is_low_score = ~is_high_score[detection_indices]
    is_unreliable = (~tracks["is_confirmed"] | (tracks["lost_count"] > 0))[track_indices]
    costs = distances[track_indices, detection_indices] + log_width_ratios
    costs += _MATCH_PENALTY * is_low_score + _MATCH_PENALTY * is_unreliable
    is_new = tracks["detection_count"][track_indices] == 1
    valid_pairs = np.flatnonzero((log_width_ratios < _MAX_LOG_WIDTH_RATIO) & ~(is_new & is_low_score))
    order = valid_pairs[np.argsort(costs[valid_pairs])]

    matches = [UNMATCHED] * len(tracks)
    matched_detections = set()
    for track_index, detection_index in zip(
        track_indices[order].tolist(), detection_indices[order].tolist(), strict=True
    ):
        if matches[track_index] == UNMATCHED and detection_index not in matched_detections:
            matches[track_index] = detection_index
            matched_detections.add(detection_index)
    return np.array(matches, int)

"""The motion that neighboring fruit have in common, from the shifts on which their boxes agree.

Fruit on a belt looks alike and may move further in a frame than its spacing, so the nearest box is often the wrong one.
The pattern that neighbors form identifies the shift. Each track weighs its own neighbors, so lanes may differ.
"""

from typing import NamedTuple

import numpy as np

# The largest change of velocity in one frame, in fruit widths: a reversal at full speed.
_MAX_VELOCITY_CHANGE = 3.2
# Two shifts agree if they differ by less than this, in fruit widths.
_AGREEMENT_RADIUS = 0.3
# The standard deviation of the log ratio of one fruit's widths in two frames.
_LOG_WIDTH_STD = 0.15
# The similarity of two boxes of equal size and different classes.
_CLASS_MISMATCH_SIMILARITY = 0.6
# The cost of a shift per fruit width. Evenly spaced fruit fits several shifts, and the smallest then wins.
_SHIFT_COST = 0.3
# The distance across the belt at which a neighbor's affinity falls to 1/e, in fruit widths.
_LANE_RADIUS = 1.5
# The same along the belt, where only perspective changes the motion.
_TRAVEL_RADIUS = 8.0
# The same for the difference of velocities, in fruit widths per frame.
_VELOCITY_RADIUS = 0.5
# The affinity of any two tracks, since a camera's shake moves them all.
_MIN_AFFINITY = 0.05
# The number of tracks that vote on the shifts. This bounds the time in crowded frames.
_MAX_VOTERS = 64
# The number of voters whose candidate shifts are put to the vote.
_MAX_PROPOSERS = 12


class Objects(NamedTuple):
    """N tracks or detections, as far as matching needs them.

    Args:
        centers: (N, 2) in pixels.
        widths: (N,) square roots of the boxes' areas, in pixels.
        class_ids: (N,) indices of classes.
    """

    centers: np.ndarray
    widths: np.ndarray
    class_ids: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Objects:
        """Return the objects that a mask or an array of indices selects."""
        return Objects(self.centers[indices], self.widths[indices], self.class_ids[indices])


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) squared distances between (N, 2) and (M, 2) points."""
    return np.square(first[:, None, 0] - second[:, 0]) + np.square(first[:, None, 1] - second[:, 1])


def compute_proximities(tracks: Objects, neighbors: Objects, across: np.ndarray, travel_radius: float) -> np.ndarray:
    """Return (N, M) weights in [0, 1], high for a neighbor nearby in the same lane.

    Args:
        tracks: N tracks.
        neighbors: M tracks.
        across: A (2,) unit vector across the belt.
        travel_radius: The distance along the belt at which the weight falls to 1/e, in fruit widths.
    """
    to_belt_axes = np.column_stack([across / _LANE_RADIUS, across[::-1] * [1, -1] / travel_radius])
    squared_distances = compute_squared_distances(tracks.centers @ to_belt_axes, neighbors.centers @ to_belt_axes)
    return np.exp(-squared_distances / np.square(tracks.widths[:, None]))


def compute_velocity_similarities(velocities: np.ndarray, other_velocities: np.ndarray, width: float) -> np.ndarray:
    """Return (N, M) weights in [0, 1] for (N, 2) and (M, 2) velocities of fruit that is `width` pixels wide."""
    return np.exp(-compute_squared_distances(velocities, other_velocities) / (_VELOCITY_RADIUS * width) ** 2)


def estimate_shifts(
    tracks: Objects,
    velocities: np.ndarray,
    vote_weights: np.ndarray,
    detections: Objects,
    across: np.ndarray,
    elapsed_frames: int,
    min_support: float,
) -> np.ndarray:
    """Estimate how far each track is from its predicted position.

    Args:
        tracks: N tracks, at their predicted positions.
        velocities: Their (N, 2) velocities in pixels per frame.
        vote_weights: Their (N,) weights as voters. A track of weight 0 only follows its neighbors.
        detections: The frame's reliable detections.
        across: A (2,) unit vector across the belt.
        elapsed_frames: The number of frames that the prediction spans.
        min_support: The support below which a shift is rejected. One voter that fits exactly gives its weight.

    Returns:
        (N, 2) shifts in pixels, zero for a track whose neighbors support none.
    """
    voter_indices = np.flatnonzero(vote_weights)
    voter_indices = voter_indices[_sample_evenly(len(voter_indices), _MAX_VOTERS)]
    voters = tracks.select_rows(voter_indices)

    # P pairs of a voter and a detection within its range.
    squared_ranges = np.square(_MAX_VELOCITY_CHANGE * elapsed_frames * voters.widths[:, None])
    pair_voters, pair_detections = np.nonzero(
        compute_squared_distances(voters.centers, detections.centers) < squared_ranges
    )
    if not len(pair_voters):
        return np.zeros_like(tracks.centers)
    width = float(voters.widths.mean())
    pair_shifts = (detections.centers[pair_detections] - voters.centers[pair_voters]) / width
    pair_weights = _compute_similarities(voters.select_rows(pair_voters), detections.select_rows(pair_detections))
    pair_weights *= vote_weights[voter_indices][pair_voters]

    # H hypotheses, and the (H, P) support that each pair gives them.
    paired_voters = np.unique(pair_voters)
    paired_voters = paired_voters[np.argsort(voters.centers[paired_voters] @ across)]
    is_proposer = np.zeros(len(voter_indices), bool)
    is_proposer[paired_voters[_sample_evenly(len(paired_voters), _MAX_PROPOSERS)]] = True
    hypotheses = pair_shifts[is_proposer[pair_voters]]
    agreements = np.maximum(0, 1 - compute_squared_distances(hypotheses, pair_shifts) / _AGREEMENT_RADIUS**2)
    pair_supports = agreements * pair_weights

    # Each of the N tracks takes the hypothesis that its neighbors support most.
    affinities = compute_proximities(tracks, voters, across, _TRAVEL_RADIUS)
    affinities *= compute_velocity_similarities(velocities, velocities[voter_indices], width)
    pair_affinities = np.maximum(affinities, _MIN_AFFINITY)[:, pair_voters]
    priors = np.exp(-_SHIFT_COST * np.linalg.norm(hypotheses, axis=1) / elapsed_frames)
    # Not `@`: BLAS would start threads for this small product, which compete with the detector's.
    supports = np.einsum("np,hp->nh", pair_affinities, pair_supports) * priors
    best_hypotheses = supports.argmax(1)

    weights = pair_affinities * pair_supports[best_hypotheses]
    shifts = weights @ pair_shifts / np.maximum(weights.sum(1, keepdims=True), 1e-9)
    return width * shifts * (supports.max(1, keepdims=True) >= min_support)


def _sample_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`."""
    sample_count = min(count, max_count)
    return np.arange(sample_count) * count // max(1, sample_count)


def _compute_similarities(first: Objects, second: Objects) -> np.ndarray:
    size_similarities = np.exp(-0.5 * np.square(np.log(first.widths / second.widths) / _LOG_WIDTH_STD))
    return size_similarities * np.where(first.class_ids == second.class_ids, 1, _CLASS_MISMATCH_SIMILARITY)

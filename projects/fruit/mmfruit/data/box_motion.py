"""The common motion of the annotated boxes between two frames. Coordinates are fractions of the image's size."""

from typing import NamedTuple, Self

import numpy as np

from mmfruit.structures.annotations import ImageRecord

# Only this many of a frame's largest boxes are matched, which bounds the time.
_MAX_BOXES = 32
# At most this many pairs of boxes are tried as the shift.
_MAX_HYPOTHESES = 48
# With a larger shift, so little of the frames overlaps that unrelated boxes match.
_MAX_SHIFT = 0.55
# One object's width and height change by at most this log ratio between frames.
_MAX_LOG_SIZE_RATIO = 0.25
# Its center deviates from the common shift by at most this fraction of its size.
_MAX_CENTER_ERROR = 0.35
# Of the boxes that a shift leaves in view, at least this fraction must match.
_MIN_MATCHED_FRACTION = 0.6
# Boxes that shift by at most this fraction of their size are stationary.
_MAX_STATIONARY_SHIFT = 0.1


class FrameBoxes(NamedTuple):
    """A frame's largest boxes: `centers` (B, 2), `sizes` (B, 2) and `labels` (B,)."""

    centers: np.ndarray
    sizes: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_record(cls, record: ImageRecord) -> Self:
        """Normalize the boxes of `record`."""
        corners = record.get_xyxy().reshape(-1, 2, 2) / (record.width, record.height)
        sizes = (corners[:, 1] - corners[:, 0]).clip(1e-6)
        indices = np.argsort(-sizes.prod(1), kind="stable")[:_MAX_BOXES]
        labels = np.array([box.label for box in record.boxes], str)
        return cls(corners.mean(1)[indices], sizes[indices], labels[indices])


class BoxMotion(NamedTuple):
    """A shift that maps one frame's boxes onto the next frame's.

    Args:
        shift: (2,), x and y.
        matches: (M, 2), indices into the two frames' `FrameBoxes`.
        size_change: The mean absolute log ratio between the sizes of matched boxes.
        is_stationary: Whether the shift is as small as the jitter of annotations.
    """

    shift: np.ndarray
    matches: np.ndarray
    size_change: float
    is_stationary: bool


def estimate_box_motion(first: FrameBoxes, second: FrameBoxes) -> BoxMotion | None:
    """Try each pair of similar boxes as the common shift, and keep the one that best explains the other boxes.

    Args:
        first: The earlier frame.
        second: The later frame.

    Returns:
        The motion, or None if no shift matches most of the boxes that stay in view.
    """
    all_shifts = second.centers - first.centers[:, None]
    all_size_changes = _compute_max_norms(np.log(second.sizes / first.sizes[:, None]))
    candidate_mask = (all_size_changes <= _MAX_LOG_SIZE_RATIO) & (first.labels[:, None] == second.labels)
    candidate_mask &= np.abs(all_shifts).sum(2) <= _MAX_SHIFT
    if not candidate_mask.any():
        return None
    pairs = np.argwhere(candidate_mask)
    shifts = all_shifts[candidate_mask]
    sizes = first.sizes[pairs[:, 0]]
    size_changes = all_size_changes[candidate_mask]
    # The pairs that changed and moved least are the likeliest to be one object.
    hypotheses = shifts[np.argsort(size_changes + 0.2 * np.abs(shifts).sum(1), kind="stable")[:_MAX_HYPOTHESES]]

    # (hypotheses, pairs)
    center_errors = _compute_max_norms((shifts - hypotheses[:, None]) / sizes)
    inlier_mask = center_errors <= _MAX_CENTER_ERROR
    affinities = 1 - (center_errors / _MAX_CENTER_ERROR + size_changes / _MAX_LOG_SIZE_RATIO) / 3
    match_counts = inlier_mask.sum(1)
    visible_counts = np.maximum(_count_visible(first, hypotheses), _count_visible(second, -hypotheses))
    scores = (affinities * inlier_mask).sum(1) - 0.5 * (visible_counts - match_counts).clip(0)
    best = scores.argmax()
    if match_counts[best] < _MIN_MATCHED_FRACTION * visible_counts[best]:
        return None
    inliers = inlier_mask[best]
    shift = shifts[inliers].mean(0)
    is_stationary = bool((np.abs(shift) <= _MAX_STATIONARY_SHIFT * sizes[inliers].mean(0)).all())
    return BoxMotion(shift, pairs[inliers], float(size_changes[inliers].mean()), is_stationary)


def _compute_max_norms(vectors: np.ndarray) -> np.ndarray:
    """From (..., 2), return the larger absolute value. A reduction over so short an axis is several times slower."""
    return np.maximum(np.abs(vectors[..., 0]), np.abs(vectors[..., 1]))


def _count_visible(boxes: FrameBoxes, shifts: np.ndarray) -> np.ndarray:
    """Return, for each of `shifts` (H, 2), the number of boxes that are entirely in the image before and after it."""
    offsets = boxes.centers - 0.5
    max_offsets = ((1 - boxes.sizes) / 2).clip(1e-6)
    is_unclipped = (np.abs(offsets) < max_offsets - 1e-3).all(1)
    stays_inside = _compute_max_norms((offsets + shifts[:, None]) / max_offsets) <= 1
    return (is_unclipped & stays_inside).sum(1)

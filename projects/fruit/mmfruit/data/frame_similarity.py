"""Pixel evidence that ordered images are consecutive frames. Step `k` leads from frame `k` to frame `k + 1`.

Every test is relative: in a recording a frame resembles the next more than later ones, and among independent images
of one conveyor belt it resembles all equally.
"""

from collections.abc import Sequence

import cv2
import numpy as np

# A step's pixel distance is compared with the distances to the frames this far before and after it.
_REFERENCE_LAGS = (2, 3, 5, 8)
# A step is continuous by itself up to this fraction of the smallest distance at the longer half of those lags.
_MAX_STEP_RATIO = 0.55
# Up to this fraction of the mean distance on each side, it is a vote for the window around it.
_MAX_VOTE_RATIO = 0.95
# The steps in a window.
_WINDOW_SIZE = 12
# With this many votes, the whole window is continuous.
_MIN_VOTES = 10
# Above this multiple of the mean distance on each side, a step is a cut between two clips.
_MIN_CUT_RATIO = 1.25


class FrameSimilarity:
    """Compares the thumbnails of ordered frames.

    Args:
        thumbnails: At least two thumbnails, in order.

    Attributes:
        distances: (N - 1,), each step's L1 distance.
        continuous_mask: (N - 1,), the steps whose frames are more similar than frames further apart.
        cut_mask: (N - 1,), the steps that change the scene.
    """

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self.distances = _compute_distances(thumbnails, lag=1)
        # (side, lag, step): from a step's first frame backward, and from its second frame forward.
        references = np.full((2, len(_REFERENCE_LAGS), len(self.distances)), np.nan)
        for lag_index, lag in enumerate(_REFERENCE_LAGS):
            lag_distances = _compute_distances(thumbnails, lag)
            references[0, lag_index, lag:] = lag_distances[:-1]
            references[1, lag_index, :-lag] = lag_distances[1:]
        # A side without frames is NaN, which `fmin` and `fmax` skip and which compares as False.
        with np.errstate(invalid="ignore"):
            side_means = np.nansum(references, 1) / np.isfinite(references).sum(1)
        self.cut_mask = self.distances > _MIN_CUT_RATIO * np.fmax(*side_means)

        long_lag_references = references[:, len(_REFERENCE_LAGS) // 2 :]
        step_mask = self.distances <= _MAX_STEP_RATIO * np.fmin.reduce(long_lag_references, axis=(0, 1))
        vote_mask = self.distances < _MAX_VOTE_RATIO * np.fmin(*side_means)
        self.continuous_mask = step_mask | (_find_majority_windows(vote_mask) & ~self.cut_mask)


def correlate_shifted(first: np.ndarray, second: np.ndarray, shift: np.ndarray) -> float:
    """Correlate two thumbnails where they overlap.

    Args:
        first: A thumbnail.
        second: Another thumbnail.
        shift: (2,), the x and y motion from `first` to `second`, as fractions of their size below 1.

    Returns:
        The normalized cross-correlation, from -1 to 1.
    """
    size = len(first)
    shift_x, shift_y = (shift * size).round().astype(int).tolist()
    first_crop = first[max(0, -shift_y) : size - shift_y, max(0, -shift_x) : size - shift_x]
    second_crop = second[max(0, shift_y) : size + shift_y, max(0, shift_x) : size + shift_x]
    return float(cv2.matchTemplate(first_crop, second_crop, cv2.TM_CCOEFF_NORMED).item())


def _compute_distances(thumbnails: Sequence[np.ndarray], lag: int) -> np.ndarray:
    pairs = zip(thumbnails, thumbnails[lag:], strict=False)
    return np.array([cv2.norm(first, second, cv2.NORM_L1) for first, second in pairs])


def _find_majority_windows(vote_mask: np.ndarray) -> np.ndarray:
    """Return which steps are in a window that has at least `_MIN_VOTES` votes."""
    if len(vote_mask) < _WINDOW_SIZE:
        return np.zeros_like(vote_mask)
    window = np.ones(_WINDOW_SIZE, int)
    is_majority = np.convolve(vote_mask, window, "valid") >= _MIN_VOTES
    return np.convolve(is_majority, window, "full") > 0

"""Detecting sequences: consecutive frames that show the same objects.

An order alone is no evidence, since unrelated images are numbered too. Step `k`, from frame `k` to frame `k + 1`, is
continuous if its two frames are much more similar than frames further apart, or if their boxes move steadily.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from mmfruit.data.box_motion import BoxMotion, FrameBoxes, estimate_box_motion
from mmfruit.data.frame_order import order_by_capture_time, order_by_name, order_by_similarity
from mmfruit.data.frame_similarity import FrameSimilarity, correlate_shifted
from mmfruit.structures.annotations import ImageRecord

# Motion is steady if this many consecutive steps agree.
_NUM_STEADY_STEPS = 3
# With this many matched boxes, a motion is unlikely to be a coincidence.
_MIN_RELIABLE_MATCHES = 3
# Two consecutive shifts agree if they differ by this fraction of the larger.
_MAX_SHIFT_CHANGE = 0.15
# The same for reliable motions, which allows for a skipped frame.
_MAX_RELIABLE_SHIFT_CHANGE = 0.55
# Stationary boxes are the same objects, not a refilled tray, if their sizes change by less than this fraction of the
# standard deviation between boxes.
_MAX_STATIONARY_SIZE_CHANGE = 0.3
# Boxes are evidence only if the thumbnails have this correlation, as they are or after the boxes' shift.
_MIN_CORRELATION = 0.5
# Boxes are matched at every step only if their motion is steady at one of this many samples.
_NUM_MOTION_SAMPLES = 24
# The samples are at least this many steps apart.
_MIN_SAMPLE_STRIDE = 8
# A run of continuous steps extends over this many failed ones on each side, as at blurred or mislabeled frames.
_MAX_EXTENSION_STEPS = 6
# It extends without that limit if long runs cover this fraction of the order.
_MIN_RECORDING_FRACTION = 0.4
# It never extends over a step with this many times the largest pixel distance in the run.
_MAX_EXTENSION_DISTANCE_RATIO = 2
# A shorter order may be a coincidence, as between random names.
_MIN_RELIABLE_ORDER_LENGTH = 12
# A track is lengthened by this factor for the frames in which its object is cut off and has no box.
_TRACK_LENGTH_FACTOR = 1.15


class FrameSequence(NamedTuple):
    """Consecutive frames.

    Args:
        indices: The frames' indices into the dataset's records, in order.
        overlap: Frames that are more than this many steps apart show no object in common.
    """

    indices: list[int]
    overlap: int


def find_sequences(
    records: Sequence[ImageRecord], thumbnails: np.ndarray, indices: Sequence[int]
) -> list[FrameSequence]:
    """Find the sequences among images, trying their names, then their capture times, then their similarity.

    Args:
        records: The dataset's images.
        thumbnails: Their thumbnails.
        indices: The images to search.

    Returns:
        Disjoint sequences of at least two frames.
    """

    def search_orders(orders: Iterable[list[int]], use_pixels: bool = True) -> list[FrameSequence]:
        searches = (_OrderedFrames(records, thumbnails, order).iter_sequences(use_pixels) for order in orders)
        return list(chain.from_iterable(searches))

    name_orders = order_by_name(records, indices)
    sequences = search_orders(name_orders)
    covered_indices = {index for sequence in sequences if _is_reliable(sequence.indices) for index in sequence.indices}
    remaining_indices = [index for index in indices if index not in covered_indices]
    time_orders = order_by_capture_time(records, remaining_indices)
    sequences += search_orders(time_orders)

    ordered_indices = {index for order in (*name_orders, *time_orders) if _is_reliable(order) for index in order}
    if len(ordered_indices) < len(indices) / 2:
        similarity_orders = filter(_is_reliable, order_by_similarity(thumbnails, remaining_indices))
        # Neighbors in these orders are similar by construction, so only their boxes are evidence.
        sequences += search_orders(similarity_orders, use_pixels=False)
    return _select_disjoint(sequences)


def _is_reliable(order: Sequence[int]) -> bool:
    return len(order) >= _MIN_RELIABLE_ORDER_LENGTH


def _select_disjoint(sequences: Iterable[FrameSequence]) -> list[FrameSequence]:
    """Where sequences from different orders have a frame in common, keep the longer."""
    selected_sequences = []
    covered_indices: set[int] = set()
    for sequence in sorted(sequences, key=lambda sequence: -len(sequence.indices)):
        if covered_indices.isdisjoint(sequence.indices):
            selected_sequences.append(sequence)
            covered_indices.update(sequence.indices)
    return selected_sequences


class _OrderedFrames:
    """Images in a candidate order. Boxes are matched on demand, because that costs more than comparing pixels."""

    def __init__(self, records: Sequence[ImageRecord], thumbnails: np.ndarray, indices: list[int]) -> None:
        self._indices = indices
        self._thumbnails = [thumbnails[index] for index in indices]
        self._num_steps = len(indices) - 1
        self._get_boxes = cache(lambda frame: FrameBoxes.from_record(records[indices[frame]]))
        self._get_motion = cache(lambda step: estimate_box_motion(self._get_boxes(step), self._get_boxes(step + 1)))

    def iter_sequences(self, use_pixels: bool) -> Iterator[FrameSequence]:
        similarity = FrameSimilarity(self._thumbnails)
        continuous_mask = self._find_steady_steps()
        if use_pixels:
            continuous_mask |= similarity.continuous_mask
        _extend_long_runs(continuous_mask, similarity)
        for start, stop in _find_runs(continuous_mask):
            yield FrameSequence(self._indices[start : stop + 1], self._measure_overlap(range(start, stop)))

    def _find_steady_steps(self) -> np.ndarray:
        steady_mask = np.zeros(self._num_steps, bool)
        starts = range(self._num_steps - _NUM_STEADY_STEPS + 1)
        sample_stride = max(_MIN_SAMPLE_STRIDE, len(starts) // _NUM_MOTION_SAMPLES)
        if any(map(self._is_steady, starts[::sample_stride])):
            for start in filter(self._is_steady, starts):
                steady_mask[start : start + _NUM_STEADY_STEPS] = True
        return steady_mask

    def _is_steady(self, start: int) -> bool:
        steps = range(start, start + _NUM_STEADY_STEPS)
        is_moving = all(_have_same_shift(*map(self._get_motion, step_pair)) for step_pair in pairwise(steps))
        return (is_moving or all(map(self._is_stationary, steps))) and all(map(self._has_same_content, steps))

    def _is_stationary(self, step: int) -> bool:
        motion = self._get_motion(step)
        if motion is None or not motion.is_stationary or len(motion.matches) < _MIN_RELIABLE_MATCHES:
            return False
        size_std = np.log(self._get_boxes(step).sizes[motion.matches[:, 0]]).std(0).mean()
        # The margin excludes boxes that all have one size, which are no evidence.
        return bool(motion.size_change + 1e-3 <= _MAX_STATIONARY_SIZE_CHANGE * size_std)

    def _has_same_content(self, step: int) -> bool:
        motion = self._get_motion(step)
        shifts = [np.zeros(2), motion.shift] if motion else []
        first, second = self._thumbnails[step : step + 2]
        return any(correlate_shifted(first, second, shift) >= _MIN_CORRELATION for shift in shifts)

    def _measure_overlap(self, steps: range) -> int:
        """Return for how many steps an object stays in view, by the boxes' shifts or their longest track."""
        if len(steps) < _NUM_STEADY_STEPS:
            return len(steps)
        motions = [self._get_motion(step) for step in steps]
        shifts = [motion.shift for motion in motions if motion]
        if not shifts:
            return len(steps)
        median_shift = np.median(shifts, 0)
        axis = np.abs(median_shift).argmax()
        step_shifts = [(motion.shift if motion else median_shift)[axis] for motion in motions]
        positions = np.cumsum([0, *step_shifts]) * np.sign(median_shift[axis])
        object_size = np.median(np.concatenate([self._get_boxes(step).sizes[:, axis] for step in steps]))
        # Prefix maxima and suffix minima, so that a camera or belt that reverses is covered too.
        farthest_positions = np.maximum.accumulate(positions)
        nearest_later_positions = np.minimum.accumulate(positions[::-1])[::-1]
        last_frames = np.searchsorted(nearest_later_positions, farthest_positions + 1 + object_size) - 1
        crossing_steps = int((last_frames - np.arange(len(positions))).max())
        return min(len(steps), max(crossing_steps, ceil(_TRACK_LENGTH_FACTOR * _measure_longest_track(motions))))


def _have_same_shift(first: BoxMotion | None, second: BoxMotion | None) -> bool:
    if first is None or second is None:
        return False
    is_reliable = all(
        len(motion.matches) >= _MIN_RELIABLE_MATCHES and not motion.is_stationary for motion in (first, second)
    )
    max_change = _MAX_RELIABLE_SHIFT_CHANGE if is_reliable else _MAX_SHIFT_CHANGE
    return bool(np.abs(first.shift - second.shift).max() < max_change * np.abs([first.shift, second.shift]).max())


def _measure_longest_track(motions: Sequence[BoxMotion | None]) -> int:
    """Return the most steps over which one box is matched. It covers objects that are slower than the others."""
    max_length = 0
    track_lengths: dict[int, int] = {}
    for motion in motions:
        matches = motion.matches.tolist() if motion else []
        track_lengths = {second: track_lengths.get(first, 0) + 1 for first, second in matches}
        max_length = max([max_length, *track_lengths.values()])
    return max_length


def _find_runs(mask: np.ndarray) -> list[list[int]]:
    """Return the start and the exclusive stop of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _extend_long_runs(continuous_mask: np.ndarray, similarity: FrameSimilarity) -> None:
    """Set `continuous_mask` on the steps next to each long run, up to a change of scene."""
    num_steps = len(continuous_mask)
    long_runs = [(start, stop) for start, stop in _find_runs(continuous_mask) if stop - start > _NUM_STEADY_STEPS]
    is_recording = sum(stop - start for start, stop in long_runs) >= _MIN_RECORDING_FRACTION * num_steps
    max_steps = num_steps if is_recording else _MAX_EXTENSION_STEPS
    for start, stop in long_runs:
        max_distance = _MAX_EXTENSION_DISTANCE_RATIO * similarity.distances[start:stop].max()
        stop_mask = similarity.cut_mask | (similarity.distances > max_distance)
        for outward_steps in (np.arange(start)[::-1][:max_steps], np.arange(stop, num_steps)[:max_steps]):
            is_before_stop = ~np.logical_or.accumulate(stop_mask[outward_steps])
            continuous_mask[outward_steps[is_before_stop]] = True

"""Splitting sequences into contiguous blocks, with a gap of unused frames between the blocks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, groupby, pairwise

import numpy as np

from mmfruit.data.groups import Link
from mmfruit.data.issues import DatasetIssue
from mmfruit.data.sequences import FrameSequence
from mmfruit.data.stratification import HELD_OUT_FRACTION
from mmfruit.structures.annotations import SPLITS, ImageRecord

# Instead of a split: the frame is left out, because it shows objects of another block.
GAP = "gap"
# A sequence with at most this fraction of the images goes into one split whole, which needs no gap.
_MAX_WHOLE_FRACTION = 0.2
# The gaps may take this fraction of a larger sequence.
_MAX_GAP_FRACTION = 0.25
# A sequence with more than this fraction of the images is dominant: left whole, it unbalances the splits.
_DOMINANT_FRACTION = 1 / 3
# The gaps may take this fraction of a dominant sequence.
_MAX_DOMINANT_GAP_FRACTION = 0.8
# At least this many frames must remain outside the gaps.
_MIN_USED_FRAMES = 10


class SequenceSplitter:
    """Decides the splits of frames. The frames of a sequence that stays whole are left to the stratified split.

    Args:
        records: The dataset's images.
        known_splits: The split or `GAP` of the images from earlier runs, by record index. These never change.
        held_out_splits: The splits to fill besides `train`.
        num_images: The number of images that are being split, in a sequence or not.

    Attributes:
        splits: `known_splits`, and what has been decided since.
        issues: A note for each large sequence.
    """

    def __init__(
        self,
        records: Sequence[ImageRecord],
        known_splits: Mapping[int, str],
        held_out_splits: Sequence[str],
        num_images: int,
    ) -> None:
        self._records = records
        self._known_splits = known_splits
        self._held_out_splits = held_out_splits
        self._num_images = num_images
        self.splits = dict(known_splits)
        self.issues: list[DatasetIssue] = []

    def split_sequence(self, sequence: FrameSequence) -> list[Link]:
        """Add the frames of one sequence to `splits`, unless it stays whole.

        Args:
            sequence: The frames.

        Returns:
            The links that group its frames.
        """
        if any(index in self._known_splits for index in sequence.indices):
            self._extend_known_blocks(sequence)
        elif not self._cut_into_blocks(sequence):
            return list(pairwise(sequence.indices))
        # A group is a run of frames that show the same objects, so that a study resamples them together.
        links: list[Link] = []
        for _, block in groupby(sequence.indices, self.splits.get):
            for run in batched(block, sequence.overlap + 1, strict=False):
                links += pairwise(run)
        return links

    def drop_crossing_links(self, links: Iterable[Link]) -> list[Link]:
        """Keep near-duplicates, such as frames of an empty belt, from joining two blocks. One of them becomes `GAP`.

        Args:
            links: All links of the dataset, after every sequence has been split.

        Returns:
            The links that still apply.
        """
        original_splits = dict(self.splits)
        kept_links = []
        for link in links:
            link_splits = {original_splits.get(index) for index in link}
            new_indices = [index for index in link if index not in self._known_splits]
            if None in link_splits or len(link_splits) == 1:
                kept_links.append(link)
            elif GAP in link_splits:
                continue
            elif new_indices:
                held_out_index = max(new_indices, key=lambda index: SPLITS.index(original_splits[index]))
                self.splits[held_out_index] = GAP
            else:
                # Both splits are known, so the link remains to be reported as a leak.
                kept_links.append(link)
        return kept_links

    def _extend_known_blocks(self, sequence: FrameSequence) -> None:
        gap_indices = find_overlapping_frames(sequence, self._known_splits, SPLITS[1:])
        for index in sequence.indices:
            self.splits.setdefault(index, GAP if index in gap_indices else "train")

    def _cut_into_blocks(self, sequence: FrameSequence) -> bool:
        """Lay out `train`, then a gap and a block for each held-out split. Return False to leave it whole."""
        num_frames = len(sequence.indices)
        if not self._held_out_splits or num_frames <= _MAX_WHOLE_FRACTION * self._num_images:
            return False
        num_gap_frames = sequence.overlap * len(self._held_out_splits)
        num_used_frames = num_frames - num_gap_frames
        is_dominant = num_frames > _DOMINANT_FRACTION * self._num_images
        max_gap_frames = num_frames * (_MAX_DOMINANT_GAP_FRACTION if is_dominant else _MAX_GAP_FRACTION)
        if num_gap_frames > max_gap_frames or num_used_frames < _MIN_USED_FRAMES:
            self._add_note(sequence, "it is too short for gaps of that length, so it stays in one split")
            return False
        block_size = round(HELD_OUT_FRACTION * num_used_frames)
        frame_splits = ["train"] * (num_used_frames - block_size * len(self._held_out_splits))
        for split in self._held_out_splits:
            frame_splits += [GAP] * sequence.overlap + [split] * block_size
        self.splits.update(zip(sequence.indices, frame_splits, strict=True))
        self._add_note(sequence, "it is split into contiguous blocks, with gaps of that length")
        return True

    def _add_note(self, sequence: FrameSequence, outcome: str) -> None:
        message = (
            f"starts a sequence of {len(sequence.indices)} frames, in which an object stays in view for up to "
            f"{sequence.overlap} more frames; {outcome}"
        )
        self.issues.append(DatasetIssue(self._records[sequence.indices[0]].path, message))


def find_overlapping_frames(sequence: FrameSequence, splits: Mapping[int, str], split_names: Sequence[str]) -> set[int]:
    """Find the frames that may show an object of certain splits.

    Args:
        sequence: The frames.
        splits: The splits that are known, by record index.
        split_names: The splits to keep a distance from.

    Returns:
        The record indices of the frames within `sequence.overlap` steps of a frame in one of `split_names`.
    """
    overlap_mask = np.zeros(len(sequence.indices), bool)
    for frame, index in enumerate(sequence.indices):
        if splits.get(index) in split_names:
            overlap_mask[max(0, frame - sequence.overlap) : frame + sequence.overlap + 1] = True
    return set(np.compress(overlap_mask, sequence.indices).tolist())

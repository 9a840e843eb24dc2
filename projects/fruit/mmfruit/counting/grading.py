"""One grade from all the frames in which a fruit was detected."""

from collections.abc import Sequence

import numpy as np

from mmfruit.counting.class_roles import infer_defect_classes
from mmfruit.errors import InputError

# An inferred defect that shows in no run of consecutive votes must have this fraction of all votes.
_MIN_DEFECT_FRACTION = 0.2
# Above this fraction it needs one frame fewer, since fast fruit is seen in few frames.
_SHORT_TRACK_FRACTION = 0.25


class ClassVotes:
    """One fruit's detections, accumulated by class. Each attribute has the shape (num_classes,).

    Args:
        num_classes: The number of the model's classes.
    """

    def __init__(self, num_classes: int) -> None:
        self.score_sums = np.zeros(num_classes)
        self.vote_counts = np.zeros(num_classes, int)
        self.high_score_counts = np.zeros(num_classes, int)
        self.longest_runs = np.zeros(num_classes, int)
        self._first_score = 0.0
        self._vote_count = 0
        self._score_sum = 0.0
        self._run_class_id = -1
        self._run_length = 0

    @property
    def mean_score(self) -> float:
        """The mean score of the votes after the first, which is high by selection: it started the track."""
        if self._vote_count == 1:
            return self._first_score
        return (self._score_sum - self._first_score) / (self._vote_count - 1)

    def add_vote(self, class_id: int, score: float, is_high_score: bool) -> None:
        """Add one frame's detection. `is_high_score` is whether `score` reaches the detector's threshold."""
        if not self._vote_count:
            self._first_score = score
        self._vote_count += 1
        self._score_sum += score
        self.score_sums[class_id] += score
        self.vote_counts[class_id] += 1
        if is_high_score:
            self.high_score_counts[class_id] += 1
            self._run_length = self._run_length + 1 if class_id == self._run_class_id else 1
            self._run_class_id = class_id
            self.longest_runs[class_id] = max(self.longest_runs[class_id], self._run_length)


class GradingRule:
    """The class with the highest sum of scores wins, unless a defect was detected often enough.

    Args:
        classes: The model's class names.
        defects: The classes that overrule the vote. If None, they are inferred from the class names, and overrule it
            only when detected steadily: in consecutive frames, or in a fifth of all.
        defect_frames: The number of frames in which a defect must be detected.
    """

    def __init__(self, classes: Sequence[str], defects: Sequence[str] | str | None, defect_frames: int) -> None:
        self.is_inferred = defects is None
        if defects is None:
            defects = infer_defect_classes(classes)
        self.defects = [defects] if isinstance(defects, str) else list(defects)
        if unknown_names := set(self.defects) - set(classes):
            raise InputError("defects", f"the model has no class {min(unknown_names)!r}; it has {', '.join(classes)}")
        if defect_frames < 1:
            raise InputError("defect_frames", f"expected at least 1, got {defect_frames}")
        self.classes = classes
        self.defect_frames = defect_frames
        self._defect_mask = np.array([name in self.defects for name in classes])

    def select_grade(self, votes: ClassVotes) -> tuple[str, float]:
        """Return the grade for `votes`, and its mean score in the frames that showed it."""
        is_shown = self._is_steady(votes) if self.is_inferred else votes.high_score_counts >= self.defect_frames
        overruling_mask = self._defect_mask & is_shown
        score_sums = votes.score_sums * overruling_mask if overruling_mask.any() else votes.score_sums
        class_id = int(score_sums.argmax())
        return self.classes[class_id], float(votes.score_sums[class_id] / votes.vote_counts[class_id])

    def _is_steady(self, votes: ClassVotes) -> np.ndarray:
        """Return which classes are not noise. Over a long track, misclassifications reach any number of frames."""
        counts = votes.high_score_counts
        fractions = counts / votes.vote_counts.sum()
        has_run = votes.longest_runs >= self.defect_frames
        is_frequent = (counts >= self.defect_frames) & (fractions >= _MIN_DEFECT_FRACTION)
        is_frequent_in_short_track = (counts >= max(2, self.defect_frames - 1)) & (fractions > _SHORT_TRACK_FRACTION)
        return has_run | is_frequent | is_frequent_in_short_track

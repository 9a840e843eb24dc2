"""The result type of every detector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    import supervision


class Detection(NamedTuple):
    """One detected object: its class name, its score from 0 to 1, and its box as x0, y0, x1, y1."""

    label: str
    score: float
    box: list[float]


@dataclass(frozen=True, slots=True, eq=False)
class Detections:
    """The N detections of one image, by descending score. Iterating yields each as a `Detection`.

    Args:
        boxes: The boxes (N, 4) as x0, y0, x1, y1, in pixels of the EXIF-transposed original image.
        scores: Their scores (N,), from 0 to 1.
        class_ids: Their indices (N,) into `classes`.
        classes: The detector's class names.
        width: The width of the image, in pixels.
        height: The height of the image, in pixels.
        path: In a stream, the image or video file.
        frame: In a stream, the index of the frame in its video, from 0.
        class_scores: The network's score (N, K) for each of `classes` at each box. By default each detection has its
            score for its own class, and 0 for the others.
    """

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    classes: tuple[str, ...]
    width: int
    height: int
    path: Path | None = None
    frame: int | None = None
    class_scores: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.class_scores is None:
            label_mask = np.equal.outer(self.class_ids, np.arange(len(self.classes)))
            object.__setattr__(self, "class_scores", label_mask * np.reshape(self.scores, (-1, 1)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the detections of all `parts`, unsorted. The other fields are those of the first."""
        names = ("boxes", "scores", "class_ids", "class_scores")
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **arrays)

    @property
    def probabilities(self) -> np.ndarray:
        """The probability (N, K) of each class, given that the box is an object: `class_scores` over their row sums."""
        row_sums = self.class_scores.sum(1, keepdims=True)
        uniform = np.ones_like(self.class_scores) / len(self.classes)
        return np.divide(self.class_scores, row_sums, out=uniform, where=row_sums > 0)

    @property
    def labels(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[class_id] for class_id in self.class_ids]

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.labels, self.scores.tolist(), self.boxes.tolist(), strict=True)

    def __getitem__(self, index: np.ndarray) -> Self:
        """Return the detections that `index`, a boolean mask (N,) or an array of indices, selects."""
        return replace(
            self,
            boxes=self.boxes[index],
            scores=self.scores[index],
            class_ids=self.class_ids[index],
            class_scores=self.class_scores[index],
        )

    def filter_by_score(self, score_threshold: float) -> Self:
        """Select detections by score.

        Args:
            score_threshold: The minimum score, inclusive.

        Returns:
            The detections whose score is at least `score_threshold`.
        """
        return self[self.scores >= score_threshold]

    def expand_classes(self, min_score: float) -> Self:
        """Give each box one detection per class, so that an object can have a second label.

        Args:
            min_score: The minimum class score, inclusive. A class score of 0 never gives a detection.

        Returns:
            One detection per distinct box and class, with that class's score, by descending score.
        """
        indices, class_ids = np.nonzero((self.class_scores >= min_score) & (self.class_scores > 0))
        scores = self.class_scores[indices, class_ids]
        order = np.argsort(-scores, kind="stable")
        expanded = replace(self[indices], scores=scores, class_ids=class_ids)[order]
        # After per-class NMS, one box can already be present under several labels.
        _, first_indices = np.unique(np.column_stack([expanded.boxes, expanded.class_ids]), axis=0, return_index=True)
        return expanded[np.sort(first_indices)]

    def to_supervision(self) -> supervision.Detections:
        """Convert to the result type of the `supervision` package.

        Returns:
            The same detections, with `class_name` (N,) and `probabilities` (N, K) in their `data`.
        """
        import supervision

        data: dict[str, Any] = {"class_name": np.array(self.labels, dtype=str), "probabilities": self.probabilities}
        return supervision.Detections(self.boxes, confidence=self.scores, class_id=self.class_ids, data=data)

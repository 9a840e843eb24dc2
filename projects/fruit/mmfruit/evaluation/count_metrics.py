"""The errors of predicted counts: MAE, RMSE, bias and R². A sample is an image, or a directory of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmfruit.evaluation.matching import IGNORED, ImageEvaluation


class CountPairs(NamedTuple):
    """The counts of N samples.

    Args:
        expected: From annotations or from a manual count, of shape (N,).
        predicted: The numbers of detections, of shape (N,).
    """

    expected: np.ndarray
    predicted: np.ndarray


@dataclass(frozen=True)
class CountComparison:
    """The expected and predicted counts of N samples.

    Args:
        sample_names: The path of each sample.
        total: The counts over all classes.
        classes: The counts by class name.
    """

    sample_names: Sequence[str]
    total: CountPairs
    classes: dict[str, CountPairs]


def compare_box_counts(evaluations: Sequence[ImageEvaluation], score_threshold: float) -> CountComparison:
    """Count each image's boxes and detections, without the ignored boxes and the detections on them.

    Args:
        evaluations: The ground truth and detections of at least one image.
        score_threshold: The minimum score of a detection.

    Returns:
        One sample per image.
    """
    classes = evaluations[0].detections.classes
    expected = np.zeros((len(evaluations), len(classes)), int)
    predicted = np.zeros_like(expected)
    for index, evaluation in enumerate(evaluations):
        counted_mask = (evaluation.detections.scores >= score_threshold) & (evaluation.matches[0] != IGNORED)
        expected[index] = np.bincount(evaluation.gt_labels[evaluation.valid_mask], minlength=len(classes))
        predicted[index] = np.bincount(evaluation.detections.class_ids[counted_mask], minlength=len(classes))
    return CountComparison(
        sample_names=[evaluation.record.path.as_posix() for evaluation in evaluations],
        total=CountPairs(expected.sum(1), predicted.sum(1)),
        classes={name: CountPairs(expected[:, index], predicted[:, index]) for index, name in enumerate(classes)},
    )


def compute_count_mae(evaluations: Sequence[ImageEvaluation], score_threshold: float) -> float:
    """Compute `count.mae` of `mmfruit test --json`.

    Args:
        evaluations: The ground truth and detections of at least one image.
        score_threshold: The minimum score of a detection.

    Returns:
        The mean absolute error of the images' counts over all classes.
    """
    return compute_count_errors(compare_box_counts(evaluations, score_threshold).total)["mae"]


def compute_count_metrics(comparison: CountComparison) -> dict[str, Any]:
    """Return `count` of `mmfruit test --json`: the errors of the total of `comparison`, and of each class."""
    class_errors = {class_name: compute_count_errors(pairs) for class_name, pairs in comparison.classes.items()}
    return {"samples": len(comparison.sample_names), **compute_count_errors(comparison.total), "classes": class_errors}


def compute_count_errors(pairs: CountPairs) -> dict[str, Any]:
    """Summarize the errors of the predicted counts.

    Args:
        pairs: The counts of at least one sample.

    Returns:
        The `mean` expected count, `mae`, `rmse`, `bias` and `r2`. The bias is positive where predictions are too
        high. R² is the coefficient of determination, and None if all expected counts are equal.
    """
    errors = pairs.predicted - pairs.expected
    mean_squared_error = np.square(errors).mean()
    return {
        "mean": float(pairs.expected.mean()),
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(mean_squared_error)),
        "bias": float(errors.mean()),
        "r2": float(1 - mean_squared_error / pairs.expected.var()) if np.ptp(pairs.expected) else None,
    }

"""One run's result, as a small JSON file that holds no box, image or path. Field names are the file's keys."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmfruit.errors import InputError
from mmfruit.evaluation.average_precision import RankedDetections, compute_average_precision
from mmfruit.evaluation.matching import IGNORED, ImageEvaluation
from mmfruit.evaluation.metrics import compute_ratio, compute_ratio_counts
from mmfruit.utils.atomic_write import write_text

FORMAT_VERSION = 2
# Format 1 lacks the fields of `RunResult` that have defaults.
_READABLE_VERSIONS = (1, FORMAT_VERSION)
# Beyond this rank, precision is under 0.1. Only the bootstrap omits those detections.
_MAX_DETECTIONS_PER_GT = 10

# One entry of metrics per validation.
type History = list[dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class TestResults:
    """A run's results on the test images.

    Args:
        figures: The metrics, by the names that claims use.
        groups: Each image's group ID, numbered from 0.
        tallies: For each ratio metric, the images' numerators and their denominators.
        rankings: For each class: each image's number of ground truths (`fruit`); and for each detection, by
            descending score, its image index (`photo`), its `score`, and one bit per IoU threshold for whether it is
            a true positive (`hit`) and whether it is `ignored`.
        curve: Precision at IoU 0.5 at each of `RECALLS`, averaged over classes.
    """

    figures: dict[str, float | None]
    groups: list[int]
    tallies: dict[str, list[list[int]]]
    rankings: dict[str, dict[str, list[Any]]]
    curve: list[float]

    @classmethod
    def from_evaluations(cls, evaluations: Sequence[ImageEvaluation], score_threshold: float) -> Self:
        """Summarize the test images.

        Args:
            evaluations: Each test image's ground truth and detections.
            score_threshold: The threshold for the ratio metrics.

        Returns:
            The results, without the size and speed metrics.
        """
        classes = evaluations[0].detections.classes
        ranked = RankedDetections(evaluations)
        curves = ranked.compute_curves()
        image_counts = [compute_ratio_counts([evaluation], score_threshold) for evaluation in evaluations]
        # (2, N) per metric: numerators and denominators.
        ratio_counts = {name: np.array([counts[name] for counts in image_counts]).T for name in image_counts[0]}
        metrics = {name: compute_ratio(*counts.sum(1)) for name, counts in ratio_counts.items()}
        metrics |= compute_average_precision(list(curves.values()))
        for class_id, curve in curves.items():
            class_metrics = compute_average_precision([curve])
            metrics |= {f"{name}.{classes[class_id]}": value for name, value in class_metrics.items()}
        return cls(
            figures=metrics,
            groups=_renumber_groups(evaluations),
            tallies={name: counts.tolist() for name, counts in ratio_counts.items()},
            rankings={classes[class_id]: _encode_ranking(ranked, evaluations, class_id) for class_id in curves},
            curve=np.mean([curve[0] for curve in curves.values()], 0).round(3).tolist(),
        )


def _encode_ranking(
    ranked: RankedDetections, evaluations: Sequence[ImageEvaluation], class_id: int
) -> dict[str, list[Any]]:
    gt_counts = [int((evaluation.gt_labels[evaluation.valid_mask] == class_id).sum()) for evaluation in evaluations]
    indices = np.flatnonzero(ranked.class_ids == class_id)[: _MAX_DETECTIONS_PER_GT * sum(gt_counts)]
    image_indices = ranked.image_indices[indices]
    matches = ranked.matches[:, indices]
    threshold_bits = 1 << np.arange(len(matches))
    return {
        "fruit": gt_counts,
        "photo": image_indices.tolist(),
        "score": ranked.scores[indices].astype(float).round(4).tolist(),
        "hit": (threshold_bits @ (matches >= 0)).tolist(),
        "ignored": (threshold_bits @ (matches == IGNORED)).tolist(),
    }


def _renumber_groups(evaluations: Sequence[ImageEvaluation]) -> list[int]:
    records = [evaluation.record for evaluation in evaluations]
    keys = [record.path if record.group is None else record.group for record in records]
    group_ids: dict[object, int] = {}
    return [group_ids.setdefault(key, len(group_ids)) for key in keys]


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The content of a row file: one seed or fold of one row.

    Args:
        row: The row's name.
        seed: The random seed, which is also the index of the test fold.
        setting: What all rows of a table have in common: the dataset hash, epochs, recipe, study options and,
            if it is cross-validated, the number of folds.
        starts_from: The initial weights: `ImageNet`, `random` or a file name.
        input_size: The network's input size, in pixels.
        nms: `per class`, or `one box per fruit` for class-agnostic NMS.
        leaked_photos: The number of test images with a near-duplicate in train or val.
        history: One entry per validation.
        machine: The hardware that FPS was measured on. Empty until then.
        evidence: The results on the test images.
        half_budget_history: The `history` of the same run at half the epochs, once that has been trained.
        export_backend: The backend that FPS was measured in. None if FPS is missing or, as in format 1, PyTorch's.
    """

    row: str
    seed: int
    setting: dict[str, Any]
    starts_from: str
    input_size: int
    nms: str
    leaked_photos: int
    history: History
    machine: str
    evidence: TestResults
    half_budget_history: History | None = None
    export_backend: str | None = None


# By row name, then by seed.
type ResultsByRow = Mapping[str, Mapping[int, RunResult]]


def write_result(result: RunResult, path: Path) -> None:
    """Write a row file atomically.

    Args:
        result: The content.
        path: The JSON file.
    """
    write_text(path, json.dumps({"format": FORMAT_VERSION} | asdict(result), separators=(",", ":")) + "\n")


def read_result(path: Path) -> RunResult:
    """Read a row file.

    Args:
        path: The JSON file.

    Returns:
        Its content.
    """
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format")
        if version not in _READABLE_VERSIONS:
            raise InputError(path, f"expected format {FORMAT_VERSION} or earlier, got {version}; upgrade mmfruit")
        return RunResult(**fields | {"evidence": TestResults(**fields["evidence"])})
    except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError:
        raise InputError(path, "not a study's row file, or truncated; copy it again, or delete it") from None

"""The likely cause of a training run whose validation score is too low to be of use."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.evaluation.metrics import compute_ratio_counts
from mmfruit.structures.annotations import ImageRecord
from mmfruit.structures.box_ops import compute_areas

# A model whose best AP50 on val is below this is of no use.
MIN_USEFUL_AP50 = 0.25
# A class with fewer training boxes cannot be learned.
_MIN_CLASS_BOX_COUNT = 10
# A box that is smaller than this at the network's input, in pixels, fits within one cell of the finest feature map.
_MIN_BOX_SIZE = 8
# A last loss of more than this many times the lowest is divergence, not noise.
_MAX_LOSS_RATIO = 1.5
# A run of fewer steps has barely left its initial weights.
_MIN_STEP_COUNT = 150
# With at least this recall regardless of class, the model does find the objects.
_MIN_CLASS_AGNOSTIC_RECALL = 0.5


@dataclass(frozen=True)
class RunSummary:
    """What a diagnosis needs to know about a finished run.

    Args:
        train_records: The training images.
        evaluations: The ground truth and detections of the last validation.
        history: One row per validation, with the columns of `history.csv`.
        input_size: The size of the network's input, in pixels.
        num_steps: The number of training iterations.
        is_pretrained: Whether the run started from any trained weights.
    """

    train_records: Sequence[ImageRecord]
    evaluations: Sequence[ImageEvaluation]
    history: Sequence[Mapping[str, float]]
    input_size: int
    num_steps: int
    is_pretrained: bool


def diagnose_run(run: RunSummary) -> str:
    """Return the likely cause of the low score of `run`, and its remedy. Faults in the data come first."""
    train_counts = _count_boxes(run.train_records)
    val_classes = _count_boxes([evaluation.record for evaluation in run.evaluations])
    if not val_classes:
        return "the val images have no boxes, so no score can be above 0; annotate them"
    if rare_classes := _find_rare_classes(train_counts, list(val_classes)):
        box_counts = ", ".join(f"{train_counts[name]} of {name!r}" for name in rare_classes)
        return f"too few training boxes ({box_counts}); annotate more images, or merge the classes"
    if (box_size := _compute_median_box_size(run.train_records, run.input_size)) < _MIN_BOX_SIZE:
        remedy = "raise it with --cfg-options input_size=N, or use closer images"
        return f"the median box is {box_size:.1f} px wide at input_size={run.input_size}; {remedy}"
    losses = [row["loss"] for row in run.history]
    if losses[-1] > _MAX_LOSS_RATIO * min(losses):
        remedy = "lower the learning rate with --cfg-options optim_wrapper.optimizer.lr=X"
        return f"the loss rose from {min(losses):.3g} to {losses[-1]:.3g}; {remedy}"
    if run.num_steps < _MIN_STEP_COUNT:
        return f"the run had only {run.num_steps} training steps; give it more --minutes or --epochs"
    ratio_counts = compute_ratio_counts(run.evaluations, run.history[-1]["score_threshold"])
    num_correct, num_matches = ratio_counts["accuracy"]
    if num_matches >= _MIN_CLASS_AGNOSTIC_RECALL * val_classes.total() and 2 * num_correct <= num_matches:
        finding = f"it finds {num_matches} of {val_classes.total()} objects, but only {num_correct} in the right class"
        return f"{finding}; check that train and val use the class names alike"
    if not run.is_pretrained:
        return "the run started from random weights; start from pretrained ones, or train much longer"
    remedy = "look at them with `mmfruit data check DATA --html FILE`, and if they are right, train longer"
    return f"boxes that are missing or misplaced, or val images unlike the training images; {remedy}"


def _count_boxes(records: Sequence[ImageRecord]) -> Counter[str]:
    return Counter(box.label for record in records for box in record.boxes if not box.ignored)


def _find_rare_classes(train_counts: Counter[str], val_classes: Sequence[str]) -> list[str]:
    """AP50 is a mean over classes, so rare ones explain a low score only if they are at least half of them."""
    rare_classes = [name for name in val_classes if train_counts[name] < _MIN_CLASS_BOX_COUNT]
    return rare_classes if 2 * len(rare_classes) >= len(val_classes) else []


def _compute_median_box_size(records: Sequence[ImageRecord], input_size: int) -> float:
    sizes = [np.sqrt(compute_areas(record.get_xyxy())) / max(record.width, record.height) for record in records]
    return float(np.median(np.concatenate(sizes))) * input_size

"""Plant errors in a dataset's training labels, train on them, and measure how `data check --weights` ranks them.

    python benchmarks/label_errors.py DATA WORK_DIR [--epochs 10] [--seeds 1] [--loose 0.05] [--weights WEIGHTS]

5% of the training boxes are deleted, and 5% get another class. An error counts as detected if a suspect of its kind has
an IoU of 0.5 with it. The dataset's own errors count against the result. --weights skips the training. A run that has
finished in WORK_DIR is not repeated.
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.data.writer import write_dataset
from mmfruit.evaluation.label_errors import SuspectKind
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.box_ops import compute_iou
from timing import format_markdown_table, measure_process, run_mmfruit

# The fraction of the suspects that a user is assumed to review.
_REVIEWED_FRACTION = 0.15
# The IoU from which a suspect is a planted error.
_MIN_MATCH_IOU = 0.5
# Each edge of a loose box moves outward by a fraction of the box's size in this range.
_LOOSE_MARGIN_RANGE = (0.1, 0.45)


class PlantedError(NamedTuple):
    """An error of `kind` at `box`, in the image with the content hash `image_hash`."""

    image_hash: str
    kind: SuspectKind
    box: Box


def plant_errors(
    dataset: AnnotatedDataset, fractions: dict[SuspectKind, float], seed: int
) -> tuple[list[ImageRecord], list[PlantedError]]:
    """Return the records of `dataset` with errors in `fractions` of its training boxes, and those errors."""
    rng = np.random.default_rng(seed)
    num_boxes = sum(len(record.boxes) for record in dataset.filter_split("train"))
    kinds = [kind for kind, fraction in fractions.items() for _ in range(round(fraction * num_boxes))]
    positions = iter(rng.permutation(num_boxes).tolist())
    classes = list(dataset.count_boxes_by_class())
    records = [record for record in dataset.records if record.split not in {"train", None}]
    errors = []
    for record in dataset.filter_split("train"):
        boxes = []
        for box in record.boxes:
            position = next(positions)
            kind = kinds[position] if position < len(kinds) else None
            if kind == SuspectKind.WRONG_CLASS:
                box = box._replace(label=str(rng.choice([name for name in classes if name != box.label])))
            elif kind == SuspectKind.LOOSE_BOX:
                box = _loosen_box(box, record, rng)
            if kind:
                errors.append(PlantedError(compute_content_hash(record), kind, box))
            if kind != SuspectKind.MISSING_BOX:
                boxes.append(box)
        records.append(replace(record, boxes=tuple(boxes)))
    return records, errors


def _loosen_box(box: Box, record: ImageRecord, rng: np.random.Generator) -> Box:
    width = box.x1 - box.x0
    height = box.y1 - box.y0
    offsets = rng.uniform(*_LOOSE_MARGIN_RANGE, 4) * [-width, -height, width, height]
    x0, y0, x1, y1 = (offsets + box[1:5]).clip(0, [record.width, record.height] * 2).tolist()
    return Box(box.label, x0, y0, x1, y1)


def find_error_ranks(errors: list[PlantedError], suspects: list[dict[str, Any]], image_hashes: list[str]) -> np.ndarray:
    """Return the index in `suspects`, whose images have `image_hashes`, of each of `errors`, or infinity."""
    boxes = np.array([suspect["box"] for suspect in suspects]).reshape(-1, 4)
    keys = np.array([f"{key} {suspect['kind']}" for key, suspect in zip(image_hashes, suspects, strict=True)], str)
    ranks = []
    for error in errors:
        ious = compute_iou(boxes, np.array(error.box[1:5]))
        indices = np.flatnonzero((keys == f"{error.image_hash} {error.kind}") & (ious >= _MIN_MATCH_IOU))
        ranks.append(indices[0] if len(indices) else np.inf)
    return np.array(ranks)


def _measure_seed(args: argparse.Namespace, dataset: AnnotatedDataset, seed: int) -> list[list[str]]:
    fractions = {SuspectKind.MISSING_BOX: 0.05, SuspectKind.WRONG_CLASS: 0.05, SuspectKind.LOOSE_BOX: args.loose}
    records, errors = plant_errors(dataset, fractions, seed)
    seed_directory = args.work_dir / f"{dataset.root.name}-loose{args.loose:g}-seed{seed}"
    data_root = seed_directory / "data"
    if not data_root.exists():
        write_dataset(records, dataset.classes, data_root, "coco")
    weights = args.weights or seed_directory / f"{args.epochs}-epochs.pth"
    if not (args.weights or weights.exists()):
        work_dir = seed_directory / "run"
        shutil.rmtree(work_dir, ignore_errors=True)
        options = ["--work-dir", work_dir, "--epochs", args.epochs, "--seed", seed]
        run_mmfruit("train", "fruitnet", "--data", data_root, *options)
        shutil.copyfile(work_dir / "best.pth", weights)

    check = measure_process("-m", "mmfruit", "data", "check", data_root, "--weights", weights, "--json")
    train_records = load_dataset(data_root).filter_split("train")
    train_hashes = {record.path.as_posix(): compute_content_hash(record) for record in train_records}
    suspects = [suspect for suspect in json.loads(check.stdout)["suspects"] if suspect["image"] in train_hashes]
    ranks = find_error_ranks(errors, suspects, [train_hashes[suspect["image"]] for suspect in suspects])
    num_boxes = sum(len(record.boxes) for record in dataset.filter_split("train"))
    rows = []
    for name, total in (("suspects", len(suspects)), ("boxes", num_boxes)):
        num_reviewed = round(_REVIEWED_FRACTION * total)
        is_detected = ranks < num_reviewed
        kind_masks = [[error.kind == kind for error in errors] for kind in SuspectKind]
        recalls = [f"{is_detected[mask].mean():.0%}" if any(mask) else "-" for mask in kind_masks]
        reviewed = f"{num_reviewed}, {_REVIEWED_FRACTION:.0%} of {total} {name}"
        rows.append([str(seed), str(len(errors)), reviewed, f"{is_detected.mean():.0%}", *recalls])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--loose", type=float, default=0, metavar="FRACTION", help="also enlarge this many boxes")
    parser.add_argument("--weights")
    args = parser.parse_args()
    dataset = split_for_training(load_dataset(args.data))
    rows = [row for seed in range(args.seeds) for row in _measure_seed(args, dataset, seed)]
    print(format_markdown_table(["Seed", "Errors", "Suspects reviewed", "Errors among them", *SuspectKind], rows))


if __name__ == "__main__":
    main()

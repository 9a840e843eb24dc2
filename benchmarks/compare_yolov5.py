"""Compare `yolov5s` with the original, both from random weights with the same input size, epochs and augmentation.

    python -m venv /tmp/yolov5 && /tmp/yolov5/bin/pip install yolov5 "setuptools<80"
    python benchmarks/compare_yolov5.py DATA WORK_DIR --python /tmp/yolov5/bin/python [--size N] [--epochs N]

Both use SGD at 0.01 with cosine decay, batch size 16, mosaics, scaling and horizontal flips, and are evaluated on the
test split with their last EMA weights. A run that has finished in WORK_DIR is not repeated.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmfruit.configs import find_config

import mmfruit
from mmfruit.apis.train import build_train_runner
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.data.writer import write_dataset
from mmfruit.evaluation.average_precision import RankedDetections, compute_average_precision
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.structures.detections import Detections

_BATCH_SIZE = 16


class _EpochTimerHook(Hook):
    def __init__(self) -> None:
        self.epoch_seconds: list[float] = []

    def before_train_epoch(self, runner: Any) -> None:
        self.start_time = perf_counter()

    def after_train_epoch(self, runner: Any) -> None:
        self.epoch_seconds.append(perf_counter() - self.start_time)


def _train_mmfruit(data_root: Path, work_dir: Path, input_size: int, num_epochs: int) -> None:
    """Train `yolov5s-paper`, and write a `result.json` like that of yolov5_baseline.py."""
    options = {
        "data_root": str(data_root),
        "work_dir": str(work_dir),
        "device": "cpu",
        "input_size": input_size,
        "train_cfg.max_epochs": num_epochs,
        "train_cfg.validations": 1,
        "train_dataloader.batch_size": _BATCH_SIZE,
        "train_pipeline": [
            {"type": "LoadPhoto"},
            {"type": "RandomView", "zoom": (0.55, 1.5), "flip_horizontal": 0.5, "mosaic": 1},
            {"type": "PackDetInputs"},
        ],
        "model.test_cfg.nms.iou_threshold": 0.6,
    }
    runner = build_train_runner(find_config("yolov5s-paper"), options)
    timer = _EpochTimerHook()
    runner.register_hook(timer)
    runner.train()

    detector = mmfruit.load(work_dir / "last.pth", device="cpu", score=0.001)
    rows_by_image = {}
    for image_path in (data_root / "images/test").iterdir():
        detections = detector(image_path)
        rows = np.column_stack([detections.boxes, detections.scores, detections.class_ids])
        rows_by_image[image_path.stem] = rows.tolist()
    (work_dir / "result.json").write_text(json.dumps({"epoch_seconds": timer.epoch_seconds, "boxes": rows_by_image}))


def _compute_test_metrics(data_root: Path, rows_by_image: dict[str, list[list[float]]]) -> dict[str, float]:
    """Return `ap50` and `ap`, given rows of x0, y0, x1, y1, score and class id under each image's file stem."""
    dataset = load_dataset(data_root)
    evaluations = []
    for record in dataset.select_split("test"):
        rows = np.array(rows_by_image[record.path.stem], np.float32).reshape(-1, 6)
        detections = Detections(
            boxes=rows[:, :4],
            scores=rows[:, 4],
            class_ids=rows[:, 5].astype(int),
            classes=tuple(dataset.classes),
            width=record.width,
            height=record.height,
        )
        evaluations.append(ImageEvaluation(record, detections))
    curves = RankedDetections(evaluations).compute_curves()
    return compute_average_precision(list(curves.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--python", required=True, help="the interpreter of an environment that has PyPI's yolov5")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=70)
    args = parser.parse_args()

    data_root = args.work_dir.resolve() / "data"
    mmfruit_work_dir = data_root.with_name("mmfruit")
    original_work_dir = data_root.with_name("original")
    if not data_root.exists():
        dataset = split_for_training(load_dataset(args.data))
        write_dataset(dataset.records, dataset.classes, data_root, "yolo")
    if not (mmfruit_work_dir / "result.json").exists():
        _train_mmfruit(data_root, mmfruit_work_dir, args.size, args.epochs)
    if not (original_work_dir / "result.json").exists():
        script_path = Path(__file__).with_name("yolov5_baseline.py")
        argv = [script_path, data_root / "data.yaml", original_work_dir, args.size, args.epochs, _BATCH_SIZE]
        subprocess.run([args.python, *map(str, argv)], check=True, stdout=2)

    for work_dir in (mmfruit_work_dir, original_work_dir):
        result = json.loads((work_dir / "result.json").read_text())
        metrics = _compute_test_metrics(data_root, result["boxes"])
        accuracy_text = f"AP50 {100 * metrics['ap50']:.1f}  AP {100 * metrics['ap']:.1f}"
        print(f"{work_dir.name:9} {accuracy_text}  {median(result['epoch_seconds']):.1f} s per epoch")


if __name__ == "__main__":
    main()

"""Compare FruitNet with Ultralytics' YOLO11n from COCO weights: test AP by pycocotools after a fixed training time.

    python benchmarks/compare_yolo11.py WORK_DIR DATA... --peer-weights yolo11n.pt [--minutes 10 40] [--images 10]

YOLO11n is trained at two input sizes, and the one that scores higher on val is reported. A run that has finished in
WORK_DIR is not repeated. Nothing else may run meanwhile: each row shows the load of other processes.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil

import mmfruit
import ultralytics_baseline
from coco_reference import ImageDetections, compute_coco_ap, compute_count_mae
from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.data.writer import write_dataset
from mmfruit.runtime.base_detector import MIN_EVALUATION_SCORE, Detector
from mmfruit.runtime.benchmark import describe_machine
from timing import format_markdown_table, run_mmfruit

# Maps an image's path, and whether a fruit may have only one class, to its detections.
type DetectFunction = Callable[[Path, bool], ImageDetections]

# Ultralytics' default input size.
_MAX_PEER_SIZE = 640
# The peer's second input size, relative to its first.
_SMALL_PEER_SIZE_RATIO = 0.65
# The val images that go with a small training set.
_SUBSET_VAL_COUNT = 3
# The score thresholds among which val chooses the one for counting.
_COUNT_THRESHOLDS = np.arange(0.05, 0.95, 0.025)
_COLUMNS = {
    "minutes": "Minutes",
    "ap50": "AP50",
    "ap": "AP",
    "per_class_ap50": "AP50, NMS per class",
    "per_class_ap": "AP",
    "count_mae": "Count MAE",
    "external_load": "Other load (%)",
}


@dataclass(frozen=True)
class _Task:
    """What both models are given: `dataset` to be evaluated on, `directory`/data to train on, and `minutes`."""

    dataset: AnnotatedDataset
    directory: Path
    minutes: float
    is_subset: bool


def _get_external_cpu_seconds() -> float:
    """Return the CPU time used so far by all processes but this one and its finished children."""
    system_times = psutil.cpu_times()
    process_times = psutil.Process().cpu_times()
    return system_times.user + system_times.nice + system_times.system - sum(process_times[:4])


def _time_training(train: Callable[[], object]) -> dict[str, float]:
    start_time = perf_counter()
    initial_cpu_seconds = _get_external_cpu_seconds()
    train()
    seconds = perf_counter() - start_time
    external_load = (_get_external_cpu_seconds() - initial_cpu_seconds) / seconds / psutil.cpu_count()
    return {"minutes": seconds / 60, "external_load": 100 * external_load}


def _evaluate(detect: DetectFunction, dataset: AnnotatedDataset) -> dict[str, float]:
    val_records = dataset.select_split("val")
    test_records = dataset.select_split("test")
    val_detections = [detect(record.path, True) for record in val_records]
    test_detections = [detect(record.path, True) for record in test_records]
    per_class_detections = [detect(record.path, False) for record in test_records]
    ap50, ap = compute_coco_ap(test_records, test_detections, dataset.classes)
    per_class_ap50, per_class_ap = compute_coco_ap(test_records, per_class_detections, dataset.classes)
    threshold = min(_COUNT_THRESHOLDS, key=partial(compute_count_mae, val_records, val_detections))
    return {
        "val_score": 100 * sum(compute_coco_ap(val_records, val_detections, dataset.classes)),
        "ap50": 100 * ap50,
        "ap": 100 * ap,
        "per_class_ap50": 100 * per_class_ap50,
        "per_class_ap": 100 * per_class_ap,
        "count_mae": compute_count_mae(test_records, test_detections, threshold),
    }


def _load_or_compute(path: Path, compute: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def _run_experiment(
    task: _Task, work_dir: Path, train: Callable[[], object], load: Callable[[], DetectFunction]
) -> dict[str, float]:
    timing = _load_or_compute(work_dir / "training.json", partial(_time_training, train))
    return timing | _load_or_compute(work_dir / "metrics.json", lambda: _evaluate(load(), task.dataset))


def _detect_with_peer(model: Any, input_size: int, image_path: Path, is_class_agnostic: bool) -> ImageDetections:
    (result,) = model(
        image_path, imgsz=input_size, conf=MIN_EVALUATION_SCORE, agnostic_nms=is_class_agnostic, verbose=False
    )
    return [(result.names[int(class_id)], score, box) for *box, score, class_id in result.boxes.data.tolist()]


def _detect_with_fruitnet(detector: Detector, image_path: Path, is_class_agnostic: bool) -> ImageDetections:
    detections = detector(image_path)
    return list(detections if is_class_agnostic else detections.expand_classes(MIN_EVALUATION_SCORE))


def _run_peer(task: _Task, initial_weights_path: Path, input_size: int) -> dict[str, float]:
    work_dir = task.directory / f"yolo11n-{input_size}-{task.minutes:g}min"
    arguments = (initial_weights_path, task.directory / "data" / "data.yaml", work_dir, input_size, task.minutes)
    # An epoch of a few images is shorter than the validation and the checkpoint that would follow it.
    train = partial(ultralytics_baseline.train_model, *arguments, validate_each_epoch=not task.is_subset)

    def load() -> DetectFunction:
        return partial(_detect_with_peer, ultralytics_baseline.load_model(work_dir / "weights" / "best.pt"), input_size)

    return _run_experiment(task, work_dir, train, load)


def _run_fruitnet(task: _Task, model_name: str) -> dict[str, float]:
    work_dir = task.directory / f"{model_name}-{task.minutes:g}min"
    options = ["--work-dir", work_dir, "--minutes", task.minutes, "--device", "cpu", "--overwrite"]
    train = partial(run_mmfruit, "train", model_name, "--data", task.directory / "data", *options)

    def load() -> DetectFunction:
        detector = mmfruit.load(work_dir / "best.pth", device="cpu", score=MIN_EVALUATION_SCORE)
        return partial(_detect_with_fruitnet, detector)

    return _run_experiment(task, work_dir, train, load)


def _list_peer_sizes(dataset: AnnotatedDataset) -> list[int]:
    max_long_edge = max(max(record.width, record.height) for record in dataset.records)
    large_size = min(_MAX_PEER_SIZE, max_long_edge)
    return [ceil(size / 32) * 32 for size in (large_size, _SMALL_PEER_SIZE_RATIO * large_size)]


def _iter_tasks(args: argparse.Namespace, data_root: Path) -> Iterator[_Task]:
    """Yield the tasks on `data_root`, after writing their training data in a format that both models read."""
    dataset = split_for_training(load_dataset(data_root))
    records_by_name = {data_root.name: list(dataset.records)}
    if args.images:
        train_records = dataset.select_split("train")
        val_records = dataset.select_split("val")[:_SUBSET_VAL_COUNT]
        records_by_name = {}
        for seed in range(args.draws):
            indices = np.random.default_rng(seed).choice(len(train_records), args.images, replace=False)
            name = f"{data_root.name}-{args.images}-images-{seed}"
            records_by_name[name] = [train_records[index] for index in indices] + val_records
    for (name, records), minutes in product(records_by_name.items(), args.minutes):
        directory = args.work_dir / name
        if not (directory / "data").exists():
            write_dataset(records, dataset.classes, directory / "data", "yolo")
        yield _Task(dataset, directory, minutes, bool(args.images))


def _compare_models(args: argparse.Namespace, task: _Task) -> Iterator[list[str]]:
    results = {}
    for model_name in args.models:
        if model_name == "yolo11n":
            input_sizes = args.peer_sizes or _list_peer_sizes(task.dataset)
            results_by_size = {size: _run_peer(task, args.peer_weights, size) for size in input_sizes}
            best_size = max(results_by_size, key=lambda size: results_by_size[size]["val_score"])
            results[f"YOLO11n at {best_size}"] = results_by_size[best_size]
        else:
            results[model_name] = _run_fruitnet(task, model_name)
    for name, result in results.items():
        yield [task.directory.name, name, *(f"{result[key]:.{2 if key == 'count_mae' else 1}f}" for key in _COLUMNS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_dir", type=lambda name: Path(name).resolve())
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--peer-weights", type=Path, default=Path("yolo11n.pt"))
    parser.add_argument("--peer-sizes", type=int, nargs="+", help="default: 640 or the images' size, and 0.65 of it")
    parser.add_argument("--models", nargs="+", default=["fruitnet", "yolo11n"])
    parser.add_argument("--minutes", type=float, nargs="+", default=[10])
    parser.add_argument("--images", type=int, help="train on this many random images")
    parser.add_argument("--draws", type=int, default=3, help="the number of random training sets, with --images")
    args = parser.parse_args()

    rows: list[list[str]] = []
    with redirect_stdout(sys.stderr):
        for data_root in args.data:
            for task in _iter_tasks(args, data_root):
                rows += _compare_models(args, task)
    print(describe_machine())
    print(format_markdown_table(["Data", "Model", *_COLUMNS.values()], rows))


if __name__ == "__main__":
    main()

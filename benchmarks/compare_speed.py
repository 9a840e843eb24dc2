"""Images per second, from file to boxes: FruitNet's exports against Ultralytics' YOLO11n and YOLO26n.

    python benchmarks/compare_speed.py WORK_DIR DATA... [--large DIR_OF_12_MP_IMAGES]

WORK_DIR holds the 10-minute runs of compare_yolo11.py. YOLO11n has the input size that scored higher on val there.
YOLO26n, with random weights at 640, and the large images are timed with the first dataset. Each peer runs in float32,
in the fastest of its ONNX Runtime and OpenVINO formats, with a square or a rectangular input.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import mmfruit
import ultralytics_baseline
from coco_reference import compute_coco_ap
from mmfruit.data.loader import load_dataset
from mmfruit.runtime.base_detector import MIN_EVALUATION_SCORE, Detector
from mmfruit.runtime.benchmark import describe_machine
from mmfruit.runtime.inputs import find_images
from timing import (
    Workload,
    build_stream_workload,
    describe_reduced_decode_recall,
    detect_sequentially,
    format_markdown_table,
    measure_throughputs,
    run_mmfruit,
)

_YOLO26_INPUT_SIZE = 640
# The images on which each peer's fastest format is selected.
_SELECTION_IMAGE_COUNT = 10
_MODEL_NAMES = ("float32", "INT8", "YOLO11n", "YOLO26n")


def _export_fruitnet(work_dir: Path, data_root: Path) -> dict[str, Detector]:
    options_by_precision: dict[str, list[object]] = {"float32": [], "INT8": ["--int8", "--data", data_root]}
    detectors = {}
    for precision, options in options_by_precision.items():
        export_path = work_dir / f"{precision}.onnx"
        if not export_path.exists():
            run_mmfruit("export", work_dir / "best.pth", export_path, *options)
        detectors[precision] = mmfruit.load(export_path)
    return detectors


def _export_yolo11(directory: Path, image_paths: Sequence[Path]) -> Any:
    metrics_paths = directory.glob("yolo11n-*-10min/metrics.json")
    work_dir = max(metrics_paths, key=lambda path: json.loads(path.read_text())["val_score"]).parent
    input_size = int(work_dir.name.split("-")[1])
    return ultralytics_baseline.export_fastest(work_dir / "weights" / "best.pt", input_size, image_paths)[1]


def _measure_rows(
    title: str,
    detectors: Mapping[str, Detector],
    peers: Mapping[str, Any],
    image_paths: Sequence[Path],
    work_dir: Path,
    rounds: int,
) -> Iterator[list[str]]:
    # Ultralytics streams the images that a text file lists.
    list_path = work_dir / "images.txt"
    list_path.write_text("\n".join(str(image_path.resolve()) for image_path in image_paths))
    models: dict[str, Any] = {**detectors, **peers}
    sequential: dict[str, Workload] = {
        name: partial(detect_sequentially, model, image_paths) for name, model in models.items()
    }
    streamed = {name: build_stream_workload(detector.stream, image_paths) for name, detector in detectors.items()}
    streamed |= {name: build_stream_workload(peer, list_path, stream=True) for name, peer in peers.items()}
    for mode, workloads in (("one at a time", sequential), ("as a stream", streamed)):
        throughputs = measure_throughputs(workloads, len(image_paths), rounds)
        cells = {name: f"{throughput:.1f}" for name, throughput in throughputs.items()}
        for name in peers:
            cells[name] += f" ({throughputs['float32'] / throughputs[name]:.2f}x)"
        yield [f"{title}, {mode}", *(cells.get(name, "") for name in _MODEL_NAMES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_dir", type=lambda name: Path(name).resolve())
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--large", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="the number of timed passes over the images")
    args = parser.parse_args()

    rows: list[list[str]] = []
    notes = []
    with redirect_stdout(sys.stderr):
        for data_root in args.data:
            directory = args.work_dir / data_root.name
            dataset = load_dataset(data_root)
            records = dataset.select_split("test")
            image_paths = [record.path for record in records]
            selection_paths = image_paths[:_SELECTION_IMAGE_COUNT]
            detectors = _export_fruitnet(directory / "fruitnet-10min", data_root)
            for precision, detector in detectors.items():
                detections = [list(detector(image_path, MIN_EVALUATION_SCORE)) for image_path in image_paths]
                ap50, ap = compute_coco_ap(records, detections, dataset.classes)
                notes.append(f"{data_root.name}, {precision}: test AP50 {100 * ap50:.1f}, AP {100 * ap:.1f}")

            peers = {"YOLO11n": _export_yolo11(directory, selection_paths)}
            is_first = data_root == args.data[0]
            if is_first:
                _, peers["YOLO26n"] = ultralytics_baseline.export_fastest_untrained(
                    directory, _YOLO26_INPUT_SIZE, selection_paths
                )
            rows += _measure_rows(data_root.name, detectors, peers, image_paths, directory, args.rounds)
            if is_first and args.large:
                large_paths = find_images([args.large])[0]
                rows += _measure_rows(args.large.name, detectors, peers, large_paths * 2, directory, args.rounds)
                notes.append(describe_reduced_decode_recall(directory / "fruitnet-10min" / "float32.onnx", large_paths))
    print(describe_machine())
    print(format_markdown_table(["Images per second", *_MODEL_NAMES], rows))
    print("\n".join(notes))


if __name__ == "__main__":
    main()

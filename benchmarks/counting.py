"""`mmfruit count`: its errors, its latency, its speed beside Ultralytics' `ObjectCounter`, and its memory.

The benchmarks that take `--weights` by default use the model that `train` leaves in WORK_DIR. `speed` and `video` need
`pip install ultralytics onnxslim lap shapely`, and `latency` and `memory` need Mosquitto.
"""

import argparse
import collections
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, cast

import cv2
import numpy as np

import live_counting
import mmfruit
from live_counting import Table
from mmfruit.counting import Counter, Event
from mmfruit.counting.pipeline import CountingPipeline
from mmfruit.counting.video_sources import detect_in_video_file
from mmfruit.data.loader import load_dataset
from mmfruit.media.image_io import read_image
from mmfruit.media.video_io import read_frames
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.benchmark import describe_machine
from mmfruit.structures.detections import Detections
from mmfruit.utils.table import format_table
from synthetic_belt import CLASSES, Belt, write_video
from timing import measure_throughputs, run_mmfruit

# The column titles of `_format_errors`.
_ERROR_COLUMNS = ("count", "missed", "twice", "wrong grades", "diameter error: median", "p95", "within 3%")
# The name of the export that `train` writes.
_EXPORT_NAME = "belt.onnx"
# The options of the belts that `accuracy` renders.
_RENDERED_BELTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "two opposite lanes": {"opposite_lanes": True},
    "30 degrees of perspective": {"tilt_degrees": 30},
}
# For each scenario, the options of the belt and those of the simulated detector.
_SCENARIOS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "plain": ({}, {}),
    "two opposite lanes": ({"opposite_lanes": True}, {}),
    "30 degrees of perspective": ({"tilt_degrees": 30}, {}),
    "one false positive a frame": ({}, {"false_positive_count": 1}),
    "camera shake of 0.15 widths": ({"shake": 0.15}, {}),
    "fruit slips by 0.2 widths": ({"slip": 0.2}, {}),
    "all of these": (
        {"opposite_lanes": True, "tilt_degrees": 30, "shake": 0.15, "slip": 0.2},
        {"false_positive_count": 1},
    ),
}


def train_belt_model(args: argparse.Namespace) -> Table:
    """Train a FruitNet on 100 frames of another belt, and export it. The checkpoint stays, for an INT8 export."""
    data_root = args.work_dir / "images"
    if not data_root.exists():
        Belt(seed=0, fruit_count=1500).write_yolo_dataset(data_root, 100)
    export_path = args.work_dir / _EXPORT_NAME
    with TemporaryDirectory(dir=args.work_dir) as run_directory:
        run_mmfruit("train", "fruitnet", "--data", data_root, "--work-dir", run_directory, "--epochs", args.epochs)
        checkpoint_path = Path(run_directory, "best.pth").replace(export_path.with_suffix(".pth"))
    run_mmfruit("export", checkpoint_path, export_path)
    detector = mmfruit.load(export_path)
    return [["export", "input", "threshold"], [str(export_path), str(detector.input_size), f"{detector.score:.2f}"]]


def measure_tracking(args: argparse.Namespace) -> Table:
    """Count simulated detections in several scenarios, with default settings."""
    detector = cast(Detector, SimpleNamespace(classes=CLASSES, score=0.5))
    rows = [[f"{args.fruit} fruit", *_ERROR_COLUMNS]]
    for name, (belt_options, detector_options) in _SCENARIOS.items():
        belt = Belt(args.seed, args.fruit, **belt_options)
        events = belt.count_simulated_detections(Counter(detector, belt.line), **detector_options)
        rows.append([name, *_format_errors(belt, events)])
    return rows


def measure_accuracy(args: argparse.Namespace) -> Table:
    """Count videos of generated belts with a trained model, by default and by each grading rule."""
    detector = mmfruit.load(args.weights, tile=False)
    rng = np.random.default_rng(args.seed)
    rows = [[f"{args.fruit} fruit", *_ERROR_COLUMNS]]
    for name, belt_options in _RENDERED_BELTS.items():
        belt = Belt(args.seed, args.fruit, **belt_options)
        video_path = write_video(args.work_dir / "belt.mp4", belt.render_frames(), belt.size)
        score_threshold = Counter(detector, belt.line).score
        frames = [detections for _, detections in detect_in_video_file(video_path, detector, score_threshold)]
        runs: list[tuple[str, list[Detections], list[str] | None]] = [(name, frames, None)]
        if not belt_options:
            runs.append(("plain, --defects rotten", frames, ["rotten"]))
            runs.append(("plain, --rule vote", frames, []))
            runs.append(("one false positive a frame", [belt.add_false_positive(item, rng) for item in frames], None))
        for title, run_frames, defects in runs:
            counter = Counter(detector, belt.line, defects)
            events = [event for detections in run_frames for event in counter.add(detections)]
            rows.append([title, *_format_errors(belt, events)])
    return rows


def measure_video(args: argparse.Namespace) -> Table:
    """Count a real video, beside Ultralytics' `ObjectCounter` with its default settings."""
    counter = Counter(mmfruit.load(args.weights, tile=False), args.line)
    events = _count_video(counter, args.video)
    counts_by_method = {f"mmfruit, {args.weights}": dict(collections.Counter(event.direction for event in events))}
    if args.peer_weights:
        peer = _create_object_counter(args.peer_weights, args.line)
        for frame in read_frames(args.video):
            peer(np.ascontiguousarray(frame.image))
        counts_by_method[f"ObjectCounter, {args.peer_weights.name}"] = {"in": peer.in_count, "out": peer.out_count}
    rows = [[method, str(sum(counts.values())), str(counts)] for method, counts in counts_by_method.items()]
    return [[args.video.name, "count", "by direction"], *rows]


def measure_speed(args: argparse.Namespace) -> Table:
    """Measure frames per second from a file, beside `ObjectCounter` at the same input size in its fastest format."""
    import ultralytics_baseline

    detector = mmfruit.load(args.weights, tile=False)
    belt = Belt(args.seed, args.fruit)
    video_path = write_video(args.work_dir / "belt.mp4", belt.render_frames(), belt.size)
    image_path = args.work_dir / "frame.jpg"
    cv2.imwrite(str(image_path), belt.render_frame(len(belt.offsets) // 2))
    # Random weights detect nothing, which spares the peer its tracking and drawing.
    peer_path, _ = ultralytics_baseline.export_fastest_untrained(args.work_dir, detector.input_size, [image_path] * 10)
    peer = _create_object_counter(peer_path, belt.line, imgsz=detector.input_size, tracker="bytetrack.yaml")
    workloads = {
        "mmfruit": lambda: _count_video(Counter(detector, belt.line), video_path),
        "peer": lambda: sum(1 for frame in read_frames(video_path) if peer(frame.image)),
    }
    fps, peer_fps = measure_throughputs(workloads, len(belt.offsets)).values()
    header = [f"input {detector.input_size}", "frames a second", f"ObjectCounter, {peer_path.name}", "ratio"]
    return [header, [f"{len(belt.offsets)} frames", f"{fps:.1f}", f"{peer_fps:.1f}", f"{fps / peer_fps:.1f}x"]]


def measure_latency(args: argparse.Namespace) -> Table:
    """Measure the time from a frame to its events' delivery over MQTT and Modbus, at 55 fruit a second."""
    return live_counting.measure_latency(args.weights, args.work_dir, args.seed, args.seconds)


def measure_memory(args: argparse.Namespace) -> Table:
    """Measure the memory of `count` over a long 1280x960 stream, with an event file and both receivers."""
    return live_counting.measure_memory(args.weights, args.work_dir, args.seed, 60 * args.minutes)


def measure_pan(args: argparse.Namespace) -> Table:
    """Count a video that pans across the test images, beside their annotations and their detections."""
    detector = mmfruit.load(args.weights, tile=False)
    records = load_dataset(args.data).select_split("test")
    width = max(record.width for record in records)
    height = max(record.height for record in records)
    images = [read_image(record.path).image for record in records]
    padded_images = [cv2.copyMakeBorder(image, 0, height - len(image), 0, 0, cv2.BORDER_CONSTANT) for image in images]
    blank_image = np.zeros((height, width, 3), np.uint8)
    panorama = np.hstack([blank_image, *padded_images, blank_image])
    frames = (panorama[:, x : x + width].copy() for x in range(0, panorama.shape[1] - width, width // 12))
    counter = Counter(detector, (width / 3, 0, width / 3, height))
    _count_video(counter, write_video(args.work_dir / "pan.mp4", frames, (width, height)))
    counts_by_method = {
        "labels": collections.Counter(box.label for record in records for box in record.boxes),
        "predict": collections.Counter(label for record in records for label in detector(record.path).labels),
        "count": counter.counts,
    }
    rows = [[method, *(str(counts[name]) for name in detector.classes)] for method, counts in counts_by_method.items()]
    return [["", *detector.classes], *rows]


def _count_video(counter: Counter, video_path: Path) -> list[Event]:
    events: list[Event] = []
    frames = detect_in_video_file(video_path, counter.detector, counter.score)
    CountingPipeline(counter, threading.Event()).count_frames(frames, events.append)
    return events


def _format_errors(belt: Belt, events: Sequence[Event]) -> list[str]:
    errors = belt.compute_diameter_errors(events)
    diameter_metrics = [*np.percentile(errors, [50, 95]), np.mean(errors <= 0.03)]
    return [*map(str, belt.evaluate_events(events)), *(f"{value:.1%}" for value in diameter_metrics)]


def _create_object_counter(weights_path: Path, line: Sequence[float], **options: object) -> Any:
    import ultralytics_baseline

    # This configures Ultralytics, so it comes before any other import of it.
    ultralytics_baseline.load_model(weights_path)
    from ultralytics.solutions import ObjectCounter

    # It would warn in each frame without a track.
    logging.getLogger("ultralytics").setLevel(logging.ERROR)
    endpoints = np.reshape(line, (2, 2)).astype(int).tolist()
    return ObjectCounter(model=str(weights_path), region=endpoints, verbose=False, **options)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path)
    subparsers = parser.add_subparsers(required=True)

    def add_benchmark(name: str, function: Callable[..., Table], **defaults: object) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__)
        subparser.set_defaults(measure=function)
        for option, default in defaults.items():
            subparser.add_argument(f"--{option}", type=type(default), default=default, help="default: %(default)r")
        return subparser

    add_benchmark("train", train_belt_model, epochs=20)
    add_benchmark("tracking", measure_tracking, seed=202, fruit=2000)
    add_benchmark("accuracy", measure_accuracy, weights="", seed=202, fruit=2000)
    add_benchmark("speed", measure_speed, weights="", seed=202, fruit=300)
    add_benchmark("latency", measure_latency, weights="", seed=202, seconds=30.0)
    add_benchmark("memory", measure_memory, weights="", seed=202, minutes=60.0)
    video_parser = add_benchmark("video", measure_video, weights="fruit")
    video_parser.add_argument("video", type=Path)
    video_parser.add_argument("--line", type=lambda text: list(map(float, text.split(","))), required=True)
    video_parser.add_argument("--peer-weights", type=Path, help="a checkpoint for `ObjectCounter`")
    add_benchmark("pan", measure_pan, weights="strawberry").add_argument("--data", type=Path, required=True)
    args = parser.parse_args()
    if "weights" in args and not args.weights:
        args.weights = str(args.work_dir / _EXPORT_NAME)
    return args


def main() -> None:
    """Run the benchmark that the command line names, and print its table."""
    args = _parse_arguments()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        rows = args.measure(args)
    print(describe_machine(), format_table(rows), sep="\n")


if __name__ == "__main__":
    main()

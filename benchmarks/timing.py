"""Timing utilities that the benchmarks share."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from time import perf_counter
from typing import Any, NamedTuple

import cv2
import numpy as np
from tabulate import tabulate

import mmfruit
from mmfruit.evaluation.matching import compute_iou_matrix

type Workload = Callable[[], object]

# The IoU from which a detection in a reduced-size decode matches one in the full-size decode.
_MATCH_IOU_THRESHOLD = 0.8


class ProcessMeasurement(NamedTuple):
    """The wall-clock time, peak resident memory and standard output of a process."""

    seconds: float
    peak_mb: float
    stdout: str


def measure_throughputs(workloads: Mapping[str, Workload], num_images: int, rounds: int = 3) -> dict[str, float]:
    """Measure throughput. The workloads are interleaved, so that a change in system load affects them equally.

    Args:
        workloads: The functions to time, by name.
        num_images: The number of images that one call processes.
        rounds: The number of timed calls of each workload, after one warm-up call.

    Returns:
        The median images per second of each workload.
    """
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(1 + rounds):
        for name, workload in workloads.items():
            start_time = perf_counter()
            workload()
            durations[name].append(perf_counter() - start_time)
    return {name: num_images / median(seconds[1:]) for name, seconds in durations.items()}


def format_markdown_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` under `headers` as a Markdown table, for docs/benchmarks.md."""
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def run_mmfruit(*argv: object) -> None:
    """Run `mmfruit` with `argv` in a subprocess that prints to standard error. Exit if its status is above 1."""
    process = subprocess.run([sys.executable, "-m", "mmfruit", *map(str, argv)], stdout=2, check=False)
    if process.returncode > 1:
        sys.exit(process.returncode)


def measure_process(*argv: object) -> ProcessMeasurement:
    """Run Python in a subprocess, and exit if it fails.

    Args:
        *argv: The interpreter's arguments.

    Returns:
        The process's time, memory and output.
    """
    command = [sys.executable, *map(str, argv)]
    environment = os.environ | {"YOLO_OFFLINE": "true"}
    with TemporaryFile("w+", encoding="utf-8") as stdout, TemporaryFile("w+", encoding="utf-8") as stderr:
        start_time = perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if wait_status:
            sys.exit(f"{command} failed:\n{stderr.read()}")
        return ProcessMeasurement(seconds, resource_usage.ru_maxrss / 1024, stdout.read())


def detect_sequentially(detect: Callable[[str], object], image_paths: Sequence[Path]) -> None:
    """Call `detect` on each of `image_paths`, one at a time."""
    for image_path in image_paths:
        detect(str(image_path))


def build_stream_workload(open_stream: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Workload:
    """Return a workload that consumes the iterator `open_stream(*args, **kwargs)`."""
    return lambda: sum(1 for _ in open_stream(*args, **kwargs))


def decode_full_size(image_path: Path) -> Any:
    """Decode `image_path` at its full size, as a BGR array."""
    return cv2.imread(str(image_path))


def describe_reduced_decode_recall(export_path: Path, image_paths: Sequence[Path]) -> str:
    """Measure how many detections are lost by decoding JPEGs at a reduced size.

    Args:
        export_path: An ONNX export.
        image_paths: JPEG files that are much larger than the model's input.

    Returns:
        One line with the fraction of the full-size decode's detections that the reduced one matches.
    """
    detector = mmfruit.load(export_path)
    is_matched = []
    for image_path in image_paths:
        full_detections = detector(decode_full_size(image_path))
        reduced_detections = detector(image_path)
        ious = compute_iou_matrix(full_detections.boxes, reduced_detections.boxes)
        same_class = full_detections.class_ids[:, None] == reduced_detections.class_ids
        is_matched += ((ious >= _MATCH_IOU_THRESHOLD) & same_class).any(1).tolist()
    recall = np.mean(is_matched)
    return f"a reduced decode matches {sum(is_matched)} of the {len(is_matched)} boxes of a full decode ({recall:.1%})"

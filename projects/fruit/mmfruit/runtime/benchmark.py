"""Measuring a detector's latency by stage, and its throughput."""

import platform
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil

from mmfruit.errors import InputError
from mmfruit.runtime.base_detector import Detector
from mmfruit.utils.threads import get_thread_count

STAGES = ("decode", "prepare", "network", "nms")
# Images that are processed before latency is measured.
_NUM_LATENCY_WARMUP_RUNS = 3
# Images that are processed before throughput is measured.
_NUM_STREAM_WARMUP_RUNS = 8


def measure_stage_seconds(detector: Detector, image_paths: Sequence[Path], num_runs: int) -> dict[str, np.ndarray]:
    """Time each stage of detection, one image at a time.

    Args:
        detector: The detector to time.
        image_paths: The images, which are repeated as needed.
        num_runs: The number of images to time.

    Returns:
        For each of `STAGES`, its durations in seconds, of shape (num_runs,).
    """
    stage_seconds = defaultdict(list)
    stage_start = perf_counter()

    def on_stage_end(stage: str) -> None:
        nonlocal stage_start
        stage_end = perf_counter()
        stage_seconds[stage].append(stage_end - stage_start)
        stage_start = stage_end

    for image_path in islice(cycle(image_paths), _NUM_LATENCY_WARMUP_RUNS + num_runs):
        image = detector.read(image_path)
        on_stage_end("decode")
        detector.detect([image], detector.score, on_stage_end)
    return {stage: np.array(stage_seconds[stage][_NUM_LATENCY_WARMUP_RUNS:]) for stage in STAGES}


def compute_fps(stage_seconds: dict[str, np.ndarray]) -> float:
    """Return the median frame rate of `stage_seconds` without decoding, as the YOLOv5s-BQC paper defines FPS."""
    latencies = stage_seconds["prepare"] + stage_seconds["network"] + stage_seconds["nms"]
    return float(1 / np.median(latencies))


def benchmark_detector(detector: Detector, image_paths: Sequence[Path], num_runs: int) -> dict[str, Any]:
    """Measure latency, throughput and memory.

    Args:
        detector: The detector to time.
        image_paths: The images, which are repeated as needed.
        num_runs: The number of images to time.

    Returns:
        The results, as `mmfruit benchmark --json` prints them.
    """
    stage_seconds = measure_stage_seconds(detector, image_paths, num_runs)
    total_seconds = sum(stage_seconds.values())
    milliseconds = {
        stage: {"median": 1000 * float(np.median(seconds)), "p95": 1000 * float(np.percentile(seconds, 95))}
        for stage, seconds in (stage_seconds | {"total": total_seconds}).items()
    }
    _measure_stream_seconds(detector, image_paths, _NUM_STREAM_WARMUP_RUNS)
    return {
        "runs": num_runs,
        "milliseconds": milliseconds,
        "fps": compute_fps(stage_seconds),
        "photos_per_second": num_runs / _measure_stream_seconds(detector, image_paths, num_runs),
        "memory_mb": psutil.Process().memory_info().rss / 1e6,
        "device": detector.describe()["device"],
        "machine": describe_machine(),
    }


def _measure_stream_seconds(detector: Detector, image_paths: Sequence[Path], num_runs: int) -> float:
    start = perf_counter()
    for result in detector.stream(list(islice(cycle(image_paths), num_runs))):
        if isinstance(result, InputError):
            raise result
    return perf_counter() - start


def describe_machine() -> str:
    """Return the processor, the thread count and the operating system, as one line."""
    return f"{_get_processor_name()} ({platform.machine()}), {get_thread_count()} cores, {platform.system()}".strip()


def _get_processor_name() -> str:
    # On Linux, `platform.processor` does not return the model name.
    if platform.system() == "Linux":
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor()

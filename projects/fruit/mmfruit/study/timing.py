"""Measuring FPS from a row's export, on the CPU."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmfruit.runtime.benchmark import compute_fps, describe_machine, measure_stage_seconds
from mmfruit.runtime.onnx_detector import OnnxDetector
from mmfruit.study.results import read_result, write_result

# FPS is the median over this many images.
NUM_TIMED_IMAGES = 20


def update_fps(result_path: Path, export_path: Path, image_paths: Sequence[Path]) -> None:
    """Time an export, and store its FPS in a row file.

    Args:
        result_path: The row file.
        export_path: The row's ONNX export.
        image_paths: The images to time, which are repeated as needed.
    """
    detector = OnnxDetector(export_path, "cpu")
    result = read_result(result_path)
    result.evidence.figures["fps"] = compute_fps(measure_stage_seconds(detector, image_paths, NUM_TIMED_IMAGES))
    write_result(replace(result, machine=describe_machine(), export_backend=detector.backend.name), result_path)

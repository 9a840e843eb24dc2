"""Building and running a test runner."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmdet.registry import METRICS
from mmengine.dist import is_main_process

from mmfruit.apis.config import (
    build_runner,
    copy_trained_input_size,
    init_processes,
    open_distributed_work_dir,
    read_config,
)
from mmfruit.apis.inference import TorchDetector
from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.engine.config.overrides import apply_options
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.evaluator import COLLECT_DEVICE, get_fruit_metric
from mmfruit.engine.resume import StartingPoint
from mmfruit.engine.runner import FruitRunner
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.runtime.base_detector import Detector
from mmfruit.utils.atomic_write import atomic_write


def build_test_runner(config_path: Path, checkpoint_path: Path, options: Mapping[str, Any]) -> FruitRunner:
    """Build a runner that can only test.

    Args:
        config_path: The config file.
        checkpoint_path: The weights, whose input size replaces the config's.
        options: Config overrides, by dotted key.
    """
    cfg = read_config(config_path)
    checkpoint = read_checkpoint(checkpoint_path)
    copy_trained_input_size(cfg, checkpoint, checkpoint_path)
    init_processes(cfg, options)
    with open_distributed_work_dir(options.get("work_dir"), f"test-{config_path.stem}") as work_dir:
        apply_options(cfg, {**options, "work_dir": str(work_dir)})
        for key in ("train_cfg", "train_dataloader", "optim_wrapper", "param_scheduler"):
            cfg[key] = None
        return build_runner(cfg, StartingPoint(str(checkpoint_path), checkpoint))


def run_test(runner: FruitRunner, pickle_path: Path | None = None) -> tuple[list[ImageEvaluation], Detector]:
    """Run the test loop.

    Args:
        runner: What `build_test_runner` returns.
        pickle_path: The file for the predictions, in the format of MMDetection's `DumpDetResults`.

    Returns:
        Each image's ground truth and detections, on rank 0, and the model as a detector.
    """
    metrics = runner.test_evaluator.metrics
    with atomic_write(pickle_path) if pickle_path and is_main_process() else nullcontext(pickle_path) as temporary_path:
        if temporary_path:
            dump_cfg = {
                "type": "DumpDetResults",
                "out_file_path": str(temporary_path),
                "collect_device": COLLECT_DEVICE,
            }
            metrics.append(METRICS.build(dump_cfg))
        runner.test(print_metrics=False)
    detector = TorchDetector(runner.detector, build_detector_config(runner.cfg), runner.checkpoint_metadata)
    return get_fruit_metric(runner.test_evaluator).image_evaluations, detector


def is_prediction_dump(path: Path) -> bool:
    """Return whether `path` is a pickle that `run_test` wrote. Its bytes decide, since unpickling can run code."""
    with path.open("rb") as file:
        head = file.read(2**20)
    return head.startswith(b"\x80") and b"mmfruit." in head and b"pred_instances" in head

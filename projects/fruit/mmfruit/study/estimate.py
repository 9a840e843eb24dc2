"""Estimating a job's duration from a few training steps."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from mmengine.hooks import Hook

from mmfruit.apis.inference import TorchDetector
from mmfruit.apis.train import build_train_runner
from mmfruit.engine.checkpoint import CheckpointMetadata
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.runtime.benchmark import compute_fps, measure_stage_seconds
from mmfruit.study.runner import Job

_NUM_WARMUP_STEPS = 2
_NUM_TIMED_STEPS = 4


class DurationEstimate(NamedTuple):
    """The estimated duration of a job's stages, and of its half-budget run."""

    train_seconds: float
    test_seconds: float
    half_budget_seconds: float

    def sum_remaining(self, job: Job, convergence_test: bool) -> float:
        """Return the seconds of the stages that `job` has left. Its half-budget run counts with `convergence_test`."""
        seconds = 0 if job.is_finished else self.test_seconds
        if job.weights_job:
            return seconds
        if not job.is_finished:
            seconds += self.train_seconds
        half_budget_job = job.half_budget_job
        if convergence_test and job.needs_half_budget_run and half_budget_job and not half_budget_job.is_finished:
            seconds += self.half_budget_seconds
        return seconds


class _StepTimerHook(Hook):
    """Records when each training step ends, and interrupts training after the timed steps."""

    class Finished(Exception):
        pass

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.end_times.append(perf_counter())
        if len(self.end_times) == _NUM_WARMUP_STEPS + _NUM_TIMED_STEPS:
            raise self.Finished


def estimate_duration(job: Job) -> DurationEstimate:
    """Time a few steps and images, and extrapolate. A frozen stage is timed as if it were not frozen.

    Args:
        job: The job to estimate. Nothing is written to its directory.

    Returns:
        The seconds that each stage takes.
    """
    start_time = perf_counter()
    dataset = job.data.dataset
    training_job = job.training_job
    cfg = training_job.read_config()
    timer = _StepTimerHook()
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        data = job.data._replace(fold_directory=job.data.fold_directory and Path(temporary_directory, "fold"))
        overrides = {
            "data_root": data.prepare_data_root(),
            "work_dir": str(Path(temporary_directory, "run")),
            "custom_hooks": [hook for hook in cfg.get("custom_hooks") or [] if hook["type"] != "UnfreezeHook"],
            # So that no validation runs before the timer interrupts.
            "train_cfg.max_epochs": 1000,
            "train_cfg.validations": 1,
        }
        runner = build_train_runner(training_job.config_path, training_job.options | overrides, job.recipe)
        runner.register_hook(timer)
        with suppress(_StepTimerHook.Finished):
            runner.train()
    startup_seconds = timer.end_times[0] - start_time
    step_seconds = float(np.median(np.diff(timer.end_times[_NUM_WARMUP_STEPS - 1 :])))

    metadata = CheckpointMetadata(score_threshold=1.0)
    detector = TorchDetector(runner.detector, build_detector_config(runner.cfg), metadata)
    image_seconds = 1 / compute_fps(measure_stage_seconds(detector, [dataset.records[0].path], _NUM_TIMED_STEPS))

    def compute_train_seconds(num_epochs: int) -> float:
        num_steps = num_epochs * len(runner.train_dataloader)
        num_validations = min(num_epochs, cfg.train_cfg.get("validations") or num_epochs)
        num_val_images = num_validations * len(dataset.filter_split("val"))
        return startup_seconds + num_steps * step_seconds + num_val_images * image_seconds

    max_epochs = cfg.train_cfg.max_epochs
    test_seconds = len(dataset.filter_split("test")) * image_seconds
    return DurationEstimate(compute_train_seconds(max_epochs), test_seconds, compute_train_seconds(max_epochs // 2))

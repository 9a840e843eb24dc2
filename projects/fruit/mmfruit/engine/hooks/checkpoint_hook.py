"""Saving a run's checkpoints."""

from collections.abc import Sequence
from itertools import cycle, islice
from math import sqrt
from pathlib import Path
from time import monotonic
from typing import Any, override

import mmengine
from mmdet.registry import HOOKS
from mmengine.dist import broadcast, master_only
from mmengine.hooks import CheckpointHook
from PIL import ImageColor

from mmfruit.engine.checkpoint import Checkpoint, CheckpointMetadata, write_checkpoint
from mmfruit.engine.config.dump import build_inference_config, format_config
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.config.validation import LOCAL_KEYS
from mmfruit.engine.hooks.finite_loss_hook import create_divergence_error
from mmfruit.engine.resume import get_random_state
from mmfruit.engine.run_files import write_history_file
from mmfruit.evaluation.average_precision import UNTUNED_THRESHOLD
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.work_dir import (
    BEST_CHECKPOINT,
    CURVES_FILE,
    LAST_CHECKPOINT,
    LAST_CHECKPOINT_POINTER,
    START_CHECKPOINT,
)
from mmfruit.visualization.palette import CLASS_COLORS
from mmfruit.visualization.plots import plot_history

# One row of metrics per validation.
type History = list[dict[str, float]]

# The message hub's entries that this project's hooks need after a resume.
_RESUMED_INFO_KEYS = ("history", "unfrozen")
# On fewer val images, AP varies more between validations than training improves it.
_MIN_SELECTION_IMAGE_COUNT = 10
# The variation of AP50 + AP between equally good checkpoints, times the square root of the number of val images.
_SCORE_NOISE = 0.2


@HOOKS.register_module()
class FruitCheckpointHook(CheckpointHook):
    """Saves checkpoints atomically: at the start, after each validation, and periodically.

    It runs after validation and the plateau scheduler's step, so that a resumed run repeats neither.
    `select_best_validation` selects the best checkpoint.

    Args:
        seconds: The minimum interval between the periodic checkpoints, which are saved at the end of an epoch.
    """

    def __init__(self, seconds: float = 60) -> None:
        super().__init__()
        self.seconds = seconds
        self._last_save_time = monotonic()
        self._validation_start_time = monotonic()

    @override
    def before_train(self, runner: Any) -> None:
        """Replaces the parent's, which sets up remote storage and numbered files."""
        if not runner.resumed:
            self._save_checkpoints(runner, is_best=False, name=START_CHECKPOINT)

    @override
    def before_val_epoch(self, runner: Any) -> None:
        """Give every rank the BatchNorm statistics of rank 0, so that the metrics are those of the saved weights."""
        for buffer in runner.detector.buffers():
            broadcast(buffer)

    @override
    def after_train_epoch(self, runner: Any) -> None:
        """Saves nothing, because it is not yet known whether a validation follows."""

    def after_budget_epoch(self, runner: Any) -> None:
        """Called by `BudgetLoop`, once it has decided whether to validate."""
        self._validation_start_time = monotonic()
        if not runner.train_loop.validation_due and monotonic() - self._last_save_time >= self.seconds:
            self._save_checkpoints(runner, is_best=False)

    @override
    def after_val_epoch(self, runner: Any, metrics: dict[str, float]) -> None:
        message_hub = runner.message_hub
        if "train/loss" not in message_hub.log_scalars:  # `Runner.val`, outside of training.
            return
        loop = runner.train_loop
        history = message_hub.get_info("history", [])
        learning_rates = runner.optim_wrapper.get_lr()
        row = {
            "epoch": runner.epoch,
            "minutes": loop.seconds_used / 60,
            "lr": learning_rates.get("base_lr", learning_rates["lr"])[0],
            "loss": message_hub.get_scalar("train/loss").mean(len(loop.dataloader)),
            **metrics,
        }
        history = [*history, {key: float(value) for key, value in row.items()}]
        message_hub.update_info("history", history)
        best_row = select_best_validation(history, len(runner.val_dataloader.dataset))
        self._save_checkpoints(runner, is_best=best_row is history[-1])
        loop.validation_seconds = monotonic() - self._validation_start_time

    @master_only
    def _save_checkpoints(self, runner: Any, is_best: bool, name: str = LAST_CHECKPOINT) -> None:
        work_dir = Path(runner.work_dir)
        state_dict = runner.detector.state_dict()
        if not all(tensor.isfinite().all() for tensor in state_dict.values()):
            raise create_divergence_error(runner, "a weight")
        history = runner.message_hub.get_info("history", [])
        checkpoint: Checkpoint = {"meta": build_checkpoint_meta(runner, history), "state_dict": state_dict}
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        if is_best:
            # After `EMAHook`, `state_dict` holds the average, and `ema_state_dict` the weights that are being trained.
            best_checkpoint = {key: value for key, value in checkpoint.items() if key != "ema_state_dict"}
            write_checkpoint(best_checkpoint, work_dir / BEST_CHECKPOINT)
        if history:
            write_history_file(work_dir, history)
        # Before the checkpoint that marks the run as finished, so that a finished run has all its files.
        if runner.train_loop.finished:
            plot_history(history, work_dir / CURVES_FILE)
        write_checkpoint(checkpoint | _get_training_state(runner), work_dir / name)
        if name == LAST_CHECKPOINT:
            (work_dir / START_CHECKPOINT).unlink(missing_ok=True)
            # A relative path, so that the directory can be moved.
            write_text(work_dir / LAST_CHECKPOINT_POINTER, LAST_CHECKPOINT)
        self._last_save_time = monotonic()


def select_best_validation(history: History, val_image_count: int) -> dict[str, float]:
    """Return the row of `history` that `best.pth` was saved at, in a run that validates on `val_image_count` images.

    It is the latest row whose AP50 + AP is within noise of the highest. An earlier checkpoint has had less training and
    a higher learning rate, so a small lead on val is more likely noise than a better model.
    """
    if val_image_count < _MIN_SELECTION_IMAGE_COUNT:
        return history[-1]
    min_score = max(map(_compute_selection_score, history)) - _SCORE_NOISE / sqrt(val_image_count)
    return next(row for row in reversed(history) if _compute_selection_score(row) >= min_score)


def _compute_selection_score(row: dict[str, float]) -> float:
    return row["ap50"] + row["ap"]


def _get_training_state(runner: Any) -> Checkpoint:
    runtime_info = runner.message_hub.runtime_info
    resumed_info = {key: runtime_info[key] for key in _RESUMED_INFO_KEYS if key in runtime_info}
    resumed_keys = dict.fromkeys(resumed_info, True)
    return {
        "message_hub": {"log_scalars": {}, "runtime_info": resumed_info, "resumed_keys": resumed_keys},
        "optimizer": runner.optim_wrapper.state_dict(),
        "param_schedulers": [scheduler.state_dict() for scheduler in runner.param_schedulers or []],
        "budget": runner.train_loop.state_dict(),
        "random_state": get_random_state(),
    }


def _build_palette(classes: Sequence[str]) -> list[tuple[int, ...]]:
    return [ImageColor.getrgb(color) for color in islice(cycle(CLASS_COLORS), len(classes))]


def build_checkpoint_meta(runner: Any, history: History) -> dict[str, Any]:
    """Return the `meta` of a checkpoint of `runner`, whose last row of `history` gives the score threshold."""
    detector_cfg = build_detector_config(runner.cfg)
    metadata = CheckpointMetadata(
        score_threshold=history[-1]["score_threshold"] if history else UNTUNED_THRESHOLD,
        image_splits=runner.image_splits,
        run_config={key: value for key, value in runner.cfg.to_dict().items() if key not in LOCAL_KEYS},
        detector_config=detector_cfg.to_dict(),
    )
    inference_cfg = build_inference_config(detector_cfg, metadata.score_threshold, ["mmfruit.plugins"])
    return {
        "epoch": runner.epoch,
        "iter": runner.iter,
        "seed": runner.seed,
        "mmengine_version": mmengine.__version__,
        "dataset_meta": {"palette": _build_palette(metadata.classes), **runner.train_dataloader.dataset.metainfo},
        # For `DetInferencer(weights=...)`. This project never reads it.
        "cfg": format_config(inference_cfg),
        "mmfruit": metadata.to_dict(),
    }

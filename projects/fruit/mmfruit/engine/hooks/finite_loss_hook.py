"""Stopping a diverged run."""

from math import isfinite
from typing import Any, override

from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmfruit.errors import InputError


@HOOKS.register_module()
class FiniteLossHook(Hook):
    """Stops the run at a NaN or infinite loss, before a checkpoint is saved from it."""

    priority = "VERY_HIGH"

    @override
    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not isfinite(outputs["loss"].item()):
            raise create_divergence_error(runner, "the loss")


def create_divergence_error(runner: Any, subject: str) -> InputError:
    """Return the error for a run in which `subject`, such as "the loss", is not finite."""
    suggested_lr = runner.cfg.optim_wrapper.optimizer.lr / 10
    return InputError(
        runner.work_dir,
        f"{subject} became NaN or infinite at step {runner.iter + 1} and nothing from it was saved; "
        f"try --cfg-options optim_wrapper.optimizer.lr={suggested_lr:g}",
    )

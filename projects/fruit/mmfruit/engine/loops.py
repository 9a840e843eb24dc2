"""The training loop, whose progress is a fraction of a budget in epochs or minutes, and the validation loop."""

from math import ceil, floor
from time import monotonic
from typing import Any, override

import torch
from mmengine.dist import all_reduce
from mmengine.logging import HistoryBuffer
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, ValLoop

from mmfruit.engine.config.build_errors import translate_forward_error
from mmfruit.engine.distributed import broadcast_from_rank_zero
from mmfruit.errors import InputError

# Reserved from a budget in minutes for the last checkpoint and the plots.
_RESERVED_SECONDS = 3


@LOOPS.register_module()
class BudgetLoop(EpochBasedTrainLoop):
    """MMEngine's epoch-based loop, with a budget in epochs or in wall time.

    Args:
        runner: The runner.
        dataloader: The training dataloader, or its config.
        max_epochs: The budget in epochs.
        minutes: The budget in minutes of wall time. If set, it replaces `max_epochs`.
        validations: The approximate number of evenly spaced validations. None validates after every epoch.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: Any,
        max_epochs: int,
        minutes: float | None = None,
        validations: int | None = None,
    ) -> None:
        if max_epochs < 1 or (minutes is not None and not minutes > 0):
            raise InputError("train_cfg", f"max_epochs and minutes must be above zero, got {max_epochs} and {minutes}")
        super().__init__(runner, dataloader, max_epochs)
        self.minutes = minutes
        self.validations = validations
        self.progress = 0.0
        self.validation_due = False
        self.validation_seconds = 0.0
        # The values of `progress` and `seconds_used` when `run` was called.
        self._initial_progress = 0.0
        self._initial_seconds = 0.0

    @property
    def finished(self) -> bool:
        return self.progress >= 1

    @property
    def seconds_used(self) -> float:
        """The time since the command started, plus the time that the run used before it was resumed."""
        return monotonic() - self.runner.started

    def state_dict(self) -> dict[str, float]:
        return {"progress": self.progress, "seconds": self.seconds_used}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.progress = state["progress"]
        self.runner.started -= state["seconds"]

    @override
    def run(self) -> Any:
        self._initial_progress = self.progress
        self._initial_seconds = self.seconds_used
        self.runner.message_hub.update_info("progress", self.progress)
        self._update_totals()
        return super().run()

    @override
    def run_epoch(self) -> None:
        previous_progress = self.progress
        super().run_epoch()
        self._update_totals()
        if self.validations and not self.finished:
            self.validation_due = floor(self.progress * self.validations) > floor(previous_progress * self.validations)
        else:
            self.validation_due = True
        self.runner.call_hook("after_budget_epoch")

    @override
    def run_iter(self, idx: int, data_batch: Any) -> None:
        # Workers have prefetched batches, and the ranks may differ in how many.
        if self.minutes is not None and self.finished:
            return
        self.runner.message_hub.update_info("progress", self.progress)
        try:
            super().run_iter(idx, data_batch)
        except (RuntimeError, TypeError, ValueError, AssertionError, LookupError, AttributeError) as error:
            # Layers that do not fit together, as with a wrong `in_channels`, fail on the first batch.
            input_error = translate_forward_error(error, self.runner.detector) if self.iter == 0 else None
            if input_error is None:
                raise
            self.runner.logger.info("The first batch failed.", exc_info=True)
            raise input_error from error
        if self.minutes is None:
            self.progress = (self.epoch + (idx + 1) / len(self.dataloader)) / self.max_epochs
        else:
            # All ranks use rank 0's clock, or one would block on another that has stopped.
            self.progress = broadcast_from_rank_zero(self._compute_time_progress(self.minutes))
            self.dataloader.batch_sampler.stopped = self.finished

    def _compute_time_progress(self, minutes: float) -> float:
        end_seconds = minutes * 60 - _RESERVED_SECONDS - self.validation_seconds
        elapsed_fraction = (self.seconds_used - self._initial_seconds) / max(end_seconds - self._initial_seconds, 1e-9)
        progress = self._initial_progress + (1 - self._initial_progress) * elapsed_fraction
        return min(1.0, max(self.progress, progress))

    @override
    def _decide_current_val_interval(self) -> None:
        self.val_interval = 1 if self.validation_due else self.epoch + 1

    def set_batch_size(self, batch_size: int) -> None:
        """Use `batch_size` from the next epoch on."""
        self.dataloader.batch_sampler.batch_size = batch_size
        self._update_totals()

    def _update_totals(self) -> None:
        """Update `max_epochs` and `max_iters`, which MMEngine computes only once."""
        if self.minutes is not None:
            estimated_epochs = ceil(self.epoch / self.progress) if self.progress else 0
            self._max_epochs = self.epoch if self.finished else max(estimated_epochs, self.epoch + 1)
        self._max_iters = self.iter + (self._max_epochs - self.epoch) * len(self.dataloader)
        self.runner.optim_wrapper.initialize_count_status(self.runner.model, self.iter, self._max_iters)
        self.runner.message_hub.update_info_dict({"max_epochs": self._max_epochs, "max_iters": self._max_iters})


@LOOPS.register_module()
class LossValLoop(ValLoop):
    """Validation that also reports `val_loss`, which MMDetection's detectors do not."""

    @override
    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        detector = self.runner.detector
        losses = detector(**detector.data_preprocessor(data_batch, False), mode="loss")
        total_loss = detector.parse_losses(losses)[0]
        batch_size = len(data_batch["inputs"])
        # Otherwise the ranks would reduce their learning rates at different epochs.
        all_reduce(total_loss, "mean")
        # `ValLoop` averages this buffer into the `val_loss` metric.
        self.val_loss.setdefault("val_loss", HistoryBuffer()).update(total_loss.item() * batch_size, batch_size)
        super().run_iter(idx, data_batch)

"""Progress-based learning rate schedulers."""

from math import cos, pi
from typing import Any, override

from mmengine.logging import MessageHub
from mmengine.optim import ReduceOnPlateauLR
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.registry import PARAM_SCHEDULERS

# The first step's learning rate, as a fraction of the base one.
_INITIAL_WARMUP_FACTOR = 0.02
# The next step divides by the factor, so it must not be zero.
_MIN_FACTOR = 1e-6


@PARAM_SCHEDULERS.register_module()
class BudgetCosineLR(_ParamScheduler):
    """Linear warm-up and cosine decay, as functions of the progress that `BudgetLoop` reports.

    Args:
        optimizer: The optimizer or its wrapper.
        warmup: The fraction of the budget that the warm-up takes.
        final: The last learning rate, as a fraction of the base one.
    """

    def __init__(self, optimizer: Any, warmup: float = 0, final: float = 0, **_schedule_length: Any) -> None:
        self.warmup = warmup
        self.final = final
        self.factor = 1.0
        super().__init__(optimizer, "lr", by_epoch=False)

    @override
    def _get_value(self) -> list[float]:
        progress = MessageHub.get_current_instance().get_info("progress", 0.0)
        warmup_factor = min(1, _INITIAL_WARMUP_FACTOR + progress / self.warmup) if self.warmup else 1
        decay_factor = self.final + (1 - self.final) * (1 + cos(pi * progress)) / 2
        # Applied as a ratio, so that it combines with the factor of `UnfreezeHook`.
        previous_factor = self.factor
        self.factor = max(warmup_factor * decay_factor, _MIN_FACTOR)
        return [group["lr"] * self.factor / previous_factor for group in self.optimizer.param_groups]


@PARAM_SCHEDULERS.register_module()
class PlateauLR(ReduceOnPlateauLR):
    """`ReduceOnPlateauLR` without an `end`, which would stop it at the epoch count that was estimated at the start."""

    def __init__(self, optimizer: Any, **options: Any) -> None:
        super().__init__(optimizer, **{key: options[key] for key in options.keys() - {"end", "epoch_length"}})

    def reset_best(self) -> None:
        """Discard the best value of the monitored metric, and the count of epochs since it."""
        self._reset()

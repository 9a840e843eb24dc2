"""The registered runner, loops, hooks, schedulers and metric."""

import mmfruit.stack  # noqa: F401  (MMDetection cannot be imported without its patches)
from mmfruit.engine.amp import BFloat16OptimWrapper
from mmfruit.engine.evaluator import FruitMetric
from mmfruit.engine.hooks.checkpoint_hook import FruitCheckpointHook
from mmfruit.engine.hooks.finite_loss_hook import FiniteLossHook
from mmfruit.engine.hooks.progress_hook import ProgressHook
from mmfruit.engine.hooks.unfreeze_hook import UnfreezeHook
from mmfruit.engine.loops import BudgetLoop, LossValLoop
from mmfruit.engine.muon import CholeskyMuon
from mmfruit.engine.runner import FruitRunner
from mmfruit.engine.schedulers import BudgetCosineLR, PlateauLR

__all__ = [
    "BFloat16OptimWrapper",
    "BudgetCosineLR",
    "BudgetLoop",
    "CholeskyMuon",
    "FiniteLossHook",
    "FruitCheckpointHook",
    "FruitMetric",
    "FruitRunner",
    "LossValLoop",
    "PlateauLR",
    "ProgressHook",
    "UnfreezeHook",
]

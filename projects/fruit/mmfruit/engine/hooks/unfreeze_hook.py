"""Two-stage training: a frozen backbone first, and then the whole model."""

from typing import Any, override

from mmdet.registry import HOOKS, WEIGHT_INITIALIZERS
from mmengine.hooks import Hook
from mmengine.model import PretrainedInit
from torch import nn

from mmfruit.engine.config.tree import find_entries
from mmfruit.engine.schedulers import PlateauLR
from mmfruit.models.backbones.imagenet_backbone import ImageNetBackbone


@HOOKS.register_module()
class UnfreezeHook(Hook):
    """Freezes the backbone's pretrained weights for the first stage of the run.

    Freezing them after the optimizer is built keeps them in the optimizer. BatchNorm's running statistics
    are still updated, since the new layers between the frozen ones change their inputs.

    Args:
        at: The fraction of the budget after which the second stage starts.
        batch_size: The second stage's batch size.
        lr_factor: The second stage's learning rate, as a multiple of the first's.
    """

    def __init__(self, at: float, batch_size: int, lr_factor: float) -> None:
        self.at = at
        self.batch_size = batch_size
        self.lr_factor = lr_factor

    @override
    def before_train_epoch(self, runner: Any) -> None:
        backbone = runner.detector.backbone
        is_frozen = runner.train_loop.progress < self.at
        backbone.requires_grad_(not is_frozen)
        for layer in _list_randomly_initialized_layers(backbone):
            layer.requires_grad_(True)
        if is_frozen:
            return
        # MMDetection's backbones freeze these stages again in every `train()`.
        if hasattr(backbone, "frozen_stages"):
            backbone.frozen_stages = -1
        runner.train_loop.set_batch_size(self.batch_size)
        # In the message hub, which a resumed run restores.
        if not runner.message_hub.get_info("unfrozen"):
            runner.message_hub.update_info("unfrozen", True)
            self._start_second_stage(runner)

    def _start_second_stage(self, runner: Any) -> None:
        schedulers = runner.param_schedulers or []
        plateau_schedulers = [scheduler for scheduler in schedulers if isinstance(scheduler, PlateauLR)]
        for scheduler in plateau_schedulers:
            scheduler.reset_best()
        for group in runner.optim_wrapper.param_groups:
            # The first stage's plateau reductions are discarded.
            group["lr"] = self.lr_factor * group["initial_lr" if plateau_schedulers else "lr"]


def _list_randomly_initialized_layers(backbone: Any) -> list[nn.Module]:
    if isinstance(backbone, ImageNetBackbone):
        return backbone.get_new_layers()
    is_pretrained = find_entries(getattr(backbone, "init_cfg", None), WEIGHT_INITIALIZERS, PretrainedInit)
    return [] if is_pretrained else [backbone]

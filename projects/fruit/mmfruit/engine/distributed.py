"""Distributed training and testing, on GPUs or on CPUs. With one process, these functions have no effect."""

import atexit
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import broadcast_object_list, init_dist, is_distributed
from mmengine.model import convert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from torch import nn

from mmfruit.engine.device import select_device
from mmfruit.errors import InputError
from mmfruit.stack.mmengine_dist import init_dist_on_cpu

# The program that starts the processes for each launcher.
_LAUNCHER_COMMANDS = {"pytorch": "torchrun", "slurm": "srun", "mpi": "mpirun"}
# Stems and backbones are frozen after wrapping, and a batch without objects leaves some layers unused.
_DEFAULT_WRAPPER_CFG = {"broadcast_buffers": False, "find_unused_parameters": True}


def init_distributed(cfg: Config) -> None:
    """Initialize the process group earlier than `Runner` would, since the ranks must agree on the work directory."""
    launcher = cfg.get("launcher", "none")
    if launcher == "none" or is_distributed():
        return
    init_process_group = init_dist_on_cpu if select_device(cfg.device).type == "cpu" else init_dist
    try:
        init_process_group(launcher, **cfg.env_cfg.get("dist_cfg", {}))
    except KeyError as variable:
        cause = f"{variable} is not set; start it with {_LAUNCHER_COMMANDS[launcher]}"
        raise InputError(f"--launcher {launcher}", cause) from None
    atexit.register(torch.distributed.destroy_process_group)


def broadcast_from_rank_zero[Value](value: Value) -> Value:
    """Return rank 0's `value` on every rank. `value` must be picklable."""
    objects = [value]
    broadcast_object_list(objects)
    return objects[0]


def wrap_distributed_model(model: nn.Module, wrapper_cfg: dict[str, Any] | None, sync_bn: str | None) -> nn.Module:
    """Wrap `model`. MMEngine's wrapping needs a GPU, and never reduces the gradients of initially frozen parameters.

    Args:
        model: The detector, on its device.
        wrapper_cfg: The config's `model_wrapper_cfg`.
        sync_bn: The config's `sync_bn`: the SyncBatchNorm implementation, or None for none.
    """
    if sync_bn:
        model = convert_sync_batchnorm(model, sync_bn)
    frozen_parameters = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    model.requires_grad_(True)
    defaults = {"type": "MMDistributedDataParallel", "module": model}
    wrapped_model = MODEL_WRAPPERS.build(defaults | (wrapper_cfg or _DEFAULT_WRAPPER_CFG))
    for parameter in frozen_parameters:
        parameter.requires_grad_(False)
    return wrapped_model

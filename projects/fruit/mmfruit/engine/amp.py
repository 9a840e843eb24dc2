"""Mixed precision, on a GPU or a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import torch
from mmdet.models import BBoxHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.utils import apply_to


def select_optim_wrapper_type(device: torch.device) -> str:
    """Return the optimizer wrapper's type for `device`. Without AVX-512 BF16, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return "AmpOptimWrapper"
    return "BFloat16OptimWrapper" if torch.cpu.get_capabilities().get("avx512_bf16") else "OptimWrapper"


def keep_losses_in_float32(model: torch.nn.Module) -> None:
    """Cast the outputs of the heads of `model` to float32.

    MMDetection's heads build priors and proposals in their outputs' dtype, and 16 bits are too few for a coordinate.
    """
    for head in model.modules():
        if isinstance(head, BaseDenseHead | BBoxHead):
            head.register_forward_hook(_cast_outputs_to_float32)


def _cast_outputs_to_float32(_head: torch.nn.Module, _inputs: object, outputs: Any) -> Any:
    return apply_to(outputs, torch.is_tensor, torch.Tensor.float)


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Mixed precision on a CPU, where `AmpOptimWrapper` refuses to run. bfloat16 needs no loss scaling."""

    @override
    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield

"""An optimizer for networks that start from random weights."""

from collections.abc import Callable, Iterable
from math import sqrt
from typing import Any, override

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

# A weight with fewer input or output channels, such as a depthwise kernel, the stem or a predictor, is left to AdamW.
_MIN_CHANNELS = 32
# The RMS of an update, over the learning rate. It is typical of AdamW's, so both take one rate and weight decay.
_UPDATE_RMS = 0.2
# Added to the Gram matrix's diagonal, relative to its mean, so that directions of mere noise are not amplified.
_DAMPING = 0.01


@OPTIMIZERS.register_module()
class CholeskyMuon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the wide layers, and AdamW for all other parameters.

    Muon orthogonalizes each layer's Nesterov momentum. The implementations of PyTorch and timm do so by five
    Newton-Schulz iterations in bfloat16, which many CPUs only emulate. This takes one Cholesky factorization in
    float32.

    Args:
        params: The parameters, or their groups.
        **kwargs: Passed to `AdamW`. The first of `betas` is also Muon's momentum.
    """

    def __init__(self, params: Iterable[Any], **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        # Fused AdamW would unscale the gradients and skip an overflow itself, but only for its own parameters.
        self._step_supports_amp_scaling = False

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in filter(_is_wide, group["params"]):
                self._update_weight(weight, group)
        super().step()
        return loss

    @torch.no_grad()
    def _update_weight(self, weight: Tensor, group: dict[str, Any]) -> None:
        """Apply Muon's step to `weight`, and remove its gradient so that AdamW skips it."""
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:
            # `AdamW.load_state_dict` requires a step count.
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        momentum, _ = group["betas"]
        state["exp_avg"].lerp_(weight.grad, 1 - momentum)
        nesterov_gradient = weight.grad.lerp(state["exp_avg"], momentum)
        direction = orthogonalize_matrix(nesterov_gradient.flatten(1)).reshape_as(weight)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction, alpha=group["lr"] * _UPDATE_RMS)
        weight.grad = None


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Make the rows or the columns of `matrix`, whichever are fewer, nearly orthogonal and of equal length.

    Args:
        matrix: (M, N).

    Returns:
        (M, N), with an RMS of 1, or zeros if `matrix` is zero.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    rows = _normalize_rms(matrix)
    gram_matrix = rows @ rows.T
    gram_matrix.diagonal().add_(_DAMPING * rows.shape[1])
    # Unlike `cholesky`, this neither synchronizes with a GPU nor raises for the gradient of a diverged run.
    factor, _ = torch.linalg.cholesky_ex(gram_matrix)
    return _normalize_rms(torch.linalg.solve_triangular(factor, rows, upper=False))


def _normalize_rms(matrix: Tensor) -> Tensor:
    return matrix * (sqrt(matrix.numel()) / matrix.norm().clamp(min=1e-20))


def _is_wide(weight: Tensor) -> bool:
    return weight.ndim >= 2 and min(weight.shape[:2]) >= _MIN_CHANNELS

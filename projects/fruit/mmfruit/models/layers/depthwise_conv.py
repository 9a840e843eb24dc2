"""Fast gradients of depthwise convolutions on a CPU.

oneDNN has no bfloat16 kernels for most of these gradients, and no float32 kernels beyond 3x3. Its fallback is 10 times
slower. Both gradients are themselves depthwise convolutions, for which it has fast forward kernels.
"""

from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


class _DepthwiseConvFunction(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
        padding = weight.shape[-1] // 2 * dilation
        ctx.save_for_backward(x, weight)
        ctx.conv_args = (stride, padding, dilation)
        return F.conv2d(x, weight, None, stride, padding, dilation, groups=len(weight))

    @staticmethod
    @override
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, *_ = ctx.needs_input_grad
        (grad_output,) = grad_outputs
        grad_input = _compute_input_grad(grad_output, x, weight, *ctx.conv_args) if needs_input_grad else None
        grad_weight = _compute_weight_grad(grad_output, x, weight, *ctx.conv_args) if needs_weight_grad else None
        return grad_input, grad_weight, None, None


def _compute_input_grad(
    grad_output: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> Tensor:
    if stride > 1:
        upsampled_grad = torch.zeros_like(x)
        upsampled_grad[:, :, ::stride, ::stride] = grad_output
        grad_output = upsampled_grad
    return F.conv2d(grad_output, weight.flip(2, 3), None, 1, padding, dilation, groups=len(weight))


def _compute_weight_grad(
    grad_output: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, dilation: int
) -> Tensor:
    batch_size, channels, height, width = x.shape
    kernel_size = weight.shape[-1]
    if kernel_size == 3 and dilation == 1:  # The only case for which oneDNN has a kernel.
        return conv2d_weight(x, weight.shape, grad_output, stride, padding, dilation, groups=channels)
    # Each channel of each image becomes a group, whose kernel is its output gradient. Stride and dilation swap roles.
    num_groups = batch_size * channels
    planes = x.permute(2, 3, 0, 1).reshape(1, height, width, num_groups).permute(0, 3, 1, 2)
    kernels = grad_output.reshape(num_groups, 1, *grad_output.shape[2:])
    correlations = F.conv2d(planes, kernels, stride=dilation, padding=padding, dilation=stride, groups=num_groups)
    per_image_grads = correlations[0, :, :kernel_size, :kernel_size].reshape(batch_size, *weight.shape)
    return per_image_grads.sum(0)


class _DepthwiseConv2d(nn.Conv2d):
    @override
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            input = input.bfloat16()
            weight = weight.bfloat16()
        elif self.kernel_size[0] <= 3 or not torch.is_grad_enabled():
            return super()._conv_forward(input, weight, bias)
        return _DepthwiseConvFunction.apply(input, weight, self.stride[0], self.dilation[0])


def speed_up_depthwise(model: nn.Module) -> None:
    """Switch the depthwise convolutions of a model to the fast gradients.

    Args:
        model: A model on a CPU, which is modified in place. Only convolutions with a square kernel of odd size,
            "same" zero padding and no bias are affected.
    """
    for layer in model.modules():
        # The class name also matches MMCV's `Conv2d`, which only adds a workaround for torch 1.4.
        if isinstance(layer, nn.Conv2d) and type(layer).__name__ == "Conv2d" and _is_supported_depthwise(layer):
            layer.__class__ = _DepthwiseConv2d


def _is_supported_depthwise(conv: nn.Conv2d) -> bool:
    kernel_size = conv.kernel_size[0]
    padding = kernel_size // 2 * conv.dilation[0]
    is_depthwise = 1 < conv.groups == conv.in_channels == conv.out_channels
    is_square = all(height == width for height, width in (conv.kernel_size, conv.stride, conv.dilation))
    has_same_padding = kernel_size % 2 == 1 and conv.padding == (padding, padding) and conv.padding_mode == "zeros"
    return is_depthwise and is_square and has_same_padding and conv.bias is None

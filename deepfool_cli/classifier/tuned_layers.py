"""Convolutions and linear layers for frozen weights: float32 forward, and a cheap gradient for the input.

The forward pass decides who is fooled, so it stays exact. The backward pass only picks a direction, so it
may run in half precision. One forward pass thus serves both the verdict and the gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn

CHANNELS_LAST = torch.channels_last


class _FrozenLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Convolution | Linear") -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return layer.exact(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(gradient, ctx.shape).float(), None


class Linear(nn.Module):
    def __init__(self, layer: nn.Linear, gradient_dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.backward_weight = layer.weight.detach().to(gradient_dtype)

    def forward(self, x: Tensor) -> Tensor:
        # Flattened out here: a view made inside a custom function cannot be changed in place afterwards.
        return _FrozenLayer.apply(x.reshape(-1, x.shape[-1]), self).view(*x.shape[:-1], -1)

    def exact(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return gradient.to(self.backward_weight.dtype) @ self.backward_weight


class Convolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, gradient_dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.groups = layer.weight, layer.bias, layer.groups
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        # Grouped convolutions are bound by memory, where casting costs more than half precision saves.
        self.backward_weight = layer.weight.detach().to(gradient_dtype if layer.groups == 1 else torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return _FrozenLayer.apply(x.contiguous(memory_format=CHANNELS_LAST), self)

    def exact(self, x: Tensor) -> Tensor:
        return torch.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        gradient = gradient.to(self.backward_weight.dtype, memory_format=CHANNELS_LAST)
        like_input = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=CHANNELS_LAST)
        geometry = (self.stride, self.padding, self.dilation, False, (0, 0), self.groups)
        return torch.ops.aten.convolution_backward(
            gradient, like_input, self.backward_weight, None, *geometry, (True, False, False)
        )[0]


class PackedConvolution(Convolution):
    """For the CPU. Plain torch re-lays the weights out for oneDNN on every call; this does it once."""

    def __init__(self, layer: nn.Conv2d, gradient_dtype: torch.dtype) -> None:
        super().__init__(layer, gradient_dtype)
        self._forward = _Packed(self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups)
        self._backward: _Packed | None = None
        spans = [step * (size - 1) for step, size in zip(self.dilation, layer.kernel_size, strict=True)]
        padding = [span - int(pad) for span, pad in zip(spans, self.padding, strict=True)]
        if self.stride == (1, 1) and min(padding) >= 0:
            # With stride 1, the transpose is itself a convolution: flipped kernel, channels swapped.
            grouped = self.backward_weight.unflatten(0, (self.groups, -1))
            flipped = grouped.transpose(1, 2).flatten(0, 1).flip(2, 3)
            self._backward = _Packed(flipped, None, padding, self.stride, self.dilation, self.groups)

    def exact(self, x: Tensor) -> Tensor:
        return self._forward(x)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if self._backward is None:
            return super().transposed(gradient, shape)
        return self._backward(gradient.to(self.backward_weight.dtype).contiguous(memory_format=CHANNELS_LAST))


class _Packed:
    """A oneDNN convolution, through the operators that torch.compile emits for frozen weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *geometry: Any) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry

    def __call__(self, x: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:  # the best layout depends on the input's shape
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        return torch.ops.mkldnn._convolution_pointwise(x, self.weight, self.bias, *self.geometry, "none", [], "")

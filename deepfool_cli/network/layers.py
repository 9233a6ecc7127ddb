"""Convolutions and linear layers for frozen weights: float32 forward, and a cheap gradient for the input.

The forward pass decides who is fooled, so it stays exact. The backward pass only picks a direction, so it
may run in half precision. One forward pass thus serves both the verdict and the gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

CHANNELS_LAST = torch.channels_last
LARGE_PRODUCT = 1 << 24  # multiplications; oneDNN first compiles a kernel for each new shape


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch gives float32 products to MKL, which does not use AVX-512 on an AMD processor. oneDNN does."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= LARGE_PRODUCT:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _FrozenLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Convolution | Linear) -> Tensor:
        ctx.layer, ctx.shape = layer, x.shape
        return layer.exact(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(gradient, ctx.shape).float(), None


class Linear(nn.Module):
    def __init__(self, layer: nn.Linear, gradient_dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.backward_weight = nn.Buffer(layer.weight.detach().T.to(gradient_dtype))

    def forward(self, x: Tensor) -> Tensor:
        # Flattened out here: a view made inside a custom function cannot be changed in place afterwards.
        return _FrozenLayer.apply(x.reshape(-1, x.shape[-1]), self).view(*x.shape[:-1], -1)

    def exact(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return linear(gradient.to(self.backward_weight.dtype), self.backward_weight)


class Convolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, gradient_dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(layer.weight.detach().to(memory_format=CHANNELS_LAST))
        self.bias, self.groups = layer.bias, layer.groups
        self.stride = layer.stride
        self.dilation = layer.dilation
        self.padding = tuple(map(int, layer.padding))
        # Grouped convolutions are bound by memory, where casting costs more than half precision saves.
        self.backward_weight = nn.Buffer(self.weight.to(gradient_dtype if layer.groups == 1 else torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return _FrozenLayer.apply(x, self)

    def exact(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=CHANNELS_LAST)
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
        self._backward: Callable[[Tensor, torch.Size], Tensor] = super().transposed
        spans = [step * (size - 1) for step, size in zip(self.dilation, layer.kernel_size, strict=True)]
        if self.stride == (1, 1) and spans == [2 * pad for pad in self.padding]:
            # Where the size stays the same, the transpose is a like convolution: flipped kernel, channels swapped.
            flipped = self.backward_weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
            convolve = _Packed(flipped, None, self.padding, self.stride, self.dilation, self.groups)
            self._backward = lambda gradient, _: convolve(gradient)

    def exact(self, x: Tensor) -> Tensor:
        return self._forward(x.contiguous(memory_format=CHANNELS_LAST))

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self._backward(gradient.to(self.backward_weight.dtype).contiguous(memory_format=CHANNELS_LAST), shape)


class _Packed:
    """A oneDNN convolution, through the operators that torch.compile emits for frozen weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *geometry: Any) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self._layouts: dict[tuple[int, bool], Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        # oneDNN's choice of layout depends on these, and a wrong one is converted anew on every call.
        case = (torch.get_num_threads(), len(x) == 1)
        if case not in self._layouts:
            self._layouts[case] = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        weight = self._layouts[case]
        return torch.ops.mkldnn._convolution_pointwise(x, weight, self.bias, *self.geometry, "none", [], "")

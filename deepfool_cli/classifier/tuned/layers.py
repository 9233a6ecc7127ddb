"""Convolutions and linear layers for frozen weights: float32 forward, and a cheap gradient for the input.

The forward pass decides who is fooled, so it stays exact. The backward pass only picks a direction, so it
may run in half precision. One forward pass thus serves both the verdict and the gradient.
"""

import itertools
from collections.abc import Callable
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
        self.backward_weight = nn.Buffer(layer.weight.detach().to(gradient_dtype))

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
        self.stride, self.dilation, self.padding = layer.stride, layer.dilation, tuple(map(int, layer.padding))
        # Grouped convolutions are bound by memory, where casting costs more than half precision saves.
        self.backward_weight = nn.Buffer(
            layer.weight.detach().to(gradient_dtype if layer.groups == 1 else torch.float32)
        )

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
        self._backward: Callable[[Tensor, torch.Size], Tensor] = super().transposed
        spans = [step * (size - 1) for step, size in zip(self.dilation, layer.kernel_size, strict=True)]
        padding = [span - pad for span, pad in zip(spans, self.padding, strict=True)]
        if self.stride == (1, 1) and min(padding) >= 0:
            # With stride 1, the transpose is itself a convolution: flipped kernel, channels swapped.
            flipped = self.backward_weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
            convolve = _Packed(flipped, None, padding, self.stride, self.dilation, self.groups)
            self._backward = lambda gradient, _: convolve(gradient)
        elif layer.in_channels <= 4 and self.groups == 1 and self.dilation == (1, 1) and len(set(self.stride)) == 1:
            self._backward = _StemTranspose(self.backward_weight, self.stride[0], self.padding)
        elif self.groups == 1 and self.dilation == (1, 1):
            self._backward = _StridedTranspose(self.backward_weight, self.stride, self.padding)

    def exact(self, x: Tensor) -> Tensor:
        return self._forward(x)

    def transposed(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self._backward(gradient.to(self.backward_weight.dtype).contiguous(memory_format=CHANNELS_LAST), shape)


class _StemTranspose:
    """Three colour channels leave a vector unit mostly idle. So compute each position within the stride as
    a channel of its own, with an ordinary convolution, and interleave the results."""

    def __init__(self, weight: Tensor, stride: int, padding: Any) -> None:
        height, width = weight.shape[2:]
        padded = nn.functional.pad(weight, (0, -width % stride, 0, -height % stride))
        phases = nn.functional.pixel_unshuffle(padded, stride).transpose(0, 1).flip(2, 3)
        self.convolve = _Packed(phases, None, [size - 1 for size in phases.shape[2:]], (1, 1), (1, 1), 1)
        self.stride, self.padding = stride, padding

    def __call__(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        whole = nn.functional.pixel_shuffle(self.convolve(gradient), self.stride)
        top, left = self.padding
        bottom, right = whole.shape[2] - top - shape[2], whole.shape[3] - left - shape[3]
        return nn.functional.pad(whole, (-left, -right, -top, -bottom))


class _StridedTranspose:
    """Each position within the stride is reached by its own part of the kernel, through an ordinary convolution."""

    def __init__(self, weight: Tensor, stride: Any, padding: Any) -> None:
        self.stride, self.padding, self.channels = stride, padding, weight.shape[1]
        self.phases = {}
        for top, left in itertools.product(*map(range, stride)):
            if (part := weight[:, :, top :: stride[0], left :: stride[1]]).numel():
                flipped = part.transpose(0, 1).flip(2, 3).contiguous(memory_format=CHANNELS_LAST)
                self.phases[top, left] = _Packed(
                    flipped, None, [size - 1 for size in part.shape[2:]], (1, 1), (1, 1), 1
                )

    def __call__(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        (down, across), (above, beside) = self.stride, self.padding
        padded = gradient.new_zeros(len(gradient), shape[2] + 2 * above, shape[3] + 2 * beside, self.channels)
        padded = padded.permute(0, 3, 1, 2)
        for (top, left), convolve in self.phases.items():
            part = convolve(gradient)
            padded[:, :, top::down, left::across][:, :, : part.shape[2], : part.shape[3]] = part
        return padded[:, :, above : above + shape[2], beside : beside + shape[3]].contiguous(
            memory_format=CHANNELS_LAST
        )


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

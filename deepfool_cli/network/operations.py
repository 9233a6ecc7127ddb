"""What a tape is made of. Each operation returns its output, and the way back from that output's gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from . import slopes, smoothing
from .layers import Convolution, Linear

INPUT = object()  # stands for an argument that depends on the images

Width = Tensor | float | None  # τ, for an activation that is being smoothed
Done = tuple[Tensor, Callable[[Tensor, Width], Sequence[Tensor]]]


@dataclass(frozen=True)
class Layer:
    layer: Convolution | Linear

    def __call__(self, x: Tensor) -> Done:
        shape = x.shape
        return self.layer.exact(x), lambda gradient, _: [self.layer.transposed(gradient, shape)]


@dataclass(frozen=True)
class Add:
    in_place: bool = False

    def __call__(self, a: Tensor, b: Tensor) -> Done:
        return a.add_(b) if self.in_place else a + b, lambda gradient, _: [gradient, gradient]


@dataclass(frozen=True)
class Reshape:
    shape: torch.Size  # of one image's part

    def __call__(self, x: Tensor) -> Done:
        before = x.shape
        return x.reshape(-1, *self.shape), lambda gradient, _: [gradient.reshape(before)]


@dataclass(frozen=True, eq=False)
class MaxPool:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, x: Tensor) -> Done:
        output, indices = max_pool2d(x, *self.args, **self.kwargs | {"return_indices": True})
        count, channels, height, width = x.shape

        def backward(gradient: Tensor, _: Width) -> list[Tensor]:
            by_pixel = (each.permute(0, 2, 3, 1).flatten(1, 2) for each in (indices, gradient))
            spread = gradient.new_zeros(count, height * width, channels).scatter_add_(1, *by_pixel)
            return [spread.view(count, height, width, channels).permute(0, 3, 1, 2)]

        return output, backward


@dataclass(frozen=True, eq=False)
class Function:
    """Any other of torch's functions, with autograd for its gradient."""

    func: Callable[..., Tensor]
    args: tuple[Any, ...]  # with an INPUT for each input
    kwargs: dict[str, Any]

    def call(self, *inputs: Tensor) -> Tensor:
        return self.func(*_filled(self.args, iter(inputs)), **self.kwargs)

    def __call__(self, *values: Tensor) -> Done:
        inputs = [value.detach().requires_grad_() for value in values]
        with torch.enable_grad():
            output = self.call(*inputs)
        return output.detach(), lambda gradient, _: torch.autograd.grad(output, inputs, gradient.float(), True)


def _filled(values: Sequence[Any], inputs: Iterator[Tensor]) -> Sequence[Any]:
    return type(values)(  # type: ignore[call-arg]
        next(inputs) if value is INPUT else _filled(value, inputs) if type(value) in (list, tuple) else value
        for value in values
    )


@dataclass(frozen=True)
class Activation:
    """Or any other function of one input that is smoothed."""

    function: Function
    slope: slopes.Slope

    def __call__(self, z: Tensor) -> Done:
        def backward(gradient: Tensor, width: Width) -> Sequence[Tensor]:
            if width is None:
                return self.function(z)[1](gradient, None)
            f = slopes.Call(self.function.func, self.function.args[1:], self.function.kwargs)
            return [self.slope(f, z, gradient, smoothing.against(z, width))]

        return self.function.call(z), backward


@dataclass(frozen=True)
class Relu:
    """Unlike the other activations, it needs its input only roughly on the way back."""

    gradient_dtype: torch.dtype
    in_place: bool = False

    def __call__(self, z: Tensor) -> Done:
        kept = z.to(self.gradient_dtype, copy=True)

        def backward(gradient: Tensor, width: Width) -> list[Tensor]:
            gradient = gradient.to(kept.dtype)
            if width is None:
                return [torch.ops.aten.threshold_backward(gradient, kept, 0)]
            return [slopes.logistic(kept, gradient, smoothing.against(kept, width))]

        return z.relu_() if self.in_place else z.relu(), backward

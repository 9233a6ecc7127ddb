"""Gradients that look past flat regions. The forward pass is left as it is, so verdicts stay exact.

A ReLU that is off has no gradient, although the next step may switch it on. So in the backward pass, each
activation's derivative is averaged over a width τ around its input z.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

WATCHED_UNITS = 256  # of each layer, to tell how far its input has moved
SECANT_SPAN = 3  # a uniform average over ±3τ has about the spread of sigmoid(z / τ)

Activation = Callable[[Tensor], Tensor]


# Each gives the gradient at z from the one at f(z). A width is a number where there is only one image.


def _logistic(f: Activation, z: Tensor, gradient: Tensor, width: Tensor | float) -> Tensor:
    return (z * (1 / width)).sigmoid_().mul_(gradient)


def _secant(f: Activation, z: Tensor, gradient: Tensor, width: Tensor | float) -> Tensor:
    span = SECANT_SPAN * width
    return f(z + span).sub_(f(z - span)).div_(2 * span).mul_(gradient)


def _straight_through(f: Activation, z: Tensor, gradient: Tensor, width: Tensor | float) -> Tensor:
    return gradient


SLOPES = {
    "relu": _logistic,
    **dict.fromkeys(("relu6", "hardtanh", "leaky_relu", "threshold", "clamp", "clamp_min", "clip"), _secant),
    **dict.fromkeys(("sign", "tanh", "sigmoid", "gelu", "silu", "hardswish", "elu"), _secant),
    **dict.fromkeys(("round", "floor", "ceil", "trunc"), _straight_through),
}


class Smoothing(TorchFunctionMode):
    """Watches one forward pass. It sees functions rather than layers, so it reaches models that cannot be traced."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size = batch_size
        self.watched: list[Tensor] = []  # for each activation in the order of the calls, [N, WATCHED_UNITS] of z
        self._widths: Sequence[Tensor | float] = ()

    def use(self, widths: Tensor | None) -> None:
        """τ for the next backward pass, [N, activations], or None for the true gradient."""
        self._widths = by_layer(widths)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (slope := slope_of(name)) is None or not args or not self._is_per_image(z := args[0]):
            return func(*args, **kwargs)

        others = args[1:]  # f must not hold z, whose backward node will hold f

        def f(values: Tensor) -> Tensor:
            return func(values, *others, **kwargs)

        in_place = name.partition(".")[0].endswith("_") or kwargs.get("inplace")
        before, layer = z.detach().clone() if in_place else z.detach(), len(self.watched)
        # Changed in place, a view has no backward node of its own.
        result = f(z.clone() if in_place and z._is_view() else z)
        if result.shape == before.shape and result.grad_fn:
            by_image = before if len(z) == self._batch_size else before.reshape(self._batch_size, -1)
            self.watched.append(watched(by_image))
            result.grad_fn.register_hook(partial(self._backward, layer, partial(slope, f, before)))
        return z.copy_(result) if in_place and z._is_view() else result

    def _is_per_image(self, z: Any) -> bool:
        """Whether `z` depends on the images, and has as many rows for each. Windowed attention has several."""
        tracked = isinstance(z, Tensor) and z.requires_grad and torch.is_grad_enabled()
        return tracked and z.ndim > 1 and z.numel() > 0 and len(z) % self._batch_size == 0

    def _backward(
        self, layer: int, slope: Callable[..., Tensor], inputs: tuple[Any, ...], outputs: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        if layer >= len(self._widths) or inputs[0] is None:
            return None
        return (slope(outputs[0], against(outputs[0], self._widths[layer])), *inputs[1:])


def by_layer(widths: Tensor | None) -> list[Any]:
    return [] if widths is None else widths[0].tolist() if len(widths) == 1 else list(widths.T)


def against(z: Tensor, width: Tensor | float) -> Tensor | float:
    """Each image's width, lined up with its rows of z."""
    if not isinstance(width, Tensor):
        return width
    return width.to(z.dtype)[:, None].expand(-1, len(z) // len(width)).reshape(-1, *[1] * (z.ndim - 1))


@cache
def slope_of(name: str) -> Callable[..., Tensor] | None:
    return SLOPES.get(name.partition(".")[0].strip("_"))  # an exported graph calls "relu.default"


def watched(z: Tensor) -> Tensor:
    """The same units of each image, however z is laid out in memory."""
    count, units = len(z), _offsets(z.shape[1:], z.stride()[1:], z.device)
    span = 1 + sum((side - 1) * stride for side, stride in zip(z.shape[1:], z.stride()[1:], strict=True))
    return z.as_strided((count, span), (z.stride(0), 1)).index_select(1, units)


@cache
def _offsets(shape: torch.Size, strides: tuple[int, ...], device: torch.device) -> Tensor:
    chosen = np.random.default_rng(0).integers(math.prod(shape), size=WATCHED_UNITS)
    return torch.from_numpy(np.dot(strides, np.unravel_index(chosen, shape))).to(device)

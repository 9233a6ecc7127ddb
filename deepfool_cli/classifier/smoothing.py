"""Gradients that look past flat regions. The forward pass is left as it is, so verdicts stay exact.

A ReLU that is off has no gradient, although the next step may switch it on. So in the backward pass, each
activation's derivative is averaged over a width τ around its input z.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

WATCHED_UNITS = 256  # of each layer, to tell how far its input has moved
SECANT_SPAN = 3  # a uniform average over ±3τ has about the spread of sigmoid(z / τ)

Activation = Callable[[Tensor], Tensor]


def _logistic(f: Activation, z: Tensor, width: Tensor) -> Tensor:
    return (z * width.reciprocal()).sigmoid_()


def _secant(f: Activation, z: Tensor, width: Tensor) -> Tensor:
    span = SECANT_SPAN * width
    return f(z + span).sub_(f(z - span)).div_(2 * span)


def _straight_through(f: Activation, z: Tensor, width: Tensor) -> Tensor:
    return torch.ones_like(z)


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
        self.widths: Tensor | None = None  # [N, activations]: τ for the next backward pass, or None for the true one

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]  # an exported graph calls "relu.default"
        if (slope := SLOPES.get(name.strip("_"))) is None or not args or not self._is_per_image(z := args[0]):
            return func(*args, **kwargs)

        others = args[1:]  # f must not hold z, whose backward node will hold f

        def f(values: Tensor) -> Tensor:
            return func(values, *others, **kwargs)

        in_place = name.endswith("_") or kwargs.get("inplace")
        before, layer = z.detach().clone() if in_place else z.detach(), len(self.watched)
        # Changed in place, a view has no backward node of its own.
        result = f(z.clone() if in_place and z._is_view() else z)
        if result.shape == before.shape and result.grad_fn:
            by_image = before if len(z) == self._batch_size else before.reshape(self._batch_size, -1)
            self.watched.append(by_image[(slice(None), *_units(by_image.shape[1:], z.device))].float())
            result.grad_fn.register_hook(partial(self._backward, layer, partial(slope, f, before), before.shape))
        return z.copy_(result) if in_place and z._is_view() else result

    def _is_per_image(self, z: Any) -> bool:
        """Whether `z` depends on the images, and has as many rows for each. Windowed attention has several."""
        tracked = isinstance(z, Tensor) and z.requires_grad and torch.is_grad_enabled()
        return tracked and z.ndim > 1 and z.numel() > 0 and len(z) % self._batch_size == 0

    def _backward(
        self, layer: int, slope: Activation, shape: torch.Size, inputs: tuple[Any, ...], outputs: tuple[Any, ...]
    ) -> tuple[Any, ...] | None:
        if self.widths is None or layer >= self.widths.shape[1] or inputs[0] is None:
            return None
        width = self.widths[:, layer].repeat_interleave(shape[0] // self._batch_size)
        return (slope(width.view(-1, *[1] * (len(shape) - 1))).mul_(outputs[0]), *inputs[1:])


@cache
def _units(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    chosen = torch.randint(math.prod(shape), (WATCHED_UNITS,), generator=torch.Generator().manual_seed(0), device="cpu")
    # One axis at a time: torch.unravel_index imports sympy, which takes half a second.
    return tuple((chosen // math.prod(shape[axis + 1 :]) % side).to(device) for axis, side in enumerate(shape))

"""Gradients that look past flat regions. The forward pass is left as it is, so verdicts stay exact.

A ReLU that is off has no gradient, although the next step may switch it on. Nor has the loser of a pooling window.
So in the backward pass, the derivative of each such function is averaged over a width τ around its input z.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .slopes import POOLINGS, SMOOTHED, Call, Width, plain_name, slope_of, values_of

WATCHED_UNITS = 256  # of each layer, to tell how far its input has moved


class Smoothing(TorchFunctionMode):
    """Watches one forward pass. It sees functions rather than layers, so it reaches models that cannot be traced."""

    def __init__(self, batch_size: int, of_pooling: bool = False) -> None:
        super().__init__()
        self._batch_size, self._names = batch_size, SMOOTHED.union(POOLINGS) if of_pooling else SMOOTHED
        self.watched: list[Tensor] = []  # for each smoothed function in the order of the calls, [N, WATCHED_UNITS] of z
        self._widths: Sequence[Width] = ()

    def use(self, widths: Tensor | None) -> None:
        """τ for the next backward pass, [N, functions], or None for the true gradient."""
        if widths is None:
            self._widths = ()
        else:  # numbers are quicker, where there is only one image
            self._widths = widths[0].tolist() if len(widths) == 1 else list(widths.T)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if plain_name(name) not in self._names or not args or (axis := self._image_axis(z := args[0])) is None:
            return func(*args, **kwargs)
        f = Call(func, args[1:], kwargs)  # it must not hold z, whose backward node will hold it
        if (slope := slope_of(plain_name(name), f, z)) is None:
            return func(*args, **kwargs)

        in_place = name.partition(".")[0].endswith("_") or kwargs.get("inplace")
        before, layer = z.detach().clone() if in_place else z.detach(), len(self.watched)
        # Changed in place, a view has no backward node of its own.
        result = func(z.clone() if in_place and z._is_view() else z, *f.args, **kwargs)
        if node := values_of(result).grad_fn:
            by_image = before.movedim(axis, 0) if axis else before
            if len(by_image) != self._batch_size:
                by_image = by_image.reshape(self._batch_size, -1)
            self.watched.append(_watched(by_image))
            node.register_hook(partial(self._backward, layer, axis, partial(slope, f, before), before))
        return z.copy_(result) if in_place and z._is_view() else result

    def _image_axis(self, z: Any) -> int | None:
        """Along which the images lie, if `z` depends on them. Windowed attention has several rows for each, and an
        ensemble stacks its members in front."""
        if not (isinstance(z, Tensor) and z.requires_grad and torch.is_grad_enabled() and z.ndim > 1 and z.numel()):
            return None
        if z.ndim > 2 and z.shape[1] == self._batch_size != len(z) and (z.ndim == 3 or len(z) % self._batch_size):
            return 1
        return None if len(z) % self._batch_size else 0

    def _backward(
        self, layer: int, axis: int, slope: Callable[..., Tensor], z: Tensor, inputs: Any, outputs: Any
    ) -> tuple[Any, ...] | None:
        if layer >= len(self._widths) or inputs[0] is None or inputs[0].shape != z.shape:
            return None
        return (slope(outputs[0], _lined_up(z, self._widths[layer], axis)), *inputs[1:])


def _lined_up(z: Tensor, width: Width, axis: int) -> Width:
    """Each image's width, lined up with its rows of z."""
    if not isinstance(width, Tensor):
        return width
    rows = width.to(z.dtype)[:, None].expand(-1, z.shape[axis] // len(width))
    return rows.reshape(-1, *[1] * (z.ndim - 1 - axis))


def _watched(z: Tensor) -> Tensor:
    """The same units of each image, however z is laid out in memory."""
    count, units = len(z), offsets(z.shape[1:], z.stride()[1:], z.device)
    span = 1 + sum((side - 1) * stride for side, stride in zip(z.shape[1:], z.stride()[1:], strict=True))
    return z.as_strided((count, span), (z.stride(0), 1)).index_select(1, units)


@cache
def offsets(shape: torch.Size, strides: tuple[int, ...], device: torch.device) -> Tensor:
    chosen = np.random.default_rng(0).integers(math.prod(shape), size=WATCHED_UNITS)
    return torch.from_numpy(np.dot(strides, np.unravel_index(chosen, shape))).to(device)

"""The smoothed derivative of each function that can hide a gradient.

Each slope gives the gradient at z from the one at f(z), averaged over a width τ around z. A width is a number where
there is only one image.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial, reduce
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

SECANT_SPAN = 3  # a uniform average over ±3τ has about the spread of sigmoid(z / τ)
MOST_SORTED = 32  # values; sorting is smoothed pair by pair, which suits a filter's window or an ensemble's members
UNDERFLOW = -60  # exp is slow where its result is nearly zero

Width = Tensor | float


class Call(NamedTuple):
    """A torch function with all its arguments but the first."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, z: Tensor) -> Tensor:
        return values_of(self.func(z, *self.args, **self.kwargs))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


Slope = Callable[[Call, Tensor, Tensor, Width], Tensor]


def values_of(result: Any) -> Tensor:
    """A selection also returns its indices."""
    return result[0] if isinstance(result, tuple) else result


def leaves(arguments: Iterable[Any]) -> list[Any]:
    """With those in lists, as `cat` takes them."""
    return [leaf for argument in arguments for leaf in (argument if type(argument) in (list, tuple) else [argument])]


def _logistic(f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    return (z * (1 / width)).sigmoid_().mul_(gradient)


def _secant(f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    span = SECANT_SPAN * width
    return f(z + span).sub_(f(z - span)).div_(2 * span).mul_(gradient)


def _jump(f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    """The slope of z / (τ + |z|). Its long tails leave no value without a gradient, however small τ is."""
    return gradient * width / (z.abs() + width).square()


def _nearness(difference: Tensor, width: Width) -> Tensor:
    return difference.abs_().mul_(-1 / width).clamp_min_(UNDERFLOW).exp_()


def _selection(position: int, f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    """Each value shares in the gradient of the one that was chosen, by how near it came to being chosen."""
    dims = f.argument(position, "dim", -1)
    dims = [dim % z.ndim for dim in (dims if isinstance(dims, tuple | list) else [dims])]
    shape = [1 if dim in dims else side for dim, side in enumerate(z.shape)]
    shares = _nearness(z - f(z).reshape(shape), width)
    return shares * (gradient.reshape(shape) / shares.sum(dims, keepdim=True))


def _sorting(position: int, f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    dim = f.argument(position, "dim", -1)
    ranks = zip(f(z).split(1, dim), gradient.split(1, dim), strict=True)
    shares = ((_nearness(z - value, width), part) for value, part in ranks)
    return torch.stack([share * (part / share.sum(dim, keepdim=True)) for share, part in shares]).sum(0)


def _max_pooling(f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    """A selection in each window. The windows are taken one offset at a time, which keeps the memory layout."""
    kernel, stride = _window(f)
    padding = _pair(f.argument(2, "padding", 0))
    dilation = _pair(f.argument(3, "dilation", 1))
    rows, columns = gradient.shape[-2:]
    margins = (padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0])
    margins = margins if any(padding) or f.argument(4, "ceil_mode") else (0, 0, 0, 0)
    padded = pad(z, margins, value=-torch.inf) if any(margins) else z

    def at(values: Tensor, row: int, column: int) -> Tensor:
        return values[..., row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]][..., :rows, :columns]

    offsets = list(product(*map(range, kernel)))
    largest = reduce(torch.maximum, (at(padded, *offset) for offset in offsets))
    shares = {offset: _nearness(at(padded, *offset) - largest, width) for offset in offsets}
    scaled, at_inputs = gradient / sum(shares.values()), torch.zeros_like(padded)
    for offset, share in shares.items():
        at(at_inputs, *offset).addcmul_(share, scaled)
    return pad(at_inputs, [-margin for margin in margins])


def _window(f: Call) -> tuple[tuple[int, int], tuple[int, int]]:
    kernel = _pair(f.argument(0, "kernel_size"))
    return kernel, _pair(f.argument(1, "stride") or kernel)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _softmax(is_log: bool, f: Call, z: Tensor, gradient: Tensor, width: Width) -> Tensor:
    """A confident softmax cancels the gradient that reaches it. Some of that goes to the class that would help most."""
    dim = f.argument(0, "dim")
    dim = -1 if dim is None else dim
    p = z.softmax(dim)
    by_log = gradient if is_log else gradient * p
    true = by_log - p * by_log.sum(dim, keepdim=True)
    cancelled = (by_log.abs() - true.abs()).sum(dim, keepdim=True).clamp_min(0)
    wanted = (gradient if not is_log else gradient / (p + 1e-30)).argmax(dim, keepdim=True)
    return true + cancelled * (width / (width + 1)) * (torch.zeros_like(p).scatter_(dim, wanted, 1) - p)


ACTIVATIONS: dict[str, Slope] = {
    "relu": _logistic,
    **dict.fromkeys(("relu6", "hardtanh", "leaky_relu", "threshold", "clamp", "clamp_min", "clip"), _secant),
    **dict.fromkeys(("tanh", "sigmoid", "gelu", "silu", "hardswish", "elu"), _secant),
    **dict.fromkeys(("sign", "sgn"), _jump),
    **dict.fromkeys(("round", "floor", "ceil", "trunc"), lambda f, z, gradient, width: gradient),
}
SELECTIONS: dict[str, Slope] = {
    **dict.fromkeys(("max", "min", "amax", "amin", "median"), partial(_selection, 0)),
    "kthvalue": partial(_selection, 1),
}
SORTINGS = {"sort": 0, "topk": 1}  # where each has its `dim`
SOFTMAXES: dict[str, Slope] = {"softmax": partial(_softmax, False), "log_softmax": partial(_softmax, True)}
POOLINGS = ("max_pool2d", "max_pool2d_with_indices")
SMOOTHED = {*ACTIVATIONS, *SELECTIONS, *SORTINGS, *SOFTMAXES}


@cache
def plain_name(name: str) -> str:
    """An exported graph calls "relu.default", and a change in place is "relu_"."""
    return name.partition(".")[0].strip("_")


def slope_of(name: str, f: Call, z: Tensor) -> Slope | None:
    if name in SELECTIONS:  # not of a whole tensor, nor between two
        dims = f.argument(name == "kthvalue", "dim", -1 if name == "kthvalue" else None)
        return None if isinstance(dims, Tensor) or dims in (None, (), []) else SELECTIONS[name]
    if name in SORTINGS:
        few = z.shape[f.argument(SORTINGS[name], "dim", -1)] <= MOST_SORTED
        return partial(_sorting, SORTINGS[name]) if few else None
    if name in SOFTMAXES:  # over classes; attention has more axes
        return SOFTMAXES[name] if z.ndim <= 3 else None
    if name in POOLINGS:  # in a stem like ResNet's, smoothing costs time and gives larger perturbations
        kernel, stride = _window(f)
        return None if kernel > stride > (1, 1) else _max_pooling
    return ACTIVATIONS.get(name)

"""Giving a gradient to the steps of a model that have none, so that `Smoothing` has something to smooth.

`no_grad` and `detach` are ignored. A mask or a tensor of whole numbers gets a *shadow*: the same values as floats,
with the gradient of a `sign`, or of the values before the cast. Whatever is computed from it takes its gradient from
the shadow, and keeps its own exact values.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .slopes import Call, leaves, plain_name

DETACHING = ("detach", "data")
LEAVING_TORCH = ("numpy", "array", "tolist")
CASTS = ("to", "type", "type_as", "long", "int", "short", "char", "byte", "to_copy")
PRODUCTS = ("mul", "imul", "rmul")
OPERATORS_IN_PLACE = ("iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "iand", "ior")


def _above(a: Any, b: Any) -> Tensor:
    """A threshold that many values share would gather all their gradients, so it gets none."""
    if _is_tracked(a) and _is_tracked(b) and a.numel() != b.numel():
        a, b = (a, b.detach()) if a.numel() > b.numel() else (a.detach(), b)
    margin = a - b
    step: Any = torch.sign(margin) / 2
    step.margin = margin.detach()
    return step


def _either(mask: Tensor, if_true: Any, if_false: Any) -> Tensor:
    """Where the mask is one comparison, each side's gradient leaks through as it would through a ReLU."""
    stand_in = mask * torch.as_tensor(if_true - if_false).detach().nan_to_num(0, 0, 0)
    if (margin := getattr(mask, "margin", None)) is None:
        return stand_in + torch.where(mask.detach() > 0, if_true, if_false)
    for sign, side in ((1, if_true), (-1, if_false)):
        if _is_tracked(side):
            stand_in = stand_in + torch.relu(sign * margin + (side - side.detach()).nan_to_num(0))
    return stand_in


def _product(a: Any, b: Any) -> Tensor:
    return _either(a, b, 0) if hasattr(a, "margin") else _either(b, a, 0) if hasattr(b, "margin") else a * b


def _is_tracked(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return b + torch.relu(a - b)


def _scattered(base: Tensor, dim: int, winners: Any, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        values = winners.contenders if values.requires_grad else values.flatten()[0]
    return _either(winners, values, base)


def _by_name(functions: dict[str, Callable[..., Tensor]]) -> dict[str, Callable[..., Tensor]]:
    return {name: function for names, function in functions.items() for name in names.split()}


# A stand-in has the gradient that its function lacks. Its values are not used.
FOR_JUMPS = _by_name(
    {
        "gt ge greater greater_equal": _above,
        "lt le less less_equal": lambda a, b: _above(b, a),
        "heaviside": lambda z, at_zero: _above(z, 0),
        "maximum max": _larger,
        "minimum min": lambda a, b: a + b - _larger(a, b),
        "floordiv ifloordiv floor_divide": lambda a, b, **rounding: a / b,
        "mod remainder fmod": lambda a, b: 0 * a,
    }
)
FOR_SHADOWS = _by_name(
    {
        " ".join(CASTS): lambda z, *args, **kwargs: z.float(),
        " ".join(PRODUCTS): _product,
        "and iand logical_and bitwise_and": lambda a, b: a * b,
        "or ior logical_or bitwise_or": lambda a, b: a + b - a * b,
        "invert logical_not bitwise_not": lambda a: 1 - a,
        "rshift": lambda a, bits: a / 2**bits,
        "lshift": lambda a, bits: a * 2**bits,
        "where": _either,
        "masked_fill": lambda z, mask, value: _either(mask, value, z),
        "scatter": _scattered,
    }
)
STAND_INS = FOR_JUMPS | FOR_SHADOWS


class _WithGradient(torch.autograd.Function):
    @classmethod
    def of(cls, stand_in: Tensor, values: Tensor) -> Any:
        result = cls.apply(values.detach(), stand_in)
        vars(result).update(vars(stand_in))  # such as a comparison's margin
        return result

    @staticmethod
    def forward(ctx: Any, values: Tensor, stand_in: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class Unblocking(TorchFunctionMode):
    """For one forward pass, inside a `Smoothing`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.was_needed = self.left_torch = False
        self._models_own = set(map(id, chain(model.parameters(), model.buffers())))
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # each with its tensor, so that the id stays its own

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, in_place = _described(func)
        if torch.is_inference_mode_enabled():
            self.was_needed = True
            with torch.inference_mode(False):
                return self.__torch_function__(func, types, args, kwargs)
        if not torch.is_grad_enabled():  # inside an autograd Function, which has a gradient of its own
            return func(*args, **kwargs)
        if name == "set_grad_enabled":
            self.was_needed |= not args[0]
            return None
        tensors = [x for x in leaves(args) if isinstance(x, Tensor)]
        shadowed = any(id(x) in self._shadows for x in tensors)
        if not shadowed and not any(x.requires_grad for x in tensors):
            return func(*args, **kwargs)

        if id(z := args[0]) in self._models_own and (in_place or name in ("setitem", *DETACHING)):
            with torch.no_grad():  # or a graph would stay in the model
                return func(*args, **kwargs)
        if name in LEAVING_TORCH:
            self.left_torch = True
            return func(z.detach(), *args[1:], **kwargs)
        if name in DETACHING:
            self.was_needed = True
            return z
        if name == "topk":
            return self._with_winners(Call(func, args[1:], kwargs), z)
        if name == "setitem" and _fills_a_mask(*args):
            name, func, in_place = "masked_fill", Tensor.masked_fill_, True
        elif func is Tensor.where:
            func, args = torch.where, (args[1], z, *args[2:])
        name = "floordiv" if kwargs.get("rounding_mode") else name
        masks = name in PRODUCTS and any(hasattr(x, "margin") for x in tensors)
        if not (shadowed or masks or name in FOR_JUMPS or name in CASTS):
            return func(*args, **kwargs)
        result = self._with_gradient(name, func, args, kwargs, in_place)
        return self._copy(result, z) if in_place else result

    def _with_gradient(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any, in_place: bool) -> Any:
        def call(function: Callable[..., Any], first: Any, *others: Any) -> Any:
            return function(first.clone() if in_place else first, *others, **kwargs)

        exact = call(func, *args)
        if not isinstance(exact, Tensor) or (name in CASTS and exact.requires_grad):
            return exact
        with suppress(RuntimeError, TypeError, IndexError, AttributeError):  # such as a shadow used as an index
            stand_in = call(STAND_INS.get(name, func), *map(self._shadow_of, args))
            if stand_in.requires_grad and stand_in.shape == exact.shape:
                if exact.is_floating_point():
                    self.was_needed = True
                    return _WithGradient.of(stand_in, exact)
                self._shadows[id(exact)] = exact, _WithGradient.of(stand_in, exact.float())
        return exact

    def _with_winners(self, topk: Call, z: Tensor) -> Any:
        """The shadow of the indices is the mask that scattering them would make."""
        found = values, indices = topk.func(z, *topk.args, **topk.kwargs)
        dim, sign = topk.argument(1, "dim", -1), 1 if topk.argument(2, "largest", True) else -1
        stand_in = _above(sign * z, (sign * values.detach()).amin(dim, keepdim=True))
        winners = _WithGradient.of(stand_in, (stand_in.detach() >= 0).float())
        winners.contenders = z
        self._shadows[id(indices)] = indices, winners
        return found

    def _shadow_of(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._shadow_of, value))
        return self._shadows.get(id(value), (None, value))[1]

    def _copy(self, result: Tensor, target: Tensor) -> Tensor:
        if id(result) in self._shadows:
            self._shadows[id(target)] = target, self._shadow_of(result)
        return target.copy_(result)


def _described(func: Any) -> tuple[str, bool]:
    """Its plain name, and whether it changes its first argument."""
    spelled = getattr(func, "__name__", "")
    name = plain_name(getattr(func.__self__, "__name__", "") if spelled == "__get__" else spelled)
    return name, name in OPERATORS_IN_PLACE or spelled.partition(".")[0] == f"{name}_"


def _fills_a_mask(z: Tensor, index: Any, value: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == z.shape
    return is_mask and not getattr(value, "ndim", 0)

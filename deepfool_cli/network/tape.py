"""A model as a flat list of operations, for a CPU.

Autograd turns each gradient back into float32, and calls Python at every layer. Played backwards, the list keeps
gradients in half precision. It also holds none of the model's own code, so it is safe to run in a forked process.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from . import slopes, smoothing
from .folding import ONLY_ASKS_THE_SHAPE
from .layers import Convolution, Linear
from .operations import INPUT, Activation, Add, Done, Function, Layer, MaxPool, Relu, Reshape

Layers = Mapping[Tensor, Convolution | Linear]  # the tuned layer for each weight


class Call(NamedTuple):
    operation: Callable[..., Done]
    inputs: list[int]  # places among the values, where the images are 0 and each call adds one
    last_uses: frozenset[int] = frozenset()  # the inputs that nothing later needs


@dataclass(frozen=True)
class Tape:
    calls: list[Call]

    def play(self, images: Tensor) -> "Played":
        values, backwards, watched = {0: images}, [], []
        for place, (operation, inputs, last_uses) in enumerate(self.calls, 1):
            arguments = [values[source] for source in inputs]
            for source in last_uses:  # the next value can then have its memory, which is still in the cache
                del values[source]
            if isinstance(operation, Relu | Activation):
                watched.append(smoothing.watched(arguments[0]))
            values[place], backward = operation(*arguments)
            backwards.append(backward)
        return Played(self, values[len(backwards)], watched, backwards)


class Played(NamedTuple):
    tape: Tape
    logits: Tensor
    watched: list[Tensor]
    backwards: list[Callable[..., Any]]

    def gradient(self, seed: Tensor, widths: Tensor | None) -> Tensor:
        gradients, taus = {len(self.backwards): seed}, smoothing.by_layer(widths)
        for place in range(len(self.backwards), 0, -1):
            operation, inputs, _ = self.tape.calls[place - 1]
            tau = taus.pop() if taus and isinstance(operation, Relu | Activation) else None
            if (gradient := gradients.pop(place, None)) is not None:
                for source, part in zip(inputs, self.backwards[place - 1](gradient, tau), strict=True):
                    gradients[source] = gradients[source] + part if source in gradients else part
        return gradients[0].float()


def record(model: nn.Module, image: Tensor, layers: Layers, gradient_dtype: torch.dtype) -> Tape | None:
    """From a `model` that still has torch's own layers. None if it does what a tape cannot."""
    with torch.no_grad(), _Recorder(image, layers, gradient_dtype) as recorder:
        logits = model(image)
    if recorder.gave_up or not (calls := recorder.calls[: recorder.places.get(id(logits), 0)]):
        return None
    uses = Counter(source for call in calls for source in call.inputs)
    last_use = {source: place for place, call in enumerate(calls) for source in call.inputs}
    for place, (operation, inputs, _) in enumerate(calls):
        if isinstance(operation, Relu | Add) and (first := inputs[0]) and uses[first] == 1:
            operation = replace(operation, in_place=isinstance(calls[first - 1].operation, Layer | Add))
        calls[place] = Call(operation, inputs, frozenset(source for source in inputs if last_use[source] == place))
    return Tape(calls)


class _Recorder(TorchFunctionMode):
    def __init__(self, image: Tensor, layers: Layers, gradient_dtype: torch.dtype) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.places, self.gave_up = {id(image): 0}, False
        self._layers, self._gradient_dtype = layers, gradient_dtype
        self._kept = [image]  # so that each id stays its own

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        tracked, versions = [x for x in tensors if id(x) in self.places], [x._version for x in tensors]
        result = func(*args, **kwargs)
        mutated = versions != [x._version for x in tensors]
        if not tracked or (result is tracked[0] and not mutated):
            return result
        if not isinstance(result, Tensor):  # a value that Python can branch on
            self.gave_up |= name not in ONLY_ASKS_THE_SHAPE
            return result

        operation: Callable[..., Done]
        if name in ("conv2d", "linear") and len(args) > 1 and args[1] in self._layers:
            operation = Layer(self._layers[args[1]])
        elif name in ("relu", "relu_"):
            operation = Relu(self._gradient_dtype)
        elif name.strip("_") in ("add", "iadd") and not kwargs and [x.shape for x in tracked] == [result.shape] * 2:
            operation = Add()
        elif name in ("view", "reshape", "flatten") and result.shape[:1] == (1,):
            operation = Reshape(result.shape[1:])
        elif name == "max_pool2d":
            operation = MaxPool(args[1:], kwargs)
        else:
            by_keyword = any(id(value) in self.places for value in tree_leaves(kwargs))
            self.gave_up |= mutated or by_keyword or not result.is_floating_point()
            operation = Function(func, tree_map(lambda x: INPUT if id(x) in self.places else x, args), kwargs)
            slope = slopes.slope_of(slopes.plain_name(name), slopes.Call(func, args[1:], kwargs), tracked[0])
            if slope and len(tracked) == 1:
                operation = Activation(operation, slope)
        self.gave_up |= isinstance(operation, Relu | Activation) and (result.ndim < 2 or len(result) > 1)
        self.calls.append(Call(operation, [self.places[id(x)] for x in tracked]))
        self.places[id(result)] = len(self.calls)
        self._kept.append(result)
        return result

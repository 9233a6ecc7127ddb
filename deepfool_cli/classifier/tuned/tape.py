"""A ReLU convolutional network as a flat list of operations, for one image on a CPU.

Autograd turns each gradient back into float32, and its hooks and custom functions keep the lanes waiting for the
interpreter lock. Played backwards, the list keeps gradients in half precision from end to end.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .. import smoothing
from .folding import ONLY_ASKS_THE_SHAPE
from .layers import CHANNELS_LAST, Convolution

MOST_OTHERS = 12  # operations left to autograd: the normalisation and the head

Backward = Callable[[Tensor, float | None], Sequence[Tensor | None]]  # from the output's gradient and τ


class Operation(NamedTuple):
    run: Callable[..., tuple[Tensor, Backward]]
    inputs: list[int]  # places among the values, where the image is 0 and each operation adds one
    last_uses: frozenset[int] = frozenset()  # the inputs that nothing later needs


@dataclass(frozen=True)
class Tape:
    operations: list[Operation]
    gradient_dtype: torch.dtype

    def play(self, image: Tensor) -> "Played":
        values, backwards, watched = {0: image}, [], []
        for place, (run, inputs, last_uses) in enumerate(self.operations, 1):
            arguments = [values[source] for source in inputs]
            for source in last_uses:  # the next value can then have its memory, which is still in the cache
                del values[source]
            if isinstance(run, _Relu):
                watched.append(smoothing.watched(arguments[0]))
            values[place], backward = run(*arguments)
            backwards.append(backward)
        return Played(self, values[len(backwards)], watched, backwards)


class Played(NamedTuple):
    tape: Tape
    logits: Tensor
    watched: list[Tensor]
    backwards: list[Backward]

    def gradient(self, seed: Tensor, widths: Tensor | None) -> Tensor:
        gradients, taus = {len(self.backwards): seed}, [] if widths is None else widths[0].tolist()
        for place in range(len(self.backwards), 0, -1):
            run, inputs, _ = self.tape.operations[place - 1]
            tau = taus.pop() if isinstance(run, _Relu) and taus else None
            if (gradient := gradients.pop(place, None)) is not None:
                for source, part in zip(inputs, self.backwards[place - 1](gradient, tau), strict=True):
                    assert part is not None
                    part = part.to(self.tape.gradient_dtype) if source and part.ndim == 4 else part
                    gradients[source] = gradients[source] + part if source in gradients else part
        return gradients[0].float()


def record(model: nn.Module, image: Tensor, layers: Mapping[Tensor, Convolution], dtype: torch.dtype) -> Tape | None:
    """`model` has torch's own layers, and `layers` the tuned one for each weight. None if it does other things."""
    with torch.no_grad(), _Recorder(image, layers) as recorder:
        logits = model(image)
    calls = recorder.calls[: recorder.places.get(id(logits), 0)]
    if recorder.gave_up or recorder.others > MOST_OTHERS or not any(isinstance(call.run, _Relu) for call in calls):
        return None
    uses = Counter(source for call in calls for source in call.inputs)
    last_use = {source: place for place, call in enumerate(calls) for source in call.inputs}
    operations = []
    for place, (run, inputs, _) in enumerate(calls):
        first = inputs[0]
        is_spare = first > 0 and uses[first] == 1 and isinstance(calls[first - 1].run, _Convolve | _Add)
        if isinstance(run, _Relu | _Add):
            run = replace(run, in_place=is_spare, dtype=dtype)
        operations.append(Operation(run, inputs, frozenset(source for source in inputs if last_use[source] == place)))
    return Tape(operations, dtype)


class _Recorder(TorchFunctionMode):
    def __init__(self, image: Tensor, layers: Mapping[Tensor, Convolution]) -> None:
        super().__init__()
        self.calls: list[Operation] = []
        self.places, self.others, self.gave_up = {id(image): 0}, 0, False
        self._layers, self._kept = layers, [image]  # kept, so that each id stays its own

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tracked = [value for value in tree_leaves((args, kwargs)) if id(value) in self.places]
        inputs, versions = [self.places[id(value)] for value in tracked], [value._version for value in tracked]
        result = func(*args, **kwargs)
        mutated = versions != [value._version for value in tracked]
        if not tracked or (result is tracked[0] and not mutated):
            return result
        if not isinstance(result, Tensor):  # a value that Python can branch on
            self.gave_up |= name not in ONLY_ASKS_THE_SHAPE
            return result

        run: Callable[..., tuple[Tensor, Backward]]
        if name == "conv2d" and args[1] in self._layers:
            run = _Convolve(self._layers[args[1]])
        elif name in ("relu", "relu_"):
            run = _Relu()
        elif name.strip("_") in ("add", "iadd") and not kwargs and [v.shape for v in tracked] == [result.shape] * 2:
            run = _Add()
        elif name == "max_pool2d":
            run = _MaxPool(args[1:], kwargs)
        else:
            self.others += 1
            self.gave_up |= mutated or smoothing.slope_of(name) is not None or not result.is_floating_point()
            run = _Other(func, tree_map(lambda value: _INPUT if id(value) in self.places else value, (args, kwargs)))
        self.calls.append(Operation(run, inputs))
        self.places[id(result)] = len(self.calls)
        self._kept.append(result)
        return result


@dataclass(frozen=True)
class _Convolve:
    layer: Convolution

    def __call__(self, x: Tensor) -> tuple[Tensor, Backward]:
        output, shape = self.layer.exact(x.contiguous(memory_format=CHANNELS_LAST)), x.shape
        return output, lambda gradient, _: [self.layer.transposed(gradient, shape)]


@dataclass(frozen=True)
class _Pointwise:
    in_place: bool = False
    dtype: torch.dtype = torch.float32  # of what the backward pass keeps


class _Relu(_Pointwise):
    def __call__(self, z: Tensor) -> tuple[Tensor, Backward]:
        kept = z.to(self.dtype, copy=True)

        def backward(gradient: Tensor, tau: float | None) -> list[Tensor]:
            if tau is None:
                return [torch.ops.aten.threshold_backward(gradient, kept, 0)]
            return [smoothing.SLOPES["relu"](torch.relu, kept, gradient, tau)]

        return z.relu_() if self.in_place else z.relu(), backward


class _Add(_Pointwise):
    def __call__(self, a: Tensor, b: Tensor) -> tuple[Tensor, Backward]:
        return a.add_(b) if self.in_place else a + b, lambda gradient, _: [gradient, gradient]


@dataclass(frozen=True, eq=False)
class _MaxPool:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, x: Tensor) -> tuple[Tensor, Backward]:
        output, indices = max_pool2d(x, *self.args, **self.kwargs | {"return_indices": True})
        _, channels, height, width = x.shape

        def backward(gradient: Tensor, _: float | None) -> list[Tensor]:
            by_pixel = (each.permute(0, 2, 3, 1).flatten(0, 2) for each in (indices, gradient))
            spread = gradient.new_zeros(height * width, channels).scatter_add_(0, *by_pixel)
            return [spread.view(1, height, width, channels).permute(0, 3, 1, 2)]

        return output, backward


_INPUT = object()


@dataclass(frozen=True, eq=False)
class _Other:
    func: Callable[..., Tensor]
    call: Any  # its arguments, with _INPUT for each that depends on the image

    def __call__(self, *values: Tensor) -> tuple[Tensor, Backward]:
        inputs = [value.detach().requires_grad_() for value in values]
        rest = iter(inputs)
        args, kwargs = tree_map(lambda value: next(rest) if value is _INPUT else value, self.call)
        with torch.enable_grad():
            output = self.func(*args, **kwargs)
        return output.detach(), lambda gradient, _: torch.autograd.grad(output, inputs, gradient.float(), True)

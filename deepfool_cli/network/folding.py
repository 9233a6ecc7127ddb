"""Folding each batch norm into the convolution before it. The pairs are found by watching one forward pass,
so this also works on models that cannot be traced."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from .slopes import leaves

ONLY_ASKS_THE_SHAPE = ("__get__", "dim", "size", "__len__", "numel", "is_floating_point")


def is_plain(layer: nn.Module, kind: type) -> bool:
    return type(layer) is kind and not layer._forward_hooks and not layer._forward_pre_hooks


@torch.no_grad()
def fold_batch_norms(model: nn.Module, image: Tensor) -> None:
    layers = dict(model.named_modules())
    convolutions = {name for name, layer in layers.items() if is_plain(layer, nn.Conv2d)}
    rests = {name: rest for name, layer in layers.items() if (rest := _without_its_norm(layer))}
    if not rests:
        return
    calls, uses = Counter[str](), _Uses()
    made_by: dict[int, tuple[str, Tensor]] = {}  # each convolution's output, kept so that its id stays its own
    pairs: list[tuple[str, Tensor, str]] = []  # a convolution, its output, and the norm that took it

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[name] += 1
        if name in convolutions:
            made_by[id(output)] = name, output
            uses.counts[id(output)] = 0
        elif id(inputs[0]) in made_by:
            pairs.append((*made_by[id(inputs[0])], name))

    with ExitStack() as hooks:
        for name in (*convolutions, *rests):
            hooks.enter_context(layers[name].register_forward_hook(partial(note, name)))
        with uses:
            model(image)
    folded = {}
    for first, output, second in pairs:
        if calls[first] == calls[second] == uses.counts[id(output)] == 1:
            conv: Any = layers[first]
            norm: Any = layers[second]
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            folded[norm] = rests[second]
    replace_layers(model, folded)


def replace_layers(model: nn.Module, new: dict[nn.Module, nn.Module]) -> None:
    """Under each of their names, since a layer can have several."""
    for parent in list(model.modules()):
        parent._modules.update({name: new[child] for name, child in parent._modules.items() if child in new})


def _without_its_norm(layer: nn.Module) -> nn.Module | None:
    """What is left of a batch norm with running statistics. timm's ends in an activation."""
    if not isinstance(layer, nn.BatchNorm2d) or layer.running_mean is None or not is_plain(layer, type(layer)):
        return None
    return nn.Identity() if type(layer) is nn.BatchNorm2d else getattr(layer, "act", None)


class _Uses(TorchFunctionMode):
    """Counts the functions that read each of the tensors whose ids it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[int, int] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") not in ONLY_ASKS_THE_SHAPE:
            for watched in self.counts.keys() & map(id, leaves([*args, *(kwargs or {}).values()])):
                self.counts[watched] += 1
        return func(*args, **kwargs or {})

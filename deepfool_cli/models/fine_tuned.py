"""The changes that fine-tuning usually makes to an architecture, as far as its checkpoint shows them."""

import json
import os
import re
from collections.abc import Callable

from torch import Tensor, nn

from ..errors import AdviceError
from .checkpoint import Checkpoint, State

CIFAR_SIDE = 32
CARD = """\
{file} has a head of several layers, and does not show those that have no weights. Start from these two files, put \
your own head in, and run with -m model.toml

# model.py
import {library}
from torch import nn

def net():
    model = {constructor}
    model.{place} = nn.Sequential(
{layers}
    )
    return model

# model.toml
architecture = "model.py:net"
weights = {weights}
{keys}"""


def has_cifar_stem(module: nn.Module, state: State) -> bool:
    stem = getattr(module, "conv1", None)
    is_resnet = isinstance(stem, nn.Conv2d) and stem.kernel_size == (7, 7) and hasattr(module, "maxpool")
    return is_resnet and "conv1.weight" in state and state["conv1.weight"].shape[2:] == (3, 3)


def with_cifar_stem(module: nn.Module, state: State) -> State:
    """A 3 x 3 convolution with no stride and no pooling. Such ResNets often have their own names for two layers."""
    outputs, inputs = state["conv1.weight"].shape[:2]
    module.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    module.maxpool = nn.Identity()
    state = {re.sub(r"^linear\.", "fc.", key): value for key, value in state.items()}
    return {key.replace(".shortcut.", ".downsample."): value for key, value in state.items()}


def fit_head(module: nn.Module, state: State, head: str, advice: Callable[[str], AdviceError]) -> list[str]:
    """Puts in a Linear, alone or after one layer without weights, where the checkpoint has that in place of the layer
    `head` or of a block that holds it. Returns what it assumed, and in doubt raises the advice for that block."""
    parts, expected = head.split("."), module.state_dict()
    for place in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
        ours, theirs = (_layers(keys, place) for keys in (expected, state))
        if not theirs or ours.keys() == theirs.keys():
            continue
        (name, weight), *more = theirs.items()
        if more or name not in ("", "0", "1") or weight.ndim != 2:
            raise advice(place)
        linear = nn.Linear(weight.shape[1], len(weight), bias=".".join(filter(None, (place, name, "bias"))) in state)
        before = [_dropout_or_relu(advice(place))] if name == "1" else []
        module.set_submodule(place, nn.Sequential(*before, linear) if name else linear)
        return [f"assuming that {place}.0, which has no weights, is a Dropout or a ReLU"] if before else []
    return []


def _dropout_or_relu(advice: AdviceError) -> nn.Module:
    """The two are alike only on features that are never negative. The model's first pass shows whether they are."""

    def check(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        hook.remove()
        if inputs[0].min() < 0:
            raise advice

    hook = (layer := nn.Identity()).register_forward_pre_hook(check)
    return layer


def card_to_start_from(
    checkpoint: Checkpoint, architecture: str, state: State, preset: dict[str, object], place: str
) -> AdviceError:
    layers = _layers(state, place)
    lines = []
    for name in map(str, range(max(map(int, layers)) + 1)) if all(map(str.isdecimal, layers)) else layers:
        if name not in layers:
            lines.append("...,  # your activation or dropout")
        elif layers[name].ndim == 2:
            lines.append("nn.Linear({1}, {0}),".format(*layers[name].shape))
        else:
            lines.append(f"...,  # your layer with weights of {list(layers[name].shape)}")
    in_timm = architecture.startswith("timm:")
    text = CARD.format(
        file=os.path.basename(checkpoint.file),
        library="timm" if in_timm else "torchvision",
        constructor=f"timm.create_model({architecture[5:]!r})" if in_timm else f"torchvision.models.{architecture}()",
        place=re.sub(r"\.(\d+)", r"[\1]", place),
        layers="\n".join(" " * 8 + line for line in lines),
        weights=json.dumps(":".join(filter(None, (checkpoint.file, checkpoint.key)))),
        keys="\n".join(f"{key} = {json.dumps(value)}" for key, value in preset.items()),
    )
    return AdviceError(text)


def _layers(state: State, place: str) -> State:
    """The weights under `place`, by their layer's name within it."""
    found = (re.fullmatch(rf"{re.escape(place)}\.(?:(.*)\.)?weight", key) for key in state)
    return {match[1] or "": state[match[0]] for match in found if match}

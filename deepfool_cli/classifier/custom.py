"""The user's own architectures, as a card names them: a class, a function or a torch.export file."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..errors import UsageError, reason
from .card import Card
from .checkpoint import load_strictly, read_checkpoint
from .model import weights_sha256
from .zoo import Built


def build_custom(card: Card) -> Built:
    try:
        built = _load_exported(card) if card.architecture.endswith(".pt2") else _construct(card)
    except UsageError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise UsageError(f"cannot build {card.architecture}: {type(error).__name__}: {reason(error)}") from error
    if card.weights:
        holder = built.module.graph if isinstance(built.module, Exported) else built.module
        load_strictly(holder, read_checkpoint(card.weights), card.weights, card.architecture)
    built.module.eval().float()
    return built


def _construct(card: Card) -> Built:
    place, _, attribute = card.architecture.rpartition(":")
    if card.folder not in sys.path:
        sys.path.insert(0, card.folder)  # as for a script: the code may import its neighbours
    if place.endswith(".py"):
        spec = importlib.util.spec_from_file_location("deepfool_card", os.path.join(card.folder, place))
        assert spec and spec.loader
        code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(code)
    else:
        code = importlib.import_module(place)
    make = getattr(code, attribute)

    module, drew_numbers = _make_with_seed(make, 0)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{card.architecture} gives a {type(module).__name__}, not a torch.nn.Module")
    if drew_numbers and not card.weights and weights_sha256(module) != weights_sha256(_make_with_seed(make, 1)[0]):
        raise UsageError(f"{card.architecture} has random weights; name a checkpoint under `weights` in the card")
    return Built(card.architecture, module, weights_file=card.weights, code_file=code.__file__)


def _make_with_seed(make: Callable[[], nn.Module], seed: int) -> tuple[nn.Module, bool]:
    with torch.random.fork_rng(devices=[]):
        before = torch.default_generator.manual_seed(seed).get_state()
        return make(), not torch.equal(before, torch.get_rng_state())


def _load_exported(card: Card) -> Built:
    path = os.path.join(card.folder, card.architecture)
    with open(path, "rb") as file:
        program = torch.export.load(file)
    (name,) = program.graph_signature.user_inputs
    batch, channels, *sides = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    module = Exported(program.module(), batch if isinstance(batch, int) else None)
    preset = {"channels": channels, "crop": sides} if all(isinstance(side, int) for side in sides) else {}
    return Built(card.architecture, module, preset, weights_file=card.weights or path, code_file=path)


class Exported(nn.Module):
    """An exported graph, which refuses eval() and may accept only the batch size it was exported with."""

    def __init__(self, graph: nn.Module, batch_size: int | None) -> None:
        super().__init__()
        self.graph, self.fixed_batch_size = graph, batch_size

    def train(self, mode: bool = True) -> "Exported":
        return self

    def forward(self, images: Tensor) -> object:
        return self.graph(images.contiguous())

"""The user's own architectures, as a card names them: a class, a function, or a TorchScript or torch.export file."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..errors import UsageError, reason
from .card import Card, is_model_file
from .checkpoint import is_torchscript, load_strictly, read_checkpoint
from .classifier import weights_sha256
from .imports import beside, import_code
from .zoo import Built

ONLY_WEIGHTS = "holds no model that can run by itself: use --model ARCHITECTURE --weights FILE, or write a model card"


def build_custom(card: Card) -> Built:
    try:
        built = _load_file(card) if is_model_file(card.architecture) else _construct(card)
    except UsageError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise UsageError(f"cannot build {card.architecture}: {type(error).__name__}: {reason(error)}") from error
    if card.weights:
        holder = built.module.graph if isinstance(built.module, Exported) else built.module
        state, classes = read_checkpoint(card.weights)
        load_strictly(holder, state, card.weights, card.architecture)
        built = replace(built, classes=classes)
    built.module.eval().float()
    return built


def imported(name: str, card: Card) -> Any:
    """What a card means by "file.py:name" or "package.module:name"."""
    place, _, attribute = name.rpartition(":")
    try:
        with beside(card.folder, os.path.dirname(os.path.join(card.folder, place))):
            return getattr(import_code(place, card.folder), attribute)
    except Exception as error:  # the user's code can raise anything
        raise UsageError(f"cannot import {name}: {type(error).__name__}: {reason(error)}") from error


def _construct(card: Card) -> Built:
    place, _, attribute = card.architecture.rpartition(":")
    with beside(card.folder, os.path.dirname(os.path.join(card.folder, place))):
        code = import_code(place, card.folder)
        return Built(
            card.architecture,
            _make(partial(getattr(code, attribute), **card.arguments), card),
            weights_file=card.weights,
            code_file=code.__file__,
        )


def _make(make: Callable[[], nn.Module], card: Card) -> nn.Module:
    module, drew_numbers = _make_with_seed(make, 0)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{card.architecture} gives a {type(module).__name__}, not a torch.nn.Module")
    if drew_numbers and not card.weights and weights_sha256(module) != weights_sha256(_make_with_seed(make, 1)[0]):
        raise UsageError(f"{card.architecture} has random weights; name a checkpoint under `weights` in the card")
    return module


def _make_with_seed(make: Callable[[], nn.Module], seed: int) -> tuple[nn.Module, bool]:
    with torch.random.fork_rng(devices=[]):
        before = torch.default_generator.manual_seed(seed).get_state()
        return make(), not torch.equal(before, torch.get_rng_state())


def _load_file(card: Card) -> Built:
    path, name = os.path.join(card.folder, card.architecture), os.path.basename(card.architecture)
    records = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    if records and is_torchscript(path):
        scripted = torch.jit.load(path, map_location="cpu")
        stem = next((weight for weight in scripted.parameters() if weight.ndim == 4), None)
        grey = {"channels": 1} if stem is not None and stem.shape[1] == 1 else {}
        return Built(name, scripted, grey, weights_file=card.weights or path, code_file=path)
    if not path.lower().endswith(".pt2") and not any(record.endswith("archive_format") for record in records):
        raise UsageError(f"{name} {ONLY_WEIGHTS}")
    with open(path, "rb") as file:
        program = torch.export.load(file)
    module = Exported(program.module())
    _, channels, *sides = module.input_shape
    preset = {"channels": channels, "crop": sides} if all(isinstance(side, int) for side in sides) else {}
    return Built(name, module, preset, weights_file=card.weights or path, code_file=path)


class Exported(nn.Module):
    """An exported graph, which refuses eval() and may accept only the batch size it was exported with."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        self.input_shape = next(node for node in graph.graph.nodes if node.op == "placeholder").meta["val"].shape
        self.fixed_batch_size = self.input_shape[0] if isinstance(self.input_shape[0], int) else None

    def train(self, mode: bool = True) -> "Exported":
        return self

    def forward(self, images: Tensor) -> object:
        return self.graph(images.contiguous())

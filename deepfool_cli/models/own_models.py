"""The user's own architectures, as a card names them: a class, a function, or a TorchScript or torch.export file."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..errors import UsageError, failing_as
from .card import Card, is_model_file
from .checkpoint import load_strictly, read_checkpoint
from .classifier import weights_sha256
from .wrappers import Exported, bypass_parallel_layers, unwrapped
from .zoo import Built

ONLY_WEIGHTS = "holds no model that can run by itself: use --model ARCHITECTURE --weights FILE, or write a model card"


def build_custom(card: Card) -> Built:
    with failing_as(UsageError, f"cannot build {card.architecture}"):
        built = _load_file(card) if is_model_file(card.architecture) else _construct(card)
    if card.weights:
        holder = built.module.graph if isinstance(built.module, Exported) else built.module
        checkpoint = read_checkpoint(card.weights)
        load_strictly(holder, checkpoint.state, checkpoint.file, card.architecture)
        built = built.loaded_from(checkpoint)
    module = unwrapped(built.module)
    bypass_parallel_layers(module)
    return replace(built, module=module.eval().float())


def imported(name: str, card: Card) -> Any:
    """What a card means by "file.py:name" or "package.module:name"."""
    place, _, attribute = name.rpartition(":")
    with failing_as(UsageError, f"cannot import {name}"), _imported(place, card.folder) as code:
        return getattr(code, attribute)


def _construct(card: Card) -> Built:
    place, _, attribute = card.architecture.rpartition(":")
    with _imported(place, card.folder) as code:
        module = _make(partial(getattr(code, attribute), **card.arguments), card)
    return Built(card.architecture, module, code_file=code.__file__)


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
    importlib.import_module("torchvision")  # the file may use its operators
    path = os.path.join(card.folder, card.architecture)
    name = os.path.basename(card.architecture)
    records = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    if any(record.partition("/")[2] == "constants.pkl" for record in records):
        from torch.jit._serialization import load  # torch still has the reader, but no public name for it

        scripted = load(path, map_location="cpu")
        stem = next((weight for weight in scripted.parameters() if weight.ndim == 4), None)
        grey = {"channels": 1} if stem is not None and stem.shape[1] == 1 else {}
        return Built(name, scripted, grey, weights_file=path, code_file=path)
    if not path.lower().endswith(".pt2") and not any(record.endswith("archive_format") for record in records):
        raise UsageError(f"{name} {ONLY_WEIGHTS}")
    with open(path, "rb") as file:
        program = torch.export.load(file)
    module = Exported(program.module())
    _, channels, *sides = module.input_shape
    preset = {"channels": channels, "crop": sides} if all(isinstance(side, int) for side in sides) else {}
    return Built(name, module, preset, weights_file=path, code_file=path)


def _import(place: str, folder: str) -> ModuleType:
    """`place` is a file relative to `folder`, or a module's name."""
    if not place.endswith(".py"):
        return importlib.import_module(place)
    spec = importlib.util.spec_from_file_location("deepfool_card", os.path.join(folder, place))
    assert spec and spec.loader
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(code)
    return code


@contextmanager
def _imported(place: str, card_folder: str) -> Iterator[ModuleType]:
    """As a script would be, with its own neighbours and not another card's modules of the same name."""
    folders = (card_folder, os.path.dirname(os.path.join(card_folder, place)))
    sys.path[:] = [
        *folders,
        *(folder for folder in sys.path if folder not in folders),
    ]  # `forward` may import too
    importlib.invalidate_caches()
    offered = {module.name for module in pkgutil.iter_modules(folders)}
    offered |= {name for folder in filter(os.path.isdir, folders) for name in os.listdir(folder)}
    shadowed = {name for name in offered if name in sys.modules and _is_the_users(name)}
    set_aside = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in shadowed}
    # Python would trust cached bytecode after an edit in the same second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield _import(place, card_folder)
    finally:
        sys.dont_write_bytecode = writes_none
        sys.modules.update(set_aside)


def _is_the_users(name: str) -> bool:
    if name in sys.stdlib_module_names or name in ("__main__", __name__.partition(".")[0]):
        return False
    module = vars(sys.modules[name])
    place = module.get("__file__") or next(iter(module.get("__path__", ())), "")
    return not place.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))

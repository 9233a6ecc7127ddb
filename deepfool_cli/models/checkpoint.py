"""Reading a checkpoint without running code, and loading it strictly."""

import argparse
import collections
import os
import pathlib
import pickle
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import UsageError, reason, some_of
from . import plain_pickle
from .class_files import ClassNames, names_in

State = dict[str, Tensor]

# Where training scripts keep the weights, likeliest first.
NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state", "weights")
CLASS_KEYS = ("class_to_idx", "idx_to_class", "id2label", "classes", "class_names")


class Checkpoint(NamedTuple):
    state: State
    classes: ClassNames  # if the training script saved them
    file: str
    key: str | None  # of the state, if the file holds several
    assumptions: tuple[str, ...]


def read_checkpoint(name: str) -> Checkpoint:
    """`name` is FILE, or FILE:KEY for one of several sets of weights."""
    path, _, wanted = name.rpartition(":")
    if os.path.exists(name) or not os.path.isfile(path):
        path, wanted = name, ""
    try:
        content = _content(path)
    except Exception as error:  # a damaged file fails in as many ways as there are parsers
        raise UsageError(_explain(path, error)) from error
    states = {"/".join(place): state for place, state in _nested_states(content)}
    key = _chosen(list(states), wanted, path)
    others = some_of(other for other in states if other != key)
    guess = f"assuming that the weights are {key}, and not {others}; --weights FILE:KEY chooses"
    assumptions = (guess,) if others and not wanted else ()
    return Checkpoint(states[key], _class_names(content), path, key if others else None, assumptions)


def _content(path: str) -> Any:
    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return safetensors.torch.load_file(path)
    if start.startswith(b"PK"):
        try:
            return torch.load(path, map_location="cpu", weights_only=False, pickle_module=plain_pickle)
        except pickle.UnpicklingError as error:
            if "GLOBAL torch." not in str(error):  # torch's own reader knows rarer kinds of tensor
                raise
    with torch.serialization.safe_globals(_plain_data_types()):
        return torch.load(path, map_location="cpu", weights_only=True)


def _class_names(content: Any) -> ClassNames:
    for key in CLASS_KEYS if isinstance(content, Mapping) else ():
        saved = content.get(key)
        saved = saved.strings() if isinstance(saved, plain_pickle.Record) else saved
        if isinstance(saved, Mapping) or (isinstance(saved, list | tuple) and all(isinstance(n, str) for n in saved)):
            with suppress(ValueError, TypeError):
                return names_in(saved)
    return ClassNames()


def _chosen(keys: list[str], wanted: str, path: str) -> str:
    if not keys:
        raise UsageError(f"{path} holds no state dict")
    if wanted in keys or (len(keys) == 1 and not wanted):
        return wanted or keys[0]
    for likely in [wanted] if wanted else NESTING_KEYS:
        if len(found := [key for key in keys if key.partition("/")[0] == likely]) == 1:
            return found[0]
    if keys == [""]:
        raise UsageError(f"{path} holds only one state dict, so it takes no :{wanted}")
    raise UsageError(f"{path} holds the state dicts {some_of(keys, 8)}; choose one, as in --weights {path}:{keys[0]}")


def _plain_data_types() -> list[Any]:
    """What training scripts save beside the weights. None of it can run code."""
    numpy_makers = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    return [
        *(argparse.Namespace, pathlib.PosixPath, collections.defaultdict, dict, list, int, float),
        *(np.ndarray, np.dtype, *numpy_makers, *(type(np.dtype(code)) for code in "?bBhilefd")),
        *((maker, f"numpy.core.multiarray.{maker.__name__}") for maker in numpy_makers),  # type: ignore[union-attr]
    ]


def _explain(path: str, error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)|Unsupported operand 149|Can only \w+", str(error))
    if isinstance(error, pickle.UnpicklingError) and found:
        cause = f"would run code ({found[1]})" if found[1] else "torch cannot read safely in its old file format"
        return (
            f"{path} is a pickle that {cause}. If you trust it, convert it with: "
            'python -c "import sys, torch; m = torch.load(sys.argv[1], weights_only=False); '
            f"m = next((m[k] for k in {NESTING_KEYS} if k in m), m) if isinstance(m, dict) else m; "
            "torch.save(dict(m if isinstance(m, dict) else m.state_dict()), 'weights.pth')\" "
            f"{shlex.quote(path)}"
        )
    if isinstance(error, OSError):
        return f"cannot read {path}: {reason(error)}"
    return f"{path} is damaged, or is not a state dict saved by torch.save or safetensors"


def _nested_states(content: object, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], State]]:
    if not isinstance(content, Mapping):
        return
    inner = [
        found
        for key, value in content.items()
        if isinstance(key, str)  # an optimiser's state is keyed by integers
        for found in _nested_states(value, (*place, key))
    ]
    tensors = {key: value for key, value in content.items() if isinstance(value, Tensor)}
    if inner:
        yield from inner
    elif any(tensor.ndim > 1 for tensor in tensors.values()):
        yield place, tensors


def rename_keys(state: State, expected: Collection[str]) -> State:
    """Undo the prefixes of DataParallel, Lightning, torch.compile and the like."""
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    votes = collections.Counter(
        key[:start]
        for key in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected
    )
    prefix = max(votes, key=votes.__getitem__, default="")
    return {key.removeprefix(prefix): value for key, value in state.items()}


def load_strictly(module: nn.Module, state: State, source: str, architecture: str) -> None:
    expected = module.state_dict()
    state = rename_keys(state, expected)
    faults = {
        # Batch counters play no part in inference, and older files lack them.
        "missing": [key for key in expected if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in expected],
        "wrong shape": [
            f"{key} is {list(value.shape)}, not {list(expected[key].shape)}"
            for key, value in state.items()
            if key in expected and value.shape != expected[key].shape
        ],
    }
    if listed := "; ".join(f"{fault}: {some_of(keys)}" for fault, keys in faults.items() if keys):
        raise UsageError(f"{source} does not fit {architecture}: {listed}")
    expected.update(state)  # `expected` carries the version metadata that MNASNet insists on
    module.load_state_dict(expected)

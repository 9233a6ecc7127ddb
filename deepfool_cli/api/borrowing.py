"""A library leaves its caller as it found it, also when two calls overlap."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from .. import noise
from ..models.wrappers import bypass_parallel_layers
from ..network import smoothing

_turn = threading.Lock()
_has_turn = ContextVar("has_turn", default=False)  # a call's own threads inherit it, and its data may call again


def _renew_turn() -> None:
    global _turn
    _turn = threading.Lock()


os.register_at_fork(after_in_child=_renew_turn)


@contextmanager
def in_turn() -> Iterator[None]:
    """A call changes a model's mode and torch's global settings for a time, so others wait until they are back."""
    with ExitStack() as stack:
        if not _has_turn.get():
            stack.enter_context(_turn)
            stack.callback(_has_turn.reset, _has_turn.set(True))
        stack.enter_context(torch.inference_mode(False))
        yield


@contextmanager
def borrowed(module: Any, device: torch.device) -> Iterator[Any]:
    """The module in eval mode, float32 and on `device`. Call it `in_turn`."""
    with ExitStack() as stack:
        if device.type != "cpu":  # these hold tensors there
            stack.callback(noise.uniform.cache_clear)
            stack.callback(smoothing.offsets.cache_clear)
        stack.callback(bypass_parallel_layers(module))
        tensors = [*module.parameters(), *module.buffers()]
        if any(t.device != device or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
            module = copy.deepcopy(module).to(device, torch.float32)
        modes = {layer: layer.training for layer in module.modules() if hasattr(layer, "training")}
        stack.callback(_set_modes, modes)
        yield module.eval() if any(modes.values()) else module


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Through `train`, which may do work, as LoRA's does. Parents come first, since they set their children too."""
    for layer, training in modes.items():
        if layer.training != training:
            layer.train(training)

"""A library leaves its caller as it found it, also when two calls overlap."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import nn

from .. import noise
from ..models.wrappers import bypass_parallel_layers
from ..network import smoothing

_is_in_a_call = ContextVar("is_in_a_call", default=False)  # a model may itself call again


class Turn:
    """A call changes a model's mode and torch's global settings for a time, so others wait until they are back."""

    _lock = threading.Lock()

    @classmethod
    def renew(cls) -> None:
        cls._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._guard, self._has_lock, self._is_over = threading.Lock(), False, False
        if not _is_in_a_call.get():
            self._take()
        self._token = _is_in_a_call.set(True)
        return self

    def __exit__(self, *failure: object) -> None:
        _is_in_a_call.reset(self._token)
        self._is_over = True
        self._give_up()

    def lent_while_reading[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """The caller's data may come from another call, in any thread. That one ends before this one goes on."""
        while True:
            had_lock = self._give_up()
            try:
                item = next(items, None)
            finally:
                if had_lock:
                    self._take()
            if item is None:
                return
            yield item

    def _take(self) -> None:
        self._lock.acquire()
        self._has_lock = True
        if self._is_over:  # the call failed while its data was being read
            self._give_up()

    def _give_up(self) -> bool:
        with self._guard:
            had_lock, self._has_lock = self._has_lock, False
        if had_lock:
            self._lock.release()
        return had_lock


os.register_at_fork(after_in_child=Turn.renew)


@contextmanager
def borrowed(module: Any, device: torch.device) -> Iterator[Any]:
    """The module in eval mode, float32 and on `device`. Call it within a `Turn`."""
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

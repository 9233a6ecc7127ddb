"""A library leaves its caller as it found it, also when two calls overlap."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch
from torch import nn

from .. import noise
from ..models.wrappers import bypass_parallel_layers
from ..network import smoothing

_is_in_a_call = ContextVar("is_in_a_call", default=False)  # a model may itself call again


class Turn:
    """A call changes a model's mode and torch's global settings for a time, so others wait until they are back."""

    _changed = threading.Condition()
    _begun: ClassVar[list[Turn]] = []  # each within the one before, which has lent its turn
    _is_lent = False

    @classmethod
    def renew(cls) -> None:
        cls._changed, cls._begun = threading.Condition(), []

    def __enter__(self) -> Self:
        with self._changed:
            self._changed.wait_for(lambda: not self._begun or self._begun[-1]._is_lent or _is_in_a_call.get())
            self._begun.append(self)
        self._token = _is_in_a_call.set(True)
        return self

    def __exit__(self, *failure: object) -> None:
        _is_in_a_call.reset(self._token)
        with self._changed:
            self._begun.remove(self)
            self._changed.notify_all()

    def lent_while_reading[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """The caller's data may come from another call, in any thread. That one ends before this one goes on."""
        while True:
            with self._changed:
                self._is_lent = True
                self._changed.notify_all()
            try:
                item = next(items, None)
            finally:
                with self._changed:
                    self._is_lent = False
                    self._changed.wait_for(lambda: self not in self._begun[:-1])
            if item is None:
                return
            yield item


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

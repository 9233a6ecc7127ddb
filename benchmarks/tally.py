"""Counting and timing the model's passes, in whichever thread or worker process they happen."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from deepfool_cli.network.passes import Network


class Tally:
    def __init__(self) -> None:
        self._shared = multiprocessing.Value("d")

    def add(self, amount: float) -> None:
        with self._shared.get_lock():
            self._shared.value += amount

    @property
    def total(self) -> float:
        return self._shared.value


@contextmanager
def model_passes() -> Iterator[tuple[Tally, Tally]]:
    """The images that go forward, and the seconds of the forward and backward passes."""
    images, seconds = Tally(), Tally()
    forward, forward_only = Network.run, Network.logits

    def timed(function: Any, *inputs: Any) -> Any:
        started = time.perf_counter()
        result = function(*inputs)
        seconds.add(time.perf_counter() - started)
        return result

    def run(network: Network, levels: Any) -> Any:
        images.add(len(levels))
        done = timed(forward, network, levels)
        return done._replace(gradient=lambda *inputs: timed(done.gradient, *inputs))

    def logits(network: Network, levels: Any) -> Any:
        images.add(len(levels))
        return timed(forward_only, network, levels)

    with patch.multiple(Network, run=run, logits=logits):
        yield images, seconds

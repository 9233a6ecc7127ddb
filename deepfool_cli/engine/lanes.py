"""Fitting the loop to the machine: how large a batch, and how many loops side by side."""

from dataclasses import dataclass

import torch

from ..classifier.network import Network
from ..machine import cores, unbind_thread

MOST_LANES = 8  # beyond this they wait for each other at Python's interpreter lock
SMALL_INPUT_VALUES = 3 * 96 * 96
BATCH_VALUES = {"cpu": 1 << 18, "cuda": 128 * 3 * 224 * 224}
MOST_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Lanes:
    """Each lane is a thread that runs the loop on a batch of its own."""

    count: int
    batch_size: int
    threads: int  # torch's, within each lane

    @classmethod
    def fit(cls, network: Network, batch_size: int | None, image_count: int | None) -> "Lanes":
        kind, threads = network.device.type, cores()
        if batch_size is None:
            # On a CPU, one large image a core beats a shared batch: cores never wait for each other, the
            # work stays in cache, and no backward pass carries an image that is already fooled.
            alone = kind == "cpu" and network.input_values > SMALL_INPUT_VALUES
            batch_size = 1 if alone else min(MOST_BATCH_SIZE, max(1, BATCH_VALUES[kind] // network.input_values))
        batch_size = min(batch_size, network.fixed_batch_size or batch_size)
        if batch_size > 1 and not network.takes_batches():
            batch_size = 1
        # Batches of one give the same results whichever lane takes which image. Larger ones would not.
        side_by_side = kind == "cpu" and batch_size == 1 and network.thread_safe
        count = min(threads, MOST_LANES, image_count or threads) if side_by_side else 1
        return cls(count, batch_size, threads // count if kind == "cpu" else 1)


def use_threads(count: int) -> None:
    """Set how many threads torch uses for the calling thread's work."""
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(count)
    unbind_thread()

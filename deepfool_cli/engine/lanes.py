"""Fitting the loop to the machine: how large a batch, and how many loops side by side."""

import sys
import threading
from dataclasses import dataclass

import torch

from ..machine import cores, memory, unbind_thread
from ..network.passes import Network
from .worker import can_fork

SMALL_INPUT_VALUES = 3 * 96 * 96
BATCH_VALUES = {"cpu": 1 << 19, "cuda": 128 * 3 * 224 * 224}
MOST_BATCH_SIZE = 4096
LEAST_SHARED_BATCH = 16
WORKER_BYTES = 1 << 29
# Threads wait for each other at Python's interpreter lock, and most of all with small inputs.
MOST_THREADS, MOST_THREADS_WITH_BATCHES = 8, 2
GPU_LANES = 3  # while one lane's files are rendered on the CPU, the others keep the GPU busy
GPU_MEMORY_SHARE = 0.4  # of what is free. A few images can get a second graph beside their batch's.


@dataclass(frozen=True)
class Lanes:
    """Each lane runs the loop on a batch of its own, in a thread or a forked process."""

    count: int
    batch_size: int
    threads: int  # torch's, within each lane
    forked: bool = False

    @classmethod
    def fit(cls, network: Network, batch_size: int | None, image_count: int | None, may_fork: bool = False) -> "Lanes":
        """A given `batch_size` is for the whole process. A stream has no `image_count`."""
        on_cpu, images = network.device.type == "cpu", image_count or sys.maxsize
        # One large image a core beats a shared batch: cores never wait for each other, the work stays in cache,
        # and no backward pass carries an image that is already fooled.
        one_by_one = on_cpu and batch_size is None and network.input_values > SMALL_INPUT_VALUES
        if one_by_one or (batch_size != 1 and not network.try_batches()):
            batch_size = 1
        most = images if on_cpu and batch_size == 1 else 1 if batch_size else max(1, images // LEAST_SHARED_BATCH)
        most = most if network.thread_safe else 1

        workers = min(cores(), memory() // WORKER_BYTES)
        if forked := bool(may_fork and network.fork_safe and 1 < workers <= most and can_fork()):
            count = workers
        elif on_cpu:
            count = min(most, cores(), MOST_THREADS if batch_size else MOST_THREADS_WITH_BATCHES)
        else:
            count = min(most, GPU_LANES)
        batch_size = batch_size or _batch_size(network, count, images)
        batch_size = max(1, min(batch_size, network.fixed_batch_size or batch_size))
        return cls(count, batch_size, cores() // count if on_cpu and not forked else 1, forked)


def _batch_size(network: Network, lanes: int, images: int) -> int:
    size = min(MOST_BATCH_SIZE, BATCH_VALUES[network.device.type] // network.input_values, -(-images // lanes))
    if network.device.type == "cpu":
        return size
    room = GPU_MEMORY_SHARE * torch.cuda.mem_get_info(network.device)[0] / lanes
    return min(size, int(room / network.bytes_per_image()))


def use_threads(count: int) -> None:
    """Set how many threads torch uses for the calling thread's work."""
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(count)
    if threading.current_thread() is not threading.main_thread():
        unbind_thread()

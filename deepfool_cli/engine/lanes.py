"""Fitting the loop to the machine: how large a batch, and how many loops side by side."""

from dataclasses import dataclass

import torch

from ..classifier.network import Network
from ..machine import cores, unbind_thread

MOST_LANES = 8  # beyond this they wait for each other at Python's interpreter lock
SMALL_INPUT_VALUES = 3 * 96 * 96
BATCH_VALUES = {"cpu": 1 << 19, "cuda": 128 * 3 * 224 * 224}
MOST_BATCH_SIZE = 4096
SMALL_LANES = 2  # on a CPU. Small inputs spend much of their time in Python, which more lanes could not share.
GPU_LANES = 3  # while one lane's files are rendered on the CPU, the others keep the GPU busy
GPU_MEMORY_SHARE = 0.4  # of what is free. A few images can get a second graph beside their batch's.
LEAST_SHARED_BATCH = 16


@dataclass(frozen=True)
class Lanes:
    """Each lane is a thread that runs the loop on a batch of its own."""

    count: int
    batch_size: int
    threads: int  # torch's, within each lane

    @classmethod
    def fit(cls, network: Network, batch_size: int | None, image_count: int | None) -> "Lanes":
        on_cpu, threads = network.device.type == "cpu", cores()
        most_lanes = (min(threads, MOST_LANES) if on_cpu else GPU_LANES) if network.thread_safe else 1
        one_by_one = on_cpu and batch_size is None and network.input_values > SMALL_INPUT_VALUES
        # One large image a core beats a shared batch: cores never wait for each other, the work stays in cache,
        # and no backward pass carries an image that is already fooled.
        if one_by_one or (batch_size != 1 and not network.takes_batches()):
            batch_size = 1
        if batch_size is not None:  # the user's is for the whole process
            count = most_lanes if on_cpu and batch_size == 1 else 1
        else:
            count = min(
                most_lanes,
                SMALL_LANES if on_cpu else GPU_LANES,
                max(1, (image_count or MOST_BATCH_SIZE) // LEAST_SHARED_BATCH),
            )
            batch_size = min(MOST_BATCH_SIZE, BATCH_VALUES[network.device.type] // network.input_values)
            batch_size = min(batch_size, -(-(image_count or count * batch_size) // count))
            if not on_cpu:
                room = GPU_MEMORY_SHARE * torch.cuda.mem_get_info(network.device)[0] / count
                batch_size = min(batch_size, int(room / network.bytes_per_image()))
        count = max(1, min(count, image_count or count))
        batch_size = max(1, min(batch_size, network.fixed_batch_size or batch_size))
        return cls(count, batch_size, threads // count if on_cpu else 1)


def use_threads(count: int) -> None:
    """Set how many threads torch uses for the calling thread's work."""
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(count)
    unbind_thread()

"""The cores and memory that this process really has."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MOST_PIXELS = 40_000_000  # keeps a run on 12-megapixel photos under 3 GB, however many cores there are
BYTES_PER_PIXEL = 64  # decoded, rendered, kept and encoded copies, in all the queues, with room to spare


def cores() -> int:
    """Within the affinity mask and a container's quota: an equal share under torchrun, else OMP_NUM_THREADS."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    with suppress(KeyError, ValueError):
        if processes := int(os.environ["LOCAL_WORLD_SIZE"]):
            return max(1, count // processes)
    with suppress(KeyError, ValueError):
        count = min(count, max(1, int(os.environ["OMP_NUM_THREADS"])))
    return count


def memory() -> int:
    """In bytes, within a container's limit."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        size = min(size, int((CGROUP / "memory.max").read_text()))
    return size


def pixel_budget() -> int:
    """How many pixels each part of the pipeline may hold. One picture is always let through."""
    return min(memory() // BYTES_PER_PIXEL, 14_000_000 * cores(), MOST_PIXELS)

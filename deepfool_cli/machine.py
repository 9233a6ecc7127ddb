"""The cores and memory that this process really has, and its place under a launcher."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PIXELS_PER_CORE = 14_000_000  # a phone's photo; more would only wait in memory
BYTES_PER_PIXEL = 128  # decoded, rendered, kept and encoded copies, in all the queues, with room to spare
TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(run|launch)")


class Launch(NamedTuple):
    rank: int = 0
    processes: int = 1
    local_rank: int | None = None
    sharing_cores: int = 1  # the processes on this machine that have not been given cores of their own
    stops_together: bool = False  # the launcher stops them all as soon as one fails


def launch() -> Launch:
    """Only if torchrun or srun started this very process. A training job's children inherit its variables."""
    variables = os.environ
    with suppress(KeyError, ValueError):
        if "TORCHELASTIC_RUN_ID" in variables and _parent_is_torchrun():
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            rank, processes, local_rank, sharing_cores = (int(variables[name]) for name in names)
            return Launch(rank, processes, local_rank, sharing_cores, stops_together=True)
        if int(variables["SLURM_TASK_PID"]) == os.getpid():
            names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_TASK_PID")
            rank, processes, local_rank, _ = (int(variables[name]) for name in names)
            return Launch(rank, processes, local_rank)
    return Launch()


def _parent_is_torchrun() -> bool:
    import psutil

    with suppress(psutil.Error):
        return any(map(TORCHRUN.search, psutil.Process(os.getppid()).cmdline()[:4]))
    return False


def cores() -> int:
    """Within the affinity mask and a container's or Slurm's limit: an equal share under torchrun, else at most
    OMP_NUM_THREADS."""
    import loky

    count = loky.cpu_count()
    if places := _openmp_cores():  # OpenMP has narrowed this thread's mask to the first of them
        count = len(places)
    if (sharing := launch().sharing_cores) > 1:
        return max(1, count // sharing)
    for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"):
        with suppress(KeyError, ValueError):
            count = min(count, max(1, int(os.environ[name])))
    return count


def unbind_thread() -> None:
    """Under OMP_PROC_BIND, every new thread inherits the one core that OpenMP bound the main thread to."""
    if places := _openmp_cores():
        os.sched_setaffinity(0, places)


def _openmp_cores() -> set[int]:
    """The cores that torch's OpenMP binds its threads to, or none if it does not bind them."""
    openmp, found = ctypes.CDLL(None), set[int]()
    if "torch" in sys.modules and hasattr(openmp, "omp_get_num_places") and hasattr(os, "sched_setaffinity"):
        for place in range(openmp.omp_get_num_places()):
            ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, ids)
            found.update(ids)
    return found


def memory() -> int:
    """In bytes, within a container's or Slurm's limit."""
    import psutil

    return min([psutil.virtual_memory().total, *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """Those of this process's cgroup and of its ancestors, in versions 1 and 2."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                yield int((CGROUPS / controllers / folder / name).read_text())


def pixel_budget() -> int:
    """How many pixels each part of the pipeline may hold. One picture is always let through."""
    return min(memory() // BYTES_PER_PIXEL, PIXELS_PER_CORE * cores())

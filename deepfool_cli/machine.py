"""The cores and memory that this process really has, and its share of the inputs."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .errors import UsageError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
TORCHRUN = re.compile(r"torchrun|torch\.distributed\.(run|launch)")


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"a shard is I/N with I from 0 to N-1, such as 0/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def owns(self, path: str) -> bool:
        if self.total == 1:
            return True
        return int.from_bytes(hashlib.sha256(os.fsencode(path)).digest()[:8]) % self.total == self.number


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
    if (sharing := launch().sharing_cores) > 1:
        return max(1, count // sharing)
    for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"):
        with suppress(KeyError, ValueError):
            count = min(count, max(1, int(os.environ[name])))
    return count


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

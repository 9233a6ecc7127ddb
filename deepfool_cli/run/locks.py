"""Who may use an output folder. The locks are the kernel's, so they die with their process."""

import fcntl
import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from ..errors import BusyError, WriteError, reason
from ..machine import Shard

STATE_PREFIX = ".deepfool-"

_open_files = weakref.WeakSet[IO[bytes]]()


def _let_go() -> None:
    """A forked process must not keep its parent's locks alive."""
    for file in _open_files:
        file.close()


os.register_at_fork(after_in_child=_let_go)


def is_held(path: str) -> bool:
    with open(path, "ab") as file:
        return not _try_lock(file.fileno())


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class Locks:
    def __init__(self, folder: str, real_folder: str, shard: Shard) -> None:
        self._folder, self._real, self._shard = folder, real_folder, shard
        self._threads, self._depth = threading.RLock(), 0
        self._writing, self._own = (
            open(os.path.join(real_folder, f"{STATE_PREFIX}{name}.lock"), "ab", buffering=0)  # noqa: SIM115
            for name in ("write", f"{shard.number}-of-{shard.total}")
        )
        _open_files.update((self._writing, self._own))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Held briefly around each change to the folder."""
        with self._threads:
            if not self._depth:
                self._lock_for_writing()
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    fcntl.flock(self._writing, fcntl.LOCK_UN)

    def join(self) -> None:
        """Take this shard's place for the whole run. Only shards of one split can work side by side."""
        with self.writing():
            others = self.others_running()
            if any(other.total != self._shard.total for other in others) or not _try_lock(self._own.fileno()):
                raise self.busy()

    def leave(self) -> None:
        self._own.close()

    def close(self, remove_files: bool) -> None:
        with self._threads:
            for file in (self._own, self._writing):
                if remove_files:
                    with suppress(OSError):
                        os.remove(file.name)
                file.close()

    def others_running(self) -> list[Shard]:
        """Call while `writing`, or the probe could be mistaken for a run."""
        pattern = re.compile(re.escape(STATE_PREFIX) + r"([0-9]+)-of-([0-9]+)\.lock")
        matches = filter(None, map(pattern.fullmatch, os.listdir(self._real)))
        shards = {Shard(int(match[1]), int(match[2])): os.path.join(self._real, match[0]) for match in matches}
        return [shard for shard, path in shards.items() if shard != self._shard and is_held(path)]

    def busy(self) -> BusyError:
        return BusyError(f"another run is using {self._folder}")

    def _lock_for_writing(self) -> None:
        try:
            fcntl.flock(self._writing, fcntl.LOCK_EX)
        except OSError as error:
            raise WriteError(f"cannot lock {self._folder}: {reason(error)}; use a disk that supports flock") from error
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._writing.fileno()), os.stat(self._writing.name)):
                return
        fcntl.flock(self._writing, fcntl.LOCK_UN)
        raise WriteError(f"{self._folder} was moved or deleted during the run")

"""Who may use an output folder. The locks are the kernel's, so they die with their process."""

import os
import re
from contextlib import AbstractContextManager

from filelock import FileLock, Timeout

from ..errors import BusyError
from .inputs import Shard


class Locks:
    def __init__(self, folder: str, state_folder: str, shard: Shard) -> None:
        self._folder, self._state_folder, self._shard = folder, state_folder, shard
        self._writing = FileLock(os.path.join(state_folder, "write.lock"))
        self._own = self._lock_of(shard)

    def writing(self) -> AbstractContextManager[object]:
        """Held briefly around each change to the folder."""
        return self._writing.acquire(poll_interval=0.005)

    def join(self) -> None:
        """Take this shard's place for the whole run. Only shards of one split can work side by side."""
        with self.writing():
            try:
                self._own.acquire(timeout=0)
            except Timeout:
                raise self.busy() from None
            if any(other.total != self._shard.total for other in self.others_running()):
                self.leave()
                raise self.busy()

    def leave(self) -> None:
        self._own.release()

    def others_running(self) -> list[Shard]:
        """Call while `writing`, or the probe could be mistaken for a run."""
        running = []
        for name in os.listdir(self._state_folder):
            match = re.fullmatch(r"([0-9]+)-of-([0-9]+)\.lock", name)
            if match and (shard := Shard(int(match[1]), int(match[2]))) != self._shard:
                try:
                    with self._lock_of(shard).acquire(timeout=0):
                        pass
                except Timeout:
                    running.append(shard)
        return running

    def busy(self) -> BusyError:
        return BusyError(f"another run is using {self._folder}")

    def _lock_of(self, shard: Shard) -> FileLock:
        return FileLock(os.path.join(self._state_folder, f"{shard.number}-of-{shard.total}.lock"))

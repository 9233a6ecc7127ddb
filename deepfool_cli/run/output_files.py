"""The images in an output folder. Only a file that is still the one we wrote is ever deleted."""

import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from ..disk import file_stamp
from ..errors import ImageError
from ..results import inside
from .ledger import Entry
from .task import Task


class Outputs:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.owners: dict[str, str] = {}  # each output's input

    def claim(self, entry: Entry, task: Task, data: bytes) -> tuple[Entry, str]:
        """The entry with a name for its output that nothing else has, and the path to write."""
        # The `output` cell has to open as it stands, so bytes that are not UTF-8 are spelled out.
        names = (re.sub(r"[\udc80-\udcff]", lambda m: f"%{ord(m[0]) & 0xFF:X}", name) for name in task.output_names())
        name = next(
            name
            for name in names
            if self.owners.get(name, task.path) == task.path and not os.path.lexists(f"{self._folder}/{name}")
        )
        if not (path := inside(self._folder, name)):
            raise ImageError(f"cannot be written as {name}: a link leads out of the output folder")
        self.owners[name] = task.path
        return entry._replace(output=name, size=len(data), checksum=zlib.crc32(data)), path

    def as_found(self, entry: Entry, name: str | None) -> Entry:
        """The entry with the output that results.csv names for it."""
        if name and (path := inside(self._folder, name)) and os.path.isfile(path):
            data = Path(path).read_bytes()
            return entry._replace(output=name, size=len(data), checksum=zlib.crc32(data))
        return entry._replace(output=name)

    def is_whole(self, entry: Entry) -> bool:
        return not entry.output or file_stamp(f"{self._folder}/{entry.output}")[0] == entry.size

    def delete(self, entry: Entry) -> None:
        if not entry.output or not (path := inside(self._folder, entry.output)):
            return
        self.owners.pop(entry.output, None)
        if not os.path.isfile(path) or (size := os.path.getsize(path)) not in (0, entry.size):
            return
        if size == 0 or zlib.crc32(Path(path).read_bytes()) == entry.checksum:
            os.remove(path)
            with suppress(OSError):
                os.removedirs(os.path.dirname(path))  # stops at the output folder, which is never empty

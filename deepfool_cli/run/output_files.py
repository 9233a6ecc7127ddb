"""The images in an output folder. Only a file that is still the one we wrote is ever deleted."""

import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..data.inputs import Input
from ..disk import folded, inside
from ..errors import ImageError
from .ledger import Entry


class OutputFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.owners: dict[str, str] = {}  # each output's input

    def expect(self, inputs: Iterable[Input], suffix: str) -> None:
        self._suffix, self._clashing = suffix, _sharing_an_output(item.name for item in inputs)

    def claim(self, entry: Entry, data: bytes) -> tuple[Entry, str]:
        """The entry with a name for its output that nothing else has, and the path to write."""
        name = next(
            name
            for name in self._names_for(entry.name or "")
            if self.owners.get(name, entry.input) == entry.input and not os.path.lexists(f"{self._folder}/{name}")
        )
        if not (path := inside(self._folder, name)):
            raise ImageError(f"cannot be written as {name}: a link leads out of the output folder")
        self.owners[name] = entry.input
        return entry._replace(output=name, size=len(data), checksum=zlib.crc32(data)), path

    def as_found(self, entry: Entry, name: str | None) -> Entry:
        """The entry with the output that results.csv names for it."""
        if name and (path := inside(self._folder, name)) and os.path.isfile(path):
            data = Path(path).read_bytes()
            return entry._replace(output=name, size=len(data), checksum=zlib.crc32(data))
        return entry._replace(output=name)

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

    def _names_for(self, name: str) -> Iterator[str]:
        """Best first. The `output` cell has to open as it stands, so bytes that are not UTF-8 are spelled out."""
        spelled = re.sub(r"[\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 0xFF:X}", name)
        if name not in self._clashing:
            yield os.path.splitext(spelled)[0] + self._suffix
        yield spelled + self._suffix
        yield from (f"{spelled}.{count}{self._suffix}" for count in itertools.count(2))


def _sharing_an_output(names: Iterable[str]) -> set[str]:
    """The names that must keep their extension, because dropping it would meet another input's name."""
    stems = {name: folded(os.path.splitext(name)[0]) for name in names}
    counts, keeping = Counter(stems.values()), set[str]()
    newly = {name for name, stem in stems.items() if counts[stem] > 1}
    while newly:  # cat.jpg, kept whole, now meets cat.jpg.webp
        keeping |= newly
        taken = set(map(folded, newly))
        newly = {name for name, stem in stems.items() if stem in taken} - keeping
    return keeping

"""One image to work on: a file, or a member of a data set. It is known by its name and its content."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..disk import Stamp
from ..errors import ImageError, UsageError, failing_as

if TYPE_CHECKING:  # a rerun with nothing to do imports neither NumPy nor Pillow
    from .decode import Content

Label = str | int  # a number is always a class's index

_FILE = r"(?P<file>.*?\.(?P<kind>npz|npy|parquet|zip|tar|tar\.gz|tgz|tar\.bz2|tar\.xz))(?::(?P<array>[^#/]+))?"
DATASET = re.compile(_FILE, re.I | re.S)
MEMBER = re.compile(f"(?P<dataset>{_FILE})#(?P<member>.+)", re.I | re.S)


class NamedClass(str):
    """A label from a data set that lists its classes: the name, with its place in that list."""

    place: int
    among: tuple[str, ...]

    def __new__(cls, name: str, place: int, among: tuple[str, ...]) -> Self:
        label = super().__new__(cls, name)
        label.place, label.among = place, among
        return label


class Labels(NamedTuple):
    source: str | None = None  # in words
    by_member: Mapping[str, Label | None] = {}
    class_names: tuple[str, ...] = ()


class NoImagesError(UsageError):
    """A file of a data set's kind holds something else."""


class Dataset(ABC):
    """What each kind of data set provides."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.members: dict[str, Any] = {}  # in stored order, with whatever it takes to find them
        self.passed_over: list[str] = []
        self._last: tuple[str, Content] | None = None

    @abstractmethod
    def _read(self, member: str) -> Content: ...

    @abstractmethod
    def _labels(self) -> Labels: ...

    def read(self, member: str) -> Content:
        """Quickest in the stored order, and from one thread at a time."""
        if member not in self.members:
            raise ImageError(f"{self.path} has no such member")
        # A rerun may ask twice, and one step back in a compressed file means unpacking it from the start.
        if not self._last or self._last[0] != member:
            self._last = member, self._read(member)
        return self._last[1]

    @cached_property
    def labels(self) -> Labels:
        """Read only when wanted, so that --labels can stand in for faulty ones."""
        with failing_as(UsageError, f"cannot read the labels in {self.path}"):
            return self._labels()

    def name(self, member: str) -> str:
        """Its place in the mirrored tree. Numbers are padded, so that they sort."""
        return member.zfill(len(str(len(self.members) - 1)))


class Member(NamedTuple):
    dataset: str
    name: str
    open: Callable[[], Dataset]  # there may be too many data sets to keep them all open


class Input(NamedTuple):
    path: str  # as results.csv has it: absolute, and FILE#MEMBER in a data set
    name: str  # its place in the mirrored tree
    stamp: Stamp  # while this stays the same, so does the content
    label: Label | None = None
    member: Member | None = None
    piped: bytes | None = None  # the image itself, if it came on standard input

    @property
    def exists(self) -> bool:
        return self.stamp[0] is not None

    @property
    def as_file(self) -> str:
        """Its path if its data set were a folder."""
        return self.member.dataset + os.sep + self.member.name if self.member else self.path

    def read(self, rounded: bool) -> Content:
        """`rounded` puts an array's floats on the 8-bit grid."""
        from .decode import file_bytes

        if not self.member:
            return file_bytes(self.path) if self.piped is None else self.piped
        with failing_as(ImageError, "cannot be read"):
            content = self.member.open().read(self.member.name)
        return content.round().astype("uint8") if rounded and not isinstance(content, bytes) else content


def sha256_of(content: Content) -> str:
    """An array's pixels count as the PGM, PPM or npy file that would hold them."""
    from .encode import npy

    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    height, width, channels = content.shape
    header = f"P{5 if channels == 1 else 6} {width} {height} 255\n".encode()
    return sha256_of(header + content.tobytes() if content.dtype == "uint8" else npy(content))

"""zip and tar files, which hold what a folder would."""

import os
import re
import tarfile
import zipfile
from abc import abstractmethod
from contextlib import suppress
from typing import IO, Any

from ..disk import extension
from ..errors import ImageError, UsageError
from .decode import open_image
from .inputs import Dataset, Labels
from .kinds import is_hidden, is_image
from .own_labels import as_labels

MOST_BYTES = 1 << 30  # of one member: the largest picture allowed, at 8 bytes a pixel
CHECKED_FIRST = 1 << 24  # a larger member of a zip is unpacked only once its header shows a picture within the limits
LABEL_BYTES = 1 << 10
UTF8_FLAG = 1 << 11


class Archive(Dataset):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._classes: dict[str, bytes] = {}  # WebDataset keeps the label of NAME.jpg in NAME.cls

    @abstractmethod
    def _open(self, entry: Any) -> IO[bytes]: ...

    def name(self, member: str) -> str:
        """With nothing that could lead out of the output folder."""
        return "/".join(part for part in re.split(r"[/\\]", member.replace("\0", "")) if part not in ("", ".", ".."))

    def _add(self, member: str, entry: Any, size: int, is_file: bool = True) -> None:
        member = member.removeprefix("./")
        if not self.name(member) or any(map(is_hidden, self.name(member).split("/"))):
            return
        if is_file and extension(member) == ".cls":
            with self._open(entry) as file:
                self._classes[os.path.splitext(member)[0]] = file.read(LABEL_BYTES)
        elif not is_file or not is_image(member, lambda: self._open(entry)):
            self.passed_over.append(member)
        elif member in self.members:
            raise UsageError(f"{self.path} has several members named {member}; pack it again with a name for each")
        else:
            self.members[member] = (entry, size)

    def _read(self, member: str) -> bytes:
        entry, size = self.members[member]
        if size > MOST_BYTES:
            raise ImageError(f"it unpacks to {size >> 20} MiB, past the limit of {MOST_BYTES >> 20}")
        with self._open(entry) as file:
            if size > CHECKED_FIRST and isinstance(self, Zip):  # going back in a tar would unpack it all again
                open_image(file)
                file.seek(0)
            return file.read()

    def _labels(self) -> Labels:
        if not self._classes:
            return Labels()
        texts = (self._classes.get(os.path.splitext(name)[0], b"").decode().strip() for name in self.members)
        values = [int(text) if re.fullmatch(r"[-+]?[0-9]+", text) else text or None for text in texts]
        return Labels("the .cls files", dict(zip(self.members, as_labels(values, self.path), strict=True)))


class Zip(Archive):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file = zipfile.ZipFile(path)
        for entry in sorted(self._file.infolist(), key=lambda entry: _name_of(entry).split("/")):
            if not (name := _name_of(entry)).endswith("/"):
                self._add(name, entry, entry.file_size)

    def _open(self, entry: Any) -> IO[bytes]:
        return self._file.open(entry)


def _name_of(entry: zipfile.ZipInfo) -> str:
    """The `zip` command writes UTF-8 without saying so, and some Windows tools write backslashes."""
    name = entry.filename
    if not entry.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


class Tar(Archive):
    """In stored order, since a compressed one can only be read forwards."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file = tarfile.open(path)  # noqa: SIM115
        for entry in self._file:
            if not entry.isdir():
                self._add(entry.name, entry, entry.size, entry.isfile())
        self._check_the_end()

    def _check_the_end(self) -> None:
        """tarfile stops quietly at any header that it cannot read. A whole tar has only zeros from there on."""
        stream = self._file.fileobj
        stream.seek(self._file.offset)
        while block := stream.read(1 << 20):
            if block.strip(b"\0"):
                raise tarfile.ReadError(f"no whole header at byte {self._file.offset}")
        if stream.tell() < self._file.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it has no end marker")

    def _open(self, entry: Any) -> IO[bytes]:
        file = self._file.extractfile(entry)
        assert file
        return file

"""zip and tar files, which hold what a folder would."""

import re
import tarfile
import zipfile
from abc import abstractmethod
from typing import IO, Any

from ..disk import extension
from ..errors import ImageError
from .decode import open_image
from .inputs import Dataset
from .kinds import is_hidden, is_image

MOST_BYTES = 1 << 30  # of one member: the largest picture allowed, at 8 bytes a pixel
CHECKED_FIRST = 1 << 24  # a larger member is unpacked only once its header has shown a picture within the limits


class Archive(Dataset):
    def __init__(self) -> None:
        super().__init__()
        self._entries: dict[str, tuple[Any, int]] = {}

    @abstractmethod
    def _open(self, entry: Any) -> IO[bytes]: ...

    def read(self, member: str) -> bytes:
        entry, size = self._entries[member]
        if size > MOST_BYTES:
            raise ImageError(f"it unpacks to {size >> 20} MiB, past the limit of {MOST_BYTES >> 20}")
        with self._open(entry) as file:
            if size > CHECKED_FIRST:
                open_image(file)
                file.seek(0)
            return file.read()

    def name(self, member: str) -> str:
        """With nothing that could lead out of the output folder."""
        return "/".join(part for part in re.split(r"[/\\]", member.replace("\0", "")) if part not in ("", ".", ".."))

    def _add(self, member: str, entry: Any, size: int, is_file: bool) -> None:
        member = member.removeprefix("./")
        if not self.name(member) or any(map(is_hidden, self.name(member).split("/"))):
            return
        if is_file and is_image(member, lambda: self._open(entry)):
            self.members[member], self._entries[member] = None, (entry, size)
        else:
            self.passed_over[(extension(member) or "no extension") if is_file else "link"] += 1


class Zip(Archive):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._file = zipfile.ZipFile(path)
        for entry in sorted(self._file.infolist(), key=lambda entry: entry.filename.split("/")):
            if not entry.is_dir():
                self._add(entry.filename, entry, entry.file_size, is_file=True)

    def _open(self, entry: Any) -> IO[bytes]:
        return self._file.open(entry)


class Tar(Archive):
    """In stored order, since a compressed one can only be read forwards."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._file = tarfile.open(path)  # noqa: SIM115
        for entry in self._file:
            if not entry.isdir():
                self._add(entry.name, entry, entry.size, entry.isfile())

    def _open(self, entry: Any) -> IO[bytes]:
        file = self._file.extractfile(entry)
        assert file
        return file

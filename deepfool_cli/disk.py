"""Files and their paths."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from .errors import UsageError, failing_as

Stamp = list[int | None]


def file_stamp(path: str | int) -> Stamp:
    """Size and modification time, or two Nones."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return [None, None]
    return [status.st_size, status.st_mtime_ns]


def file_sha256(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_whole(path: str | Path, data: bytes, partial: str | None = None, sync: bool = True) -> None:
    """`partial` is where the file grows until it is whole. It must be on the same disk."""
    growing = Path(partial or Path(path).with_name(f".deepfool-{os.getpid()}.partial"))
    try:
        with open(growing, "xb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        os.replace(growing, path)
    except BaseException:
        growing.unlink(missing_ok=True)
        raise


def read_text(path: str) -> str:
    try:
        with failing_as(UsageError, f"cannot read {path}", OSError):
            return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def inside(folder: str, name: str) -> str | None:
    """The path of `name` in the folder, unless it leads out, by `..` or by a link."""
    if "\0" in name:
        return None
    path = os.path.realpath(os.path.join(folder, name))
    return path if path.startswith(os.path.join(os.path.realpath(folder), "")) else None


def resolved(path: str) -> str:
    """An absolute path with the links in its folders followed."""
    folder, _, name = path.rpartition(os.sep)
    return _real_folder(folder) + name


@lru_cache(maxsize=4096)  # or it would double the time of a rerun with nothing to do
def _real_folder(folder: str) -> str:
    return os.path.join(os.path.realpath(folder or os.sep), "")


def folded(path: str) -> str:
    """A path as a disk that ignores letter case compares it."""
    return normalize("NFC", path).casefold()


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()

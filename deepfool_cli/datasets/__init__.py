"""Many images in one file, read in place. A member's path is FILE#MEMBER, and works wherever a file's does."""

import hashlib
import os
import re
import threading
from functools import lru_cache

from ..data.dataset import Dataset
from ..disk import Stamp, file_stamp
from ..errors import ImageError, UsageError, reason

_FILE = r"(.*?\.(npz|npy|parquet|zip|tar|tar\.gz|tgz|tar\.bz2|tar\.xz))(?::([^#/]+))?"
DATASET, MEMBER = re.compile(_FILE, re.I | re.S), re.compile(f"({_FILE})#(.+)", re.I | re.S)

_reading = threading.Lock()


def file_of(path: str) -> str | None:
    """The file, if `path` names a data set, or with FILE.npz:NAME an array in one."""
    match = DATASET.fullmatch(path)
    return match[1] if match and os.path.isfile(match[1]) else None


def split(path: str) -> tuple[str, str] | None:
    """The data set and the member, if `path` is a member's."""
    match = MEMBER.fullmatch(path) if "#" in path else None
    return (match[1], match[5]) if match and not os.path.lexists(path) else None


def open_dataset(path: str) -> Dataset:
    return _open(path, tuple(file_stamp(file_of(path) or path)))


def as_file_path(path: str) -> str:
    """As if the data set were a folder."""
    return os.sep.join(split(path) or [path])


def stamp(path: str) -> Stamp:
    return file_stamp((file_of(member[0]) or path) if (member := split(path)) else path)


def exists(path: str) -> bool:
    return bool(file_of(member[0])) if (member := split(path)) else os.path.lexists(path)


def content(path: str, unrounded: bool = False) -> bytes:
    """The bytes of an image file, or of a member. A data set is quickest to read in its own order."""
    from ..data.decode import file_bytes

    if not (member := split(path)):
        return file_bytes(path)
    try:
        with _reading:
            dataset = open_dataset(member[0])
            return dataset.read_unrounded(member[1]) if unrounded else dataset.read(member[1])
    except Exception as error:  # each container's library reports damage in its own way
        raise ImageError(f"cannot be read: {reason(error)}") from error


def recorded_content(path: str, sha256: str | None) -> bytes:
    """As the run that recorded this hash read it."""
    data = content(path, unrounded=True)
    return data if not split(path) or hashlib.sha256(data).hexdigest() == sha256 else content(path)


@lru_cache(maxsize=64)
def _open(path: str, stamp: object) -> Dataset:
    match = DATASET.fullmatch(path)
    assert match
    file, kind, array = match[1], match[2].lower(), match[3]
    if array and kind != "npz":
        raise UsageError(f"{path}: only an .npz file has parts to choose from")
    try:
        if kind in ("npz", "npy"):
            from ..data.arrays import Arrays

            return Arrays(file, array)
        if kind == "parquet":
            from ..data.parquet import Parquet

            return Parquet(file)
        from ..data.archives import Tar, Zip

        return Zip(file) if kind == "zip" else Tar(file)
    except UsageError:
        raise
    except Exception as error:  # likewise
        raise UsageError(f"cannot read {file}: {reason(error)}") from error

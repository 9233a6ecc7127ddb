"""Writing a file so that it appears whole or not at all, and telling whether one has changed."""

import hashlib
import os
from pathlib import Path

Stamp = list[int | None]


def file_stamp(path: str | int) -> Stamp:
    """Size and modification time, or two Nones."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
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

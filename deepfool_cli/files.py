"""Writing a file so that it appears whole or not at all."""

import os
from pathlib import Path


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

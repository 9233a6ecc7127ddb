"""Which files in a folder are images."""

import os
import re
from collections.abc import Iterator

EXTENSIONS = frozenset(
    f".{extension}"
    for extension in "jpg jpeg jpe jfif png apng webp avif heic heif tif tiff bmp gif".split()  # noqa: SIM905
)
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0"
    rb"|....ftyp(?:avi[fs]|hei[cxms]|hev[cx]|m[is]f1)",
    re.DOTALL,
)


def walk(folder: str, skip: frozenset[str] = frozenset()) -> Iterator[str]:
    """The images under `folder` in name order, leaving out folders whose real path is in `skip`.

    What cannot be listed or opened is yielded too, so that it becomes an error row and is not lost.
    """
    real = os.path.realpath(folder)
    if real in skip:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        # is_dir() raises on a link that leads to itself; os.path answers False.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk(entry.path, skip | {real})  # a link back to an ancestor ends here
        elif has_image_extension(entry.name) or _starts_like_an_image(entry.path):
            yield entry.path


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def _starts_like_an_image(path: str) -> bool:
    if not os.path.isfile(path):  # opening a FIFO would wait for ever
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return SIGNATURES.match(file.read(16)) is not None
    except OSError:
        return False

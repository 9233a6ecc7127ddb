"""Which files are images."""

import re
from collections.abc import Callable
from typing import IO

from ..disk import extension


def _extensions(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


EXTENSIONS = _extensions("jpg jpeg jpe jfif png apng webp avif heic heif tif tiff bmp gif ppm pgm pbm pnm jp2 j2k tga")
# Most of these begin as a TIFF does, with a small preview where the picture would be.
CAMERA_RAW = _extensions("dng cr2 cr3 nef nrw arw sr2 srf orf rw2 raf pef srw 3fr fff iiq erf kdc dcr mef mos rwl gpr")
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6]\s+\d+\s+\d|\0\0\0\x0cjP  "
    rb"|....ftyp(?:avi[fs]|hei[cxms]|hev[cx]|m[is]f1)",
    re.DOTALL,
)


def is_image(name: str, open_file: Callable[[], IO[bytes]]) -> bool:
    """By its extension, or else by how it begins."""
    if has_image_extension(name):
        return True
    if extension(name) in CAMERA_RAW:
        return False
    with open_file() as file:
        return SIGNATURES.match(file.read(16)) is not None


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"

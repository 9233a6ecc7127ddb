"""Which files are images."""

import os
import re
from collections.abc import Callable
from typing import IO

from ..disk import extension


def _extensions(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


EXTENSIONS = _extensions("jpg jpeg jpe jfif png apng webp avif heic heif tif tiff bmp gif ppm pgm pbm pnm jp2 j2k tga")
# Most of these begin as a TIFF does, with a small preview where the picture would be.
CAMERA_RAW = _extensions("dng cr2 cr3 nef nrw arw sr2 srf orf rw2 raf pef srw 3fr fff iiq erf kdc dcr mef mos rwl gpr")
# What lies beside pictures and holds none. It is only counted, where any other file is named in a warning.
NOTES = _extensions("txt md rst csv tsv json jsonl xml html yaml yml toml ini cfg log py sh ipynb xmp aae xlsx bib cff")
NOTE_NAMES = ("readme", "license", "licence", "copying", "makefile", "thumbs.db")
OTHER_DATA = {
    rb"\0\0\x08[\x01-\x04]": "an IDX file, as MNIST comes in; save its images and labels in one .npz",
    rb"\x80[\x02-\x05]": "a pickle, such as a CIFAR batch, which is never loaded; save its images in an .npz",
    rb"\x1f\x8b": "a gzip file; unpack it first",
}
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


def is_note(name: str) -> bool:
    return extension(name) in NOTES or os.path.basename(name).lower() in NOTE_NAMES


def why_not_an_image(start: bytes) -> str:
    """From the first bytes of a file that no decoder knows."""
    known = (words for signature, words in OTHER_DATA.items() if re.match(signature, start))
    return next(known, "not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF, PPM, TGA or JPEG 2000 image")


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"

"""Which files in a folder are images."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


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


@dataclass
class Search:
    """Walks folders, each real folder once, and counts what it passes over."""

    leaves_out: Callable[[str], bool] = lambda folder: False  # asked of the folders inside one that was named
    passed_over: Counter[str] = field(default_factory=Counter)  # files, by extension
    _walked: set[str] = field(default_factory=set)

    def walk(self, folder: str) -> Iterator[str]:
        """The images under `folder` in name order.

        What cannot be listed or opened is yielded too, so that it becomes an error row and is not lost.
        """
        return self._walk(folder, os.path.join(os.path.realpath(folder), ""))

    def forget(self) -> None:
        self._walked.clear()

    def _walk(self, folder: str, root: str) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in self._walked:
            return
        self._walked.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            yield folder
            return
        for entry in entries:
            if is_hidden(entry.name):
                continue
            # is_dir() raises on a link that leads to itself; os.path answers False.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                if not (entry.is_symlink() and _comes_anyway(entry.path, root)) and not self.leaves_out(entry.path):
                    yield from self._walk(entry.path, root)
            elif has_image_extension(entry.name) or _starts_like_an_image(entry.path):
                yield entry.path
            else:
                self.passed_over[extension(entry.name) or "no extension"] += 1


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _comes_anyway(link: str, root: str) -> bool:
    """Whether the walk reaches the link's folder by its real name, which stays the same when the link moves."""
    target = os.path.join(os.path.realpath(link), "")
    return target.startswith(root) and not any(map(is_hidden, target.removeprefix(root).split(os.sep)))


def _starts_like_an_image(path: str) -> bool:
    if extension(path) in CAMERA_RAW or not os.path.isfile(path):  # opening a FIFO would wait for ever
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return SIGNATURES.match(file.read(16)) is not None
    except OSError:
        return False

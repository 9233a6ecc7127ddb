"""From the paths that a user gives to inputs, in order, and with their names in the output folder."""

import io
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from ..disk import extension, file_stamp
from ..errors import ImageError, UsageError, failing_as, some_of
from ..results.manifest import is_run_folder
from .inputs import DATASET, MEMBER, Dataset, Input, Member, NoImagesError
from .kinds import CAMERA_RAW, has_image_extension, is_hidden, is_image, is_note

log = logging.getLogger(__name__)

MOST_OPEN_DATASETS = 64


class Finder:
    """Walks each real folder once. It counts what it passes over, and warns of any of that which may hold pictures."""

    def __init__(self, output_folder: str | None = None) -> None:
        self.passed_over = Counter[str]()
        self._output_folder = output_folder and os.path.realpath(output_folder)
        self._walked = set[str]()
        self._to_warn_of = defaultdict[str, list[str]](list)  # paths, by the reason
        self._open = lru_cache(MOST_OPEN_DATASETS)(_open_dataset)

    def named(self, arguments: Sequence[str]) -> Iterator[Input]:
        """Named from the deepest folder that holds them all."""
        for argument in arguments:
            if not (os.path.lexists(argument) or is_dataset(argument) or self.at(argument).exists):
                raise UsageError(f"{argument} does not exist")
            if os.path.realpath(argument) == self._output_folder:
                raise UsageError(f"{argument} cannot be both an input and the output folder")
        paths = list(map(_absolute, arguments))
        folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
        if len(paths) == 1 and is_dataset(paths[0]):  # alone, a data set is mirrored as a folder is
            folders = paths
        root = os.path.commonpath(folders or [os.sep])
        return self._all_under(paths, root)

    def listed(self, stream: io.BufferedIOBase, separator: bytes) -> Iterator[Input]:
        """As they arrive. They are named from the current directory, or from the root if they lie outside it."""
        for entry in filter(bytes.strip, _entries(stream, separator)):
            self._walked.clear()  # a stream may name a folder again, for what is new in it
            yield from self._all_under([_absolute(os.fsdecode(entry))], os.getcwd())

    def at(self, path: str) -> Input:
        """The one input that a user or a row names. It need not exist."""
        match = MEMBER.fullmatch(path) if "#" in path else None
        if not match or os.path.lexists(path):
            return Input(path, "", file_stamp(path))
        stamp = file_stamp(match["file"])
        member = Member(match["dataset"], match["member"], partial(self._open, match["dataset"], *stamp))
        return Input(path, "", stamp, member=member)

    def _all_under(self, paths: list[str], root: str) -> Iterator[Input]:
        prefix = os.path.join(root, "")
        for path in paths:
            for place, item in self._under(path):
                yield item._replace(name=place.removeprefix(prefix).lstrip(os.sep))
        for why, passed_over in self._to_warn_of.items():
            log.warning("passed over %s: %s", some_of(passed_over, 8), why)
        self._to_warn_of.clear()

    def _under(self, path: str) -> Iterator[tuple[str, Input]]:
        """Each input, after its place: the path that it would have if data sets were folders."""
        if not os.path.isdir(path):
            yield from self._members(path) if is_dataset(path) else [(path, self.at(path))]
            return
        for file in self._walk(path, os.path.join(os.path.realpath(path), "")):
            if extension(file) != ".parquet" or not os.path.isfile(file):
                yield file, Input(file, "", file_stamp(file))
                continue
            try:
                yield from self._members(file)
            except NoImagesError:
                self._pass_over(file, "a table with no images in it")

    def _members(self, path: str) -> Iterator[tuple[str, Input]]:
        stamp = file_stamp(is_dataset(path) or path)
        reopen = partial(self._open, path, *stamp)
        dataset = reopen()
        for key in dataset.passed_over:
            self._pass_over(f"{path}#{key}", "only the images that are stored in an archive itself are read")
        for key in dataset.members:
            member = Member(path, key, reopen)
            yield os.path.join(path, dataset.name(key)), Input(f"{path}#{key}", "", stamp, member=member)

    def _pass_over(self, path: str, why: str = "not an image of a kind that can be read") -> None:
        name = re.split("[/#]", path)[-1]
        self.passed_over[extension(name) or "no extension"] += 1
        if extension(name) in CAMERA_RAW:
            why = "a camera's RAW file must be exported first"
        elif extension(name) != ".parquet" and is_dataset(path):
            why = "such a data set is read only if you name it"
        if not is_note(name):
            self._to_warn_of[why].append(path)

    def _walk(self, folder: str, root: str) -> Iterator[str]:
        """In name order. A folder that cannot be listed is yielded too, so that it gets an error row."""
        if (real := os.path.realpath(folder)) in self._walked:
            return
        self._walked.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry for entry in listing if not is_hidden(entry.name)), key=lambda e: e.name)
        except OSError:
            yield folder
            return
        for entry in entries:
            # is_dir() raises on a link that leads to itself; os.path answers False.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                if self._is_walked_into(entry, root):
                    yield from self._walk(entry.path, root)
            elif _is_image_file(entry.path) or extension(entry.name) == ".parquet":
                yield entry.path
            else:
                self._pass_over(entry.path)

    def _is_walked_into(self, folder: os.DirEntry[str], root: str) -> bool:
        real = os.path.realpath(folder)
        # The walk may reach a link's folder by its real name anyway, which stays the same when the link moves.
        is_in_the_walk = (real + os.sep).startswith(root) and not any(map(is_hidden, real[len(root) :].split(os.sep)))
        if real == self._output_folder or (folder.is_symlink() and is_in_the_walk):
            return False
        if is_run := is_run_folder(real):
            self.passed_over["run folder"] += 1
        return not is_run


def is_dataset(path: str) -> str | None:
    """The file, if `path` names a data set, or with FILE.npz:NAME an array in one."""
    match = DATASET.fullmatch(path)
    return match["file"] if match and os.path.isfile(match["file"]) else None


def _open_dataset(path: str, *stamp: object) -> Dataset:
    """The stamp only keeps a cache from giving a file that has changed."""
    from .archives import Tar, Zip
    from .arrays import Arrays
    from .parquet import Parquet

    match = DATASET.fullmatch(path)
    assert match
    file, kind = match["file"], match["kind"].lower()
    if match["array"] and kind != "npz":
        raise UsageError(f"{path}: only an .npz file has parts to choose from")
    with failing_as(UsageError, f"cannot read {file}", OSError), open(file, "rb") as opened:
        if not opened.read(1):
            raise UsageError(f"{file} is empty")
    with (
        failing_as(UsageError, f"{file} is cut short or damaged, or is no {kind} file"),
        failing_as(UsageError, f"the images in {file}", ImageError),
    ):
        if kind in ("npz", "npy"):
            return Arrays(file, match["array"])
        return Parquet(file) if kind == "parquet" else Zip(file) if kind == "zip" else Tar(file)


def _is_image_file(path: str) -> bool:
    if has_image_extension(path):  # so that even a broken link gets its error row
        return True
    with suppress(OSError):
        return os.path.isfile(path) and is_image(path, lambda: open(path, "rb"))  # a FIFO would wait for ever
    return False


def _entries(stream: io.BufferedIOBase, separator: bytes) -> Iterator[bytes]:
    def cleaned(entry: bytes) -> bytes:
        return entry.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\r") if separator == b"\n" else entry

    rest = b""
    while chunk := stream.read1():
        if separator != b"\0" and b"\0" in chunk:
            raise UsageError("the list of files has NUL bytes: add -0, or save it as UTF-8")
        *entries, rest = (rest + chunk).split(separator)
        yield from map(cleaned, entries)
    yield cleaned(rest)


def _absolute(path: str) -> str:
    # Links stay as they were given, but `link/..` only means something once the link is followed.
    parent, dots, rest = (path + os.sep).rpartition(os.sep + os.pardir + os.sep)
    return os.path.abspath(os.path.join(os.path.realpath(parent + dots), rest) if dots else path)

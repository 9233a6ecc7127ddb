"""A run's inputs: which files, in what order, under which names in the output folder."""

import hashlib
import io
import itertools
import os
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from .. import datasets
from ..data.find import Search
from ..errors import UsageError
from ..results import is_run_folder

Input = tuple[str, str]  # the absolute path, and its place in the mirrored tree


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"a shard is I/N with I from 0 to N-1, such as 0/4, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def owns(self, path: str) -> bool:
        if self.total == 1:
            return True
        return int.from_bytes(hashlib.sha256(os.fsencode(path)).digest()[:8]) % self.total == self.number


def new_search(output_folder: str | None) -> Search:
    """One that passes over the output folder, and those of other runs."""
    own = output_folder and os.path.realpath(output_folder)

    def leaves_out(folder: str) -> bool:
        if os.path.realpath(folder) == own:
            return True
        if is_run := is_run_folder(folder):
            search.passed_over["run folder"] += 1
        return is_run

    search = Search(leaves_out)
    return search


def from_arguments(
    arguments: Sequence[str], output_folder: str | None, search: Search | None = None
) -> Iterator[Input]:
    """Files and folders, named from the deepest folder that holds them all."""
    for argument in arguments:
        if not (datasets.exists(argument) or datasets.file_of(argument)):
            raise UsageError(f"{argument} does not exist")
        if output_folder and os.path.realpath(argument) == os.path.realpath(output_folder):
            raise UsageError(f"{argument} cannot be both an input and the output folder")
    paths = [_absolute(argument) for argument in arguments]
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    if len(paths) == 1 and datasets.file_of(paths[0]):  # alone, a data set is mirrored as a folder is
        folders = paths
    return _expand(paths, os.path.commonpath(folders) if folders else os.sep, search or new_search(output_folder))


def from_list(stream: io.BufferedIOBase, separator: bytes, search: Search) -> Iterator[Input]:
    """Paths as they arrive, named from the current directory, or from the root if they lie outside it."""
    root = os.getcwd()
    paths = (_absolute(os.fsdecode(entry)) for entry in _entries(stream, separator) if entry.strip())
    for path in paths:
        search.forget()  # a stream may name a folder again, for what is new in it
        yield from _expand([path], root, search)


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


def _expand(paths: Iterable[str], root: str, search: Search) -> Iterator[Input]:
    prefix = os.path.join(root, "")
    for path in paths:
        if datasets.file_of(path):
            dataset = datasets.open_dataset(path)
            search.passed_over += dataset.passed_over
            named = ((f"{path}#{member}", os.path.join(path, dataset.name(member))) for member in dataset.members)
        else:
            named = ((found, found) for found in (search.walk(path) if os.path.isdir(path) else [path]))
        for found, name in named:
            yield found, name.removeprefix(prefix).lstrip(os.sep)


def even_sample(inputs: dict[str, str], count: int) -> dict[str, str]:
    """One input from each of `count` equal stretches, the same every time. Sorted classes so get their share."""
    items, chance = list(inputs.items()), random.Random(0)
    if count >= len(items):
        return inputs
    edges = [len(items) * index // max(count, 1) for index in range(count + 1)]
    return dict(items[start + int(chance.random() * (stop - start))] for start, stop in itertools.pairwise(edges))


def resolved(path: str) -> str:
    """An absolute path with the links in its folders followed. Cached, or it would double an idle rerun's time."""
    folder, _, name = path.rpartition(os.sep)
    return _real_folder(folder) + name


@lru_cache(maxsize=4096)
def _real_folder(folder: str) -> str:
    return os.path.join(os.path.realpath(folder or os.sep), "")


def folded(path: str) -> str:
    """A path as a disk that ignores letter case compares it."""
    return normalize("NFC", path).casefold()


def sharing_an_output(names: Iterable[str]) -> set[str]:
    """The names that must keep their extension, because dropping it would meet another input's name."""
    stems = {name: folded(os.path.splitext(name)[0]) for name in names}
    counts = Counter(stems.values())
    keeping: set[str] = set()
    newly = {name for name, stem in stems.items() if counts[stem] > 1}
    while newly:  # cat.jpg, kept whole, now meets cat.jpg.webp
        keeping |= newly
        taken = set(map(folded, newly))
        newly = {name for name, stem in stems.items() if stem in taken} - keeping
    return keeping

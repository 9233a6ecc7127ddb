"""The inputs of a run, each once and with its label."""

import itertools
import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..disk import folded, resolved
from ..errors import UsageError
from ..settings import FOLDERS
from .inputs import Input, Label
from .label_tables import Line, comparable, read_table

FOLDER_NAMES = "the names of the folders"


class Listing:
    """Iterate over it once. A list is read whole at the start, and a stream as it arrives."""

    def __init__(self, inputs: Iterable[Input], streaming: bool, labels: str | None, limit: int | None) -> None:
        self.streaming = streaming and not limit  # a sample needs the whole list
        self.table = LabelTable(labels) if labels not in (None, FOLDERS) else None
        self._by_folder = labels == FOLDERS
        self.label_sources = dict.fromkeys([FOLDER_NAMES if self._by_folder else labels] if labels else [])
        inputs = (item._replace(label=self._label_of(item)) for item in inputs)
        # By path: all that a list gave; those that `limit` leaves; and those that the run has come to so far.
        self.offered = {} if self.streaming else {item.path: item for item in inputs}
        self.chosen = even_sample(list(self.offered.values()), limit or len(self.offered))
        self.met: dict[str, Input] = {}
        self.is_complete = False
        self._coming = inputs if self.streaming else self.chosen

    def __iter__(self) -> Iterator[Input]:
        for item in self._coming:
            # A stream may name a file again, which matters only if it has changed.
            earlier = self.met.get(item.path)
            if not earlier or (earlier.stamp, earlier.label) != (item.stamp, item.label):
                self.met[item.path] = item
                yield item
        self.is_complete = True
        if not self.met:
            raise UsageError("no images found")
        if self.table and len(self.unlabelled) == len(self.met):
            raise UsageError(f"no path in {self.table.path} matches an input, such as {next(iter(self.met))}")

    @property
    def unlabelled(self) -> list[str]:
        """The inputs that lack a label, if there is a source of them."""
        return [path for path, item in self.met.items() if item.label is None] if self.label_sources else []

    def _label_of(self, item: Input) -> Label | None:
        if self.table:
            return self.table.label_of(item)
        if self._by_folder:
            return os.path.basename(os.path.dirname(item.as_file))
        if not item.member or not (own := item.member.open().labels).source:
            return None
        self.label_sources[own.source] = None
        return own.by_member.get(item.member.name)


class LabelTable:
    """A row's path is absolute, or relative to the table or the current directory, or the end of an input's,
    with or without its extension."""

    def __init__(self, table: str) -> None:
        self.path, self.lines = table, read_table(table)
        self._exact = defaultdict[str, list[Line]](list)
        self._endings = defaultdict[str, list[Line]](list)
        self._matched: dict[str, str] = {}
        for line in self.lines:
            path = os.path.normpath(line.path.replace("\\", os.sep))
            meanings = [os.path.abspath(os.path.join(base, path)) for base in (os.path.dirname(table), "")]
            if exact := next(filter(os.path.isfile, meanings), None):
                self._exact[resolved(exact)].append(line)
            else:
                self._endings[folded(path).lstrip(os.sep)].append(line)

    def label_of(self, item: Input) -> str | None:
        lines = self._exact.get(resolved(item.path), [])
        for spelling in (item.path, item.as_file, os.path.splitext(item.as_file)[0]):
            lines = lines or self._by_ending(item.path, spelling)
        for other in lines[1:]:
            if comparable(other.label) != comparable(lines[0].label):
                raise UsageError(f"{self.path}: lines {lines[0].number} and {other.number} give {item.path} two labels")
        return lines[0].label if lines else None

    def _by_ending(self, path: str, spelling: str) -> list[Line]:
        parts = folded(spelling).split(os.sep)
        for ending in (os.sep.join(parts[start:]) for start in range(len(parts))):
            if lines := self._endings.get(ending):
                if (other := self._matched.setdefault(ending, path)) != path:
                    where = f"{self.path}, line {lines[0].number}"
                    raise UsageError(f"{where}: {lines[0].path} could be {other} or {path}; give more of its path")
                return lines
        return []


def even_sample[Item](items: list[Item], count: int) -> list[Item]:
    """One from each of `count` equal stretches, the same every time. Sorted classes so get their share."""
    if count >= len(items):
        return items
    edges = [len(items) * index // max(count, 1) for index in range(count + 1)]
    rng = random.Random(0)
    return [items[start + int(rng.random() * (stop - start))] for start, stop in itertools.pairwise(edges)]

"""Which inputs need work. An input is known by its relative path and its content, wherever it now lies."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from .. import datasets
from ..data.dataset import Label
from ..disk import Stamp
from ..errors import ImageError, UsageError
from ..models.class_index import ClassIndex
from ..results import read_manifest
from ..settings import SUFFIXES, Settings
from .folder import OutputFolder
from .inputs import Input, Shard, even_sample, sharing_an_output
from .labels import FolderLabels, Labels, TableLabels
from .ledger import Entry
from .task import Task


class Intake:
    """Iterate over it once, for this shard's tasks. A stream is iterated by another thread, which alone writes here."""

    def __init__(
        self,
        inputs: Iterable[Input],
        streaming: bool,
        folder: OutputFolder,
        labels: Labels,
        shard: Shard,
        settings: Settings,
        overwrite: bool,
        limit: int | None,
    ) -> None:
        self._folder, self._labels, self._shard, self._settings = folder, labels, shard, settings
        self._overwrite = overwrite
        inputs = ((path, name) for path, name in inputs if not folder.is_own_file(path))
        self.streaming = streaming = streaming and not limit  # a sample needs the whole list
        self.offered = {} if streaming else dict(inputs)
        self._given = even_sample(self.offered, limit) if limit else self.offered
        self.met: dict[str, tuple[Stamp | None, Label | None]] = {}  # every input so far, with its stamp and label
        self.already_done = self.unlabelled = 0
        self.is_listed = False
        self._rest = self._tasks(inputs if streaming else self._given.items())
        # A list is checked whole before the work starts. A stream is taken as it arrives.
        self.at_hand = [] if streaming else list(self._rest)

    def __iter__(self) -> Iterator[Task]:
        yield from self.at_hand
        for task in self._rest:
            if self._has_row(task.path):  # withdrawing rewrites results.csv, so do it once for all that have changed
                self._folder.withdraw({task.path, *self._changed()})
            yield task

    def wait_for_work(self) -> bool:
        """Whether there is any. Before --overwrite removes anything, an input must be seen to exist."""
        for task in itertools.chain(list(self.at_hand), self._arriving()):
            if not self._overwrite or datasets.exists(task.path):
                return True
        self.check()
        if self._overwrite and not any(map(datasets.exists, self.met)):
            raise UsageError(f"none of the inputs exists, such as {next(iter(self.met))}, so nothing was overwritten")
        return bool(self.at_hand)

    def check(self) -> None:
        check_inputs(self.met, self._labels, self.unlabelled)

    def stale(self) -> list[str]:
        """The inputs at hand whose rows no longer hold."""
        return [task.path for task in self.at_hand if self._has_row(task.path)]

    def _arriving(self) -> Iterator[Task]:
        while task := next(self._rest, None):
            self.at_hand.append(task)
            yield task

    def _tasks(self, inputs: Iterable[Input]) -> Iterator[Task]:
        for path, name in inputs:
            label, ours = self._labels.of(path), self._shard.owns(path)
            stamp = datasets.stamp(path) if ours else None
            if self.met.get(path) == (stamp, label):  # a stream may name a file again, which matters if it has changed
                continue
            self.unlabelled += isinstance(self._labels, TableLabels) and label is None and path not in self.met
            done = stamp and not self._overwrite and self._is_done(path, name, stamp, label)
            self.met[path] = stamp, label
            if done:
                self.already_done += 1
            elif stamp:
                yield Task(path, name, SUFFIXES[self._settings.format], name in self._clashing, label, stamp)
        self.is_listed = True

    def _is_done(self, path: str, name: str, stamp: Stamp, label: Label | None) -> bool:
        entry = self._folder.entries.get(path) if self._has_row(path) else self._moved(path, name, stamp)
        if entry is None or entry.status == "error":
            return False
        if stamp[0] is None:  # the input has vanished, so this result could not be made again
            return True
        if entry.stamp is None:  # recovered from results.csv, which has the label's class but not its text
            entry = entry._replace(label=label if self._is_class(label, entry.row["label"]) else "")
        same = self._is_same(entry, path, stamp)
        if same and (entry.input != path or entry.stamp != stamp or not entry.sha256):
            sha256, name = entry.sha256 or self._sha256(path), entry.name or name
            row = entry.row | {"input": path, "name": name, "input_sha256": sha256}
            self._folder.amend(
                entry._replace(input=path, name=name, sha256=sha256, stamp=stamp).with_row(row), entry.input
            )
        return same and entry.label == label and self._folder.outputs.is_whole(entry)

    def _is_class(self, label: Label | None, index: int | None) -> bool:
        """As far as can be told without the model. A folder's name has not changed if its input's path has not."""
        if label is None or index is None or isinstance(self._labels, FolderLabels):
            return (label is None) == (index is None)
        with suppress(UsageError):
            return self._stored_classes.find(label) == index
        return False

    @cached_property
    def _stored_classes(self) -> ClassIndex:
        return ClassIndex(read_manifest(self._folder.path)["model"]["class_names"])

    def _moved(self, path: str, name: str, stamp: Stamp) -> Entry | None:
        """The entry of an input that is this one in another place: a copy by the same name, or one that has gone."""
        if not (by_content := self._unclaimed.get(os.path.basename(path))):
            return None
        for entry in (*by_content.get(self._sha256(path), ()), *by_content.get(tuple(stamp), ())):
            free = entry.input in self._folder.entries and entry.input not in self.met
            if free and (entry.name == name or not datasets.exists(entry.input)):
                return entry
        return None

    @cached_property
    def _unclaimed(self) -> dict[str, dict[object, list[Entry]]]:
        """Results whose inputs this run was not given, by file name and then content. Format 1 kept only stamps."""
        found: dict[str, dict[object, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for path, entry in self._folder.entries.copy().items():
            if path not in self.offered and entry.status not in (None, "error"):
                found[os.path.basename(path)][entry.sha256 or tuple(entry.stamp or ())].append(entry)
        return found

    @cached_property
    def _clashing(self) -> set[str]:
        return sharing_an_output(self._given.values())

    def _has_row(self, path: str) -> bool:
        return path in self._folder.entries and self._folder.entries[path].status is not None

    def _changed(self) -> Iterator[str]:
        for path, entry in self._folder.entries.copy().items():
            exists = entry.status and self._shard.owns(path) and (stamp := datasets.stamp(path))[0] is not None
            if exists and not (self._is_same(entry, path, stamp) and self._folder.outputs.is_whole(entry)):
                yield path

    def _is_same(self, entry: Entry, path: str, stamp: Stamp) -> bool:
        return entry.stamp == stamp or (entry.sha256 is not None and entry.sha256 == self._sha256(path))

    def _sha256(self, path: str) -> str | None:
        with suppress(ImageError):
            return hashlib.sha256(datasets.content(path, unrounded=self._settings.evaluates)).hexdigest()
        return None


def check_inputs(paths: Collection[str], labels: Labels, unlabelled: int) -> None:
    if not paths:
        raise UsageError("no images found")
    if unlabelled == len(paths):
        raise UsageError(f"no path in {labels} matches an input, such as {next(iter(paths))}")

"""Which inputs a rerun may skip and why, and which rows must go. This follows from the inputs and the
ledger alone; nothing here writes."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ..data.find import Finder
from ..data.inputs import DATASET, Input, sha256_of
from ..data.listing import Listing
from ..disk import file_stamp
from ..errors import ImageError, UsageError
from ..models.class_index import ClassIndex
from ..results.manifest import Manifest
from ..settings import FOLDERS
from .ledger import Entry, Ledger

SHARD = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")  # as in test-00000-of-00003.parquet


class Decision(NamedTuple):
    needs_work: bool
    why: str
    entry: Entry | None = None  # the result for this very content, wherever the input lay then


class Plan:
    def __init__(self, ledger: Ledger, listing: Listing, stored: Manifest) -> None:
        self._ledger, self._stored = ledger, stored
        self._given = listing.met if listing.streaming else listing.offered

    def decide(self, item: Input) -> Decision:
        entry = self._ledger.entries.get(item.path)
        entry = entry if entry and entry.status else self._from_elsewhere(item)
        if entry is None:
            return Decision(True, "it has no row")
        if entry.status == "error":
            return Decision(True, "its row is an error")
        if not item.exists:
            return Decision(False, "it has gone, so its result could not be made again")
        if entry.stamp != item.stamp and not (entry.sha256 and entry.sha256 == self._sha256(item)):
            return Decision(True, "its content has changed")
        if not self._has_the_label_of(entry, item):
            return Decision(True, "its label has changed", entry)
        if entry.output and file_stamp(os.path.join(self._ledger.folder, entry.output))[0] != entry.size:
            return Decision(True, "its output is missing or has another size", entry)
        return Decision(False, "its row still holds", entry)

    def changed_results(self) -> list[str]:
        """The inputs, given or not, whose images no longer hold."""
        find, entries = Finder().at, list(self._ledger.entries.values())
        fooled = (each for each in entries if each.status == "fooled" and each.stamp)
        inputs = (find(each.input)._replace(label=each.label) for each in fooled)
        return [item.path for item in inputs if self.decide(item).needs_work]

    def up_to_date(self, entry: Entry, item: Input) -> Entry:
        """With the input's present place and stamp, so that the next run need not read it."""
        if (entry.input, entry.stamp) == (item.path, item.stamp) and entry.sha256:
            return entry
        name = entry.name if entry.name and entry.input == item.path else item.name
        sha256 = entry.sha256 or self._sha256(item)
        label = item.label if self._has_the_label_of(entry, item) else ""  # which no input has
        moved = entry._replace(input=item.path, name=name, sha256=sha256, stamp=item.stamp, label=label)
        return moved.with_row(entry.row._replace(input=item.path, name=name, input_sha256=sha256))

    def _has_the_label_of(self, entry: Entry, item: Input) -> bool:
        if entry.stamp is not None:
            return entry.label == item.label
        # It was recovered from results.csv, which has the label's class but not its text.
        if item.label is None or self._stored.request.labels == FOLDERS:
            return (item.label is None) == (entry.row.label is None)
        with suppress(UsageError):
            return self._classes.find(item.label) == entry.row.label
        return False

    @cached_property
    def _classes(self) -> ClassIndex:
        return ClassIndex(self._stored.model.class_names)

    def _from_elsewhere(self, item: Input) -> Entry | None:
        """The result for this input in another place: a copy by the same name, or one that has gone."""
        for names in ((os.path.basename(item.path), item.name), (_last_name(item.path),)):
            if by_content := self._spare.get(names):
                for entries in (by_content[self._sha256(item)], by_content[tuple(item.stamp)]):
                    while entries:
                        if (entry := entries.popleft()).input not in self._given:
                            return entry
        return None

    @cached_property
    def _spare(self) -> dict[object, dict[object, deque[Entry]]]:
        """Results whose inputs this run was not given, by name and then content. Format 1 kept only stamps."""
        found: dict[object, dict[object, deque[Entry]]] = defaultdict(lambda: defaultdict(deque))
        find = Finder().at
        for entry in list(self._ledger.entries.values()):
            if (path := entry.input) not in self._given and entry.status not in (None, "error"):
                names = (os.path.basename(path), entry.name) if find(path).exists else (_last_name(path),)
                found[names][entry.sha256 or tuple(entry.stamp or ())].append(entry)
        return found

    def _sha256(self, item: Input) -> str | None:
        with suppress(ImageError):
            return sha256_of(item.read(rounded=not self._stored.request.settings.evaluates))
        return None


def _last_name(path: str) -> str:
    """A file's or a member's own, which it keeps when its folder or data set is renamed."""
    return re.split("[/#]", path)[-1]


def departed(ledger: Ledger, given: Mapping[str, Input], rounded: bool) -> list[str]:
    """The members that have left their data set, among those that a run was not given.

    The results of a data set that was simply deleted stay, as a file's do.
    """
    entries, find, found = ledger.entries, Finder().at, []
    contents = {entries[path].sha256 for path in given if path in entries} - {None}
    datasets = {item.member.dataset for item in given.values() if item.member}
    files = set(map(_file_of, datasets))
    shard_counts = {shard.groups() for shard in map(SHARD.fullmatch, files) if shard}
    splits = {split for split, _ in shard_counts}
    for path, entry in entries.items():
        if path in given or "#" not in path or not (member := (item := find(path)).member):
            continue
        file, shard = _file_of(member.dataset), SHARD.fullmatch(member.dataset)
        if not item.exists:  # it may have been renamed, or split into another number of shards
            is_gone = entry.sha256 in contents or (shard and shard[1] in splits and shard.groups() not in shard_counts)
        elif entry.sha256 in contents and file in files and member.dataset not in datasets:  # now FILE.npz:NAME
            is_gone = True
        else:
            is_gone = (entry.stamp != item.stamp or entry.status == "error") and _differs(item, entry, rounded)
        if is_gone:
            found.append(path)
    return found


def _file_of(dataset: str) -> str:
    return match["file"] if (match := DATASET.fullmatch(dataset)) else dataset


def _differs(item: Input, entry: Entry, rounded: bool) -> bool:
    assert item.member
    with suppress(UsageError, ImageError):  # a damaged file shows nothing about its members
        return item.member.name not in item.member.open().members or entry.sha256 != sha256_of(item.read(rounded))
    return False

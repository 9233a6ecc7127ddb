"""The record of what has been done, from which results.csv is written.

It is a file of JSON lines, shared by all shards. A later line about an input replaces an earlier one. Each
append starts on a new line, so one that was cut short is simply unreadable and spoils no other.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple


class Entry(NamedTuple):
    input: str
    stamp: list[Any]  # the input's size, modification time and label when it was read
    output: str | None = None
    size: int = 0  # of the output, with its checksum: enough to tell it from a file that someone else put there
    checksum: int = 0
    status: str | None = None  # None while the output is only claimed: it may or may not be in place
    line: str = ""  # the row, as it stands in results.csv


def file_stamp(path: str | int) -> list[Any]:
    try:
        status = os.stat(path)
    except OSError:
        return [None, None]
    return [status.st_size, status.st_mtime_ns]


def fresh_stamp(path: str) -> list[Any]:
    """For a file that other machines write. NFS answers stat from a cache, but asks the server on open."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return file_stamp(file.fileno())
    return [None, None]


class Ledger:
    """Callers hold the folder's lock around every method."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.line_count = 0
        self._known: list[Any] | None = None  # the file's stamp when `entries` last matched it

    def refresh(self) -> None:
        """Read what other shards have added."""
        if (stamp := fresh_stamp(self.path)) == self._known:
            return
        entries, self.line_count = {}, 0
        with suppress(FileNotFoundError), open(self.path, encoding="ascii", errors="replace") as file:
            for line in file:
                self.line_count += 1
                try:
                    entry = Entry(*json.loads(line))
                except (ValueError, TypeError):
                    continue
                entries[entry.input] = entry
        self.entries, self._known = entries, stamp

    def append(self, entry: Entry) -> None:
        current, self._known = fresh_stamp(self.path) == self._known, None
        with open(self.path, "a", encoding="ascii") as file:
            file.write("\n" + json.dumps(entry))
        self.entries[entry.input] = entry
        self.line_count += 1
        self._known = fresh_stamp(self.path) if current else None

    def replaced_by(self, entries: Iterable[Entry]) -> bytes:
        self.entries = {entry.input: entry for entry in entries}
        self.line_count, self._known = len(self.entries), None
        return "\n".join(map(json.dumps, self.entries.values())).encode()

"""The record of what has been done and what is still to do, from which results.csv is written.

It is a file of JSON objects, one a line, shared by all shards. A later line about an input replaces an earlier
one. Each append starts on a new line, so one that was cut short is simply unreadable and spoils no other.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..data.inputs import Label
from ..disk import Stamp, file_stamp
from ..results.rows import COLUMNS, Row, csv_line, parse_line
from .locks import STATE_PREFIX


class Entry(NamedTuple):
    """With only `input`, it is work still to do. A field that a release does not know is passed over."""

    input: str
    name: str | None = None  # its place in the mirrored tree
    sha256: str | None = None  # of the input, when it was read ...
    stamp: Stamp | None = None  # ... with its size and time, which spare reading it again
    label: Label | None = None
    output: str | None = None
    size: int = 0  # of the output, with its checksum: enough to tell it from a file that someone else put there
    checksum: int = 0
    status: str | None = None  # None until there is a row. An output is then only claimed, and may be in place.
    line: str = ""  # the row as results.csv has it, since formatting 100,000 rows would slow an idle rerun
    columns: int = 0  # in that line

    @property
    def row(self) -> Row:
        return parse_line(self.line)

    @property
    def current_line(self) -> str:
        """With empty cells for the columns that have been added since."""
        missing = len(COLUMNS) - self.columns
        return csv_line(self.row) if missing < 0 else self.line[:-1] + "," * missing + "\n"

    def with_row(self, row: Row) -> Entry:
        return self._replace(status=row.status, line=csv_line(row), columns=len(COLUMNS))

    def without_row(self) -> Entry:
        return self._replace(status=None, line="", columns=0)


def fresh_stamp(path: str) -> Stamp:
    """For a file that other machines write. NFS answers stat from a cache, but asks the server on open."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return file_stamp(file.fileno())
    return [None, None]


def json_lines(path: str) -> Iterator[Any]:
    """None for a line that cannot be read."""
    with suppress(FileNotFoundError), open(path, encoding="ascii", errors="replace") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                yield None


class Ledger:
    """Callers hold the folder's lock around every method that reads or writes the file."""

    def __init__(self, folder: str) -> None:
        self.folder, self.path = folder, os.path.join(folder, STATE_PREFIX + "ledger.jsonl")
        self.entries: dict[str, Entry] = {}
        self.line_count = 0
        self._known: Stamp | None = None  # the file's stamp when `entries` last matched it

    def has_image(self, path: str) -> bool:
        return path in self.entries and self.entries[path].status == "fooled"

    def refresh(self) -> None:
        """Read what other shards have added."""
        if (stamp := fresh_stamp(self.path)) == self._known:
            return
        entries: dict[str, Entry] = {}
        self.line_count, known = 0, frozenset(Entry._fields)
        for fields in json_lines(self.path):
            self.line_count += 1
            if isinstance(fields, dict) and "input" in fields:
                entries.pop(fields.pop("moved_from", None), None)
                usable = fields if fields.keys() <= known else {name: fields[name] for name in fields.keys() & known}
                entries[fields["input"]] = Entry(**usable)
        self.entries, self._known = entries, stamp

    def preview(self, entries: list[Entry]) -> None:
        """Count these in without recording them, until the file is read again."""
        self.entries.update((entry.input, entry) for entry in entries)

    def reread(self) -> None:
        self._known = None
        self.refresh()

    def append(self, entries: list[Entry], moved_from: str | None = None) -> None:
        """`moved_from` names an entry that the one given replaces, in the same line so that a kill cannot part them."""
        if not entries:
            return
        current, self._known = fresh_stamp(self.path) == self._known, None
        with open(self.path, "a", encoding="ascii") as file:
            file.writelines("\n" + _line(entry, moved_from) for entry in entries)
        self.entries.pop(moved_from or "", None)
        self.entries.update((entry.input, entry) for entry in entries)
        self.line_count += len(entries)
        self._known = fresh_stamp(self.path) if current else None

    def replaced_by(self, entries: Iterable[Entry]) -> bytes:
        self.entries = {entry.input: entry for entry in entries}
        self.line_count, self._known = len(self.entries), None
        return "\n".join(map(_line, self.entries.values())).encode()


def _line(entry: Entry, moved_from: str | None = None) -> str:
    fields = entry._asdict() | {"moved_from": moved_from}
    return json.dumps({name: value for name, value in fields.items() if value != Entry._field_defaults.get(name)})

"""The output folder. Whenever a run stops, every row in it is true and every file is whole."""

import errno
import json
import os
import re
import shutil
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import ImageError, UsageError, WriteError, reason
from ..files import write_whole
from ..results import MANIFEST, RESULTS, Row, csv_header, csv_line, inside, read_manifest
from .inputs import Shard, resolved
from .ledger import Entry, Ledger, file_stamp, fresh_stamp
from .locks import Locks
from .manifest import differences, refuse_differences
from .task import Task

STATE = ".deepfool"
NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EINVAL, errno.EILSEQ)


class OutputFolder:
    def __init__(self, path: str, shard: Shard) -> None:
        self.path, self._shard = path, shard
        self._real = os.path.realpath(path)
        self._state = os.path.join(self._real, STATE)
        self._partial = os.path.join(self._state, "partial")  # one is enough: writers hold the lock
        self._ledger = Ledger(os.path.join(self._state, "ledger.jsonl"))
        self._outputs: dict[str, str] = {}  # each output's input

    def __enter__(self) -> "OutputFolder":
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise UsageError(f"{self.path} is a file, but the output must be a folder")
        self._is_new = not os.path.exists(self._real)
        with self._reporting_failure():
            os.makedirs(self._state, exist_ok=True)
            self._locks = Locks(self.path, self._state, self._shard)
            self._locks.join()
        with self._writing():
            self._ledger.refresh()
        self._outputs = {entry.output: path for path, entry in self._ledger.entries.items() if entry.output}
        return self

    def __exit__(self, *failure: object) -> None:
        with suppress(OSError):
            if self._shard.total == 1 and not os.path.exists(self._ledger.path):  # the run never started
                shutil.rmtree(self._state)
                if self._is_new:
                    os.rmdir(self._real)
        self._locks.leave()

    def wait_for_other_shards(self) -> None:
        self._locks.leave()
        while True:
            with self._writing():
                if not self._locks.others_running():
                    return
            time.sleep(0.2)

    def manifest(self, overwrite: bool) -> dict[str, Any] | None:
        """The settings of the rows that are here, or None if there are none or they cannot be known."""
        with self._writing():
            if os.path.exists(self._ledger.path):
                try:
                    return read_manifest(self.path)
                except UsageError as error:
                    if self._ledger.entries and not overwrite:
                        raise UsageError(f"{error}; --overwrite starts again") from error
                    return None
            for name in (MANIFEST, RESULTS):
                if os.path.lexists(os.path.join(self._real, name)):
                    raise UsageError(
                        f"{self.path} has a {name} but no {STATE} folder, so its files may not be ours to "
                        "replace; choose another output folder"
                    )
        return None

    def begin(self, manifest: dict[str, Any], overwrite: bool) -> None:
        """Record the run's settings, unless they differ from those of the rows that are here."""
        with self._writing():
            self._ledger.refresh()
            stored = self.manifest(overwrite)
            different = stored is None or differences(stored, manifest)
            if stored and not overwrite:
                refuse_differences(self.path, stored, manifest)
            elif overwrite or different:
                # Under the same settings, the other shards may already have started again.
                self._remove([path for path in self._ledger.entries if different or self._shard.owns(path)])
            if stored != manifest:
                self._replace(os.path.join(self._real, MANIFEST), json.dumps(manifest, indent=2).encode() + b"\n")
            self._manifest, self._manifest_stamp = manifest, fresh_stamp(os.path.join(self._real, MANIFEST))

    def is_own_file(self, path: str) -> bool:
        relative = resolved(path).removeprefix(self._real + os.sep)
        return relative in self._outputs or relative in (RESULTS, MANIFEST) or relative.startswith(STATE + os.sep)

    def is_done(self, path: str, stamp: list[Any]) -> bool:
        entry = self._ledger.entries.get(path)
        if entry is None or entry.status in (None, "error"):
            return False
        if stamp[0] is None:  # the input has vanished, so this result could not be made again
            return True
        return entry.stamp == stamp and (
            not entry.output or file_stamp(f"{self._real}/{entry.output}")[0] == entry.size
        )

    def commit(self, task: Task, row: Row, data: bytes | None) -> Row:
        """Put the image in place, and only then record its row, which is returned with its `output`."""
        entry = Entry(task.path, task.stamp)
        with self._writing():
            self._check_settings_still_hold()
            if previous := self._ledger.entries.get(task.path):
                self._delete_output(previous)
            if data is not None:
                try:
                    entry = self._place(entry, task, data)
                    row = row | {"output": entry.output}
                except ImageError as error:
                    row = task.error_row(error)
            self._ledger.append(entry._replace(status=row["status"], line=csv_line(row)))
        return row

    def publish(self, order: Collection[str], final: bool) -> None:
        """Write results.csv: rows for inputs that this run was not given, then the others in `order`."""
        with self._writing():
            self._ledger.refresh()
            known = self._ledger.entries
            entries = [
                entry
                for path, entry in known.items()
                if path not in order and (entry.status != "error" or not final or _is_still_a_file(path))
            ]
            entries += [known[path] for path in order if path in known]
            self._write_results(entries)
            if final and (self._ledger.line_count > len(entries) or list(known.values()) != entries):
                self._replace(self._ledger.path, self._ledger.replaced_by(entries))

    def _check_settings_still_hold(self) -> None:
        """Another shard may have been started with --overwrite and other settings."""
        if (stamp := fresh_stamp(os.path.join(self._real, MANIFEST))) != self._manifest_stamp:
            refuse_differences(self.path, read_manifest(self.path), self._manifest)
            self._manifest_stamp = stamp

    def _place(self, entry: Entry, task: Task, data: bytes) -> Entry:
        # The `output` cell has to open as it stands, so bytes that are not UTF-8 are spelled out.
        names = (re.sub(r"[\udc80-\udcff]", lambda m: f"%{ord(m[0]) & 0xFF:X}", name) for name in task.output_names())
        name = next(
            name
            for name in names
            if self._outputs.get(name, task.path) == task.path and not os.path.lexists(f"{self._real}/{name}")
        )
        if not (path := inside(self._real, name)):
            raise ImageError(f"cannot be written as {name}: a link leads out of the output folder")
        entry = entry._replace(output=name, size=len(data), checksum=zlib.crc32(data))
        self._ledger.append(entry)  # claimed first, so that a kill cannot leave a file that nobody owns
        self._outputs[name] = task.path
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._replace(path, data, sync=False)  # after a power cut, its size shows whether it arrived
        except OSError as error:
            if error.errno in NAME_ERRORS:
                raise ImageError(f"cannot be written as {name}: {reason(error)}") from error
            raise
        return entry

    def _remove(self, inputs: list[str]) -> None:
        entries = dict(self._ledger.entries)
        removed = [entries.pop(path) for path in inputs]
        if removed:
            self._write_results(list(entries.values()))
        for entry in removed:
            self._delete_output(entry)
        self._replace(self._ledger.path, self._ledger.replaced_by(entries.values()))

    def _delete_output(self, entry: Entry) -> None:
        """Delete the entry's file, if it still is the one that we wrote."""
        if not entry.output or not (path := inside(self._real, entry.output)):
            return
        self._outputs.pop(entry.output, None)
        if not os.path.isfile(path) or (size := os.path.getsize(path)) not in (0, entry.size):
            return
        if size == 0 or zlib.crc32(Path(path).read_bytes()) == entry.checksum:
            os.remove(path)
            with suppress(OSError):
                os.removedirs(os.path.dirname(path))  # stops at the output folder, which is never empty

    def _write_results(self, entries: list[Entry]) -> None:
        path = Path(self._real, RESULTS)
        content = (csv_header() + "".join(entry.line for entry in entries)).encode()
        if not path.exists() or path.read_bytes() != content:
            self._replace(str(path), content)

    def _replace(self, path: str, data: bytes, sync: bool = True) -> None:
        write_whole(path, data, self._partial, sync)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._reporting_failure(), self._locks.writing():
            Path(self._partial).unlink(missing_ok=True)  # left by a killed run
            yield

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WriteError(f"cannot write to {self.path}: {reason(error)}") from error


def _is_still_a_file(path: str) -> bool:
    """An error row outlives neither its file nor, for a folder that could not be listed, the run."""
    return os.path.lexists(path) and not os.path.isdir(path)

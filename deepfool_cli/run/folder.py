"""The output folder. Whenever a run stops, every row in it is true and every file is whole."""

import errno
import os
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import datasets
from ..disk import write_whole
from ..errors import ImageError, UsageError, WriteError, reason
from ..results import MANIFEST, RESULTS, Row, csv_header, is_run_folder, manifest_bytes, read_manifest, read_rows
from .inputs import Shard, resolved
from .ledger import Entry, Ledger, fresh_stamp
from .locks import STATE_PREFIX, Locks
from .manifest import differences, refuse_differences
from .migration import migrate
from .output_files import Outputs
from .task import Task

NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EINVAL, errno.EILSEQ)


class OutputFolder:
    """Any thread may call it."""

    def __init__(self, path: str, shard: Shard) -> None:
        self.path, self._shard = path, shard
        self._real = os.path.realpath(path)
        self._partial = self._own(STATE_PREFIX + "partial")  # one is enough: writers hold the lock
        self._ledger = Ledger(self._own(STATE_PREFIX + "ledger.jsonl"))
        self.outputs = Outputs(self._real)

    def __enter__(self) -> "OutputFolder":
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise UsageError(f"{self.path} is a file, but the output must be a folder")
        self._is_new, self._joined = not os.path.exists(self._real), False
        with self._reporting_failure():
            os.makedirs(self._real, exist_ok=True)
            self._locks = Locks(self.path, self._real, self._shard)
        try:
            with self._writing():
                self._locks.join()
                self._joined = True
                migrate(self._real, self._ledger, self._locks, self._replace)
                self._ledger.refresh()
                self._recover_rows()
        except BaseException:
            self.__exit__()
            raise
        self.outputs.owners = {entry.output: path for path, entry in self.entries.items() if entry.output}
        return self

    def __exit__(self, *failure: object) -> None:
        never_started = self._joined and self._shard.total == 1 and not os.path.exists(self._ledger.path)
        self._locks.close(remove_files=never_started)
        if never_started and self._is_new:
            with suppress(OSError):
                os.rmdir(self._real)

    @property
    def entries(self) -> dict[str, Entry]:
        return self._ledger.entries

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
            if os.path.exists(self._ledger.path) or is_run_folder(self._real):
                try:
                    return read_manifest(self.path)
                except UsageError as error:
                    if not overwrite and any(entry.status for entry in self.entries.values()):
                        raise UsageError(f"{error}; --overwrite starts again") from error
                    return None
            if theirs := [name for name in (MANIFEST, RESULTS) if os.path.lexists(self._own(name))]:
                raise UsageError(f"{self.path} has a {theirs[0]} that deepfool did not write; choose another folder")
        return None

    def begin(self, manifest: dict[str, Any], overwrite: bool) -> None:
        """Record the run's settings, unless they differ from those of the rows that are here."""
        with self._writing():
            self._ledger.refresh()
            stored = self.manifest(overwrite)
            if stored and not overwrite:
                refuse_differences(self.path, stored, manifest)
                manifest = stored | manifest | {"search_version": stored["search_version"]}  # its rows stay
            else:
                # Under the same settings, the other shards may already have started again.
                is_older = stored and stored["search_version"] != manifest["search_version"]
                everything = stored is None or is_older or differences(stored, manifest)
                self._remove([path for path in self.entries if everything or self._shard.owns(path)])
            progress = (stored or {}).get("progress", {}) | {"listed": False}
            self._write_if_changed(MANIFEST, manifest_bytes(manifest | {"progress": progress}))
            self._manifest, self._manifest_stamp = manifest, fresh_stamp(self._own(MANIFEST))

    def is_own_file(self, path: str) -> bool:
        relative = resolved(path).removeprefix(self._real + os.sep)
        return relative in self.outputs.owners or relative in (RESULTS, MANIFEST) or relative.startswith(STATE_PREFIX)

    def amend(self, entry: Entry, moved_from: str) -> None:
        """Record where an input is now, whose row still holds."""
        with self._writing():
            self._ledger.append([entry], moved_from)
            if entry.output:
                self.outputs.owners[entry.output] = entry.input

    def withdraw(self, inputs: Iterable[str]) -> None:
        """Take these inputs' rows out of results.csv, which must happen before their images are replaced."""
        with self._writing():
            if stale := [self.entries[path].without_row() for path in inputs]:
                self._ledger.refresh()
                gone = {entry.input for entry in stale}
                # results.csv first: a row that it has and the ledger lacks would be taken for lost, and brought back.
                self._write_results(entry for path, entry in self.entries.items() if path not in gone)
                self._ledger.append(stale)

    def commit(self, task: Task, row: Row, data: bytes | None) -> Row:
        """Put the image in place, and only then record its row, which is returned with its `output`."""
        entry = Entry(task.path, task.name, row["input_sha256"], task.stamp, task.label)
        with self._writing():
            self._check_settings_still_hold()
            if previous := self.entries.get(task.path):
                self.withdraw([task.path] if previous.status == "fooled" else [])
                self.outputs.delete(previous)
            if data is not None:
                try:
                    entry = self._place(entry, task, data)
                    row = row | {"output": entry.output}
                except ImageError as error:
                    row = task.error_row(error)
            self._ledger.append([entry.with_row(row)])
        return row

    def publish(self, order: Collection[str], listed: bool, final: bool = False) -> None:
        """Write results.csv: rows for inputs that this run was not given, then the others in `order`.

        Inputs with no row are recorded as still to do. Until all are `listed`, more may come.
        """
        with self._writing():
            self._ledger.refresh()
            if unknown := [Entry(path) for path in order if path not in self.entries]:
                self._ledger.append(unknown)
            known = self.entries
            others = [entry for path, entry in known.items() if path not in order]
            entries = [entry for entry in others if not final or self._outlasts_the_run(entry)]
            entries += [known[path] for path in order]
            progress = {"inputs": len(entries), "listed": listed}
            self._write_if_changed(MANIFEST, manifest_bytes(read_manifest(self.path) | {"progress": progress}))
            self._write_results(entries)
            if final and (self._ledger.line_count > len(entries) or list(known.values()) != entries):
                self._replace(self._ledger.path, self._ledger.replaced_by(entries))

    def _outlasts_the_run(self, entry: Entry) -> bool:
        """A result does. An error, or work to do, goes with its file, and one for a folder goes with the run."""
        if entry.status not in (None, "error") or (datasets.exists(entry.input) and not os.path.isdir(entry.input)):
            return True
        self.outputs.delete(entry)
        return False

    def _recover_rows(self) -> None:
        """Carry on from results.csv where the ledger has been lost, emptied or cut short."""
        with suppress(FileNotFoundError, UsageError):
            results = Path(self._own(RESULTS))
            recorded = sum(entry.line.count("\n") for entry in self.entries.values())
            if results.read_bytes().count(b"\n") <= recorded + 1 or not is_run_folder(self._real):
                return
            recovered = []
            for row in read_rows(str(results)):
                if not ((known := self.entries.get(row["input"])) and (known.status or known.output)):
                    entry = Entry(row["input"], row["name"], row["input_sha256"]).with_row(row)
                    recovered.append(self.outputs.as_found(entry, row["output"]))
            self._ledger.append(recovered)

    def _check_settings_still_hold(self) -> None:
        """Another shard may have been started with --overwrite and other settings."""
        if (stamp := fresh_stamp(self._own(MANIFEST))) != self._manifest_stamp:
            refuse_differences(self.path, read_manifest(self.path), self._manifest)
            self._manifest_stamp = stamp

    def _place(self, entry: Entry, task: Task, data: bytes) -> Entry:
        entry, path = self.outputs.claim(entry, task, data)
        self._ledger.append([entry])  # claimed first, so that a kill cannot leave a file that nobody owns
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._replace(path, data, sync=False)  # after a power cut, its size shows whether it arrived
        except OSError as error:
            if error.errno in NAME_ERRORS:
                raise ImageError(f"cannot be written as {entry.output}: {reason(error)}") from error
            raise
        return entry

    def _remove(self, inputs: list[str]) -> None:
        self.withdraw(inputs)
        entries = dict(self.entries)
        for path in inputs:
            self.outputs.delete(entries.pop(path))
        self._replace(self._ledger.path, self._ledger.replaced_by(entries.values()))

    def _write_results(self, entries: Iterable[Entry]) -> None:
        lines = (entry.current_line for entry in entries if entry.status)
        self._write_if_changed(RESULTS, (csv_header() + "".join(lines)).encode())

    def _write_if_changed(self, name: str, content: bytes) -> None:
        if not (path := Path(self._own(name))).exists() or path.read_bytes() != content:
            self._replace(str(path), content)

    def _replace(self, path: str, data: bytes, sync: bool = True) -> None:
        Path(self._partial).unlink(missing_ok=True)  # left by a killed run
        write_whole(path, data, self._partial, sync)

    def _own(self, name: str) -> str:
        return os.path.join(self._real, name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._reporting_failure(), self._locks.writing():
            yield

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WriteError(f"cannot write to {self.path}: {reason(error)}") from error

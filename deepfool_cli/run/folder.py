"""The output folder. Whenever a run stops, every row in it is true and every file is whole."""

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..data.find import Finder
from ..data.inputs import Input
from ..data.listing import Listing
from ..disk import resolved, write_whole
from ..errors import ImageError, UsageError, WriteError, failing_as, reason
from ..machine import Shard
from ..results.manifest import MANIFEST, Manifest, ModelIdentity, is_run_folder
from ..results.rows import RESULTS, Row, csv_header, read_rows
from ..settings import SUFFIXES, Request
from .ledger import Entry, Ledger, fresh_stamp
from .locks import STATE_PREFIX, Locks
from .migration import migrate, old_entries
from .output_files import OutputFiles
from .plan import departed

PUBLISH_SECONDS = 1.0  # results.csv is rewritten at most this often ...
PUBLISH_SHARE = 0.02  # ... and for at most this share of the time
NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EINVAL, errno.EILSEQ)


class OutputFolder:
    """Any thread may call it. Nothing changes until `accept` or `begin`, so a refused run leaves no trace."""

    def __init__(self, path: str, shard: Shard) -> None:
        self.path, self._shard = path, shard
        self._real = os.path.realpath(path)
        self._partial = self._own(STATE_PREFIX + "partial")  # one is enough: writers hold the lock
        self.ledger = Ledger(self._real)
        self._images = OutputFiles(self._real)
        self._amendments: list[tuple[Entry, str]] = []
        self._is_accepted = False

    def __enter__(self) -> OutputFolder:
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise UsageError(f"{self.path} is a file, but the output must be a folder")
        self._is_new, self._joined = not os.path.exists(self._real), False
        with failing_as(WriteError, f"cannot write to {self.path}", OSError):
            os.makedirs(self._real, exist_ok=True)
            self._locks = Locks(self.path, self._real, self._shard)
        try:
            with self._writing():
                self._locks.join()
                self._joined = True
                self.ledger.refresh()
                self.ledger.preview(old := old_entries(self._real, self._locks))
                self.ledger.preview(lost := self._lost_entries())
                self._is_behind = bool(old or lost)
        except BaseException:
            self.__exit__()
            raise
        self._images.owners = {entry.output: path for path, entry in self.ledger.entries.items() if entry.output}
        return self

    def __exit__(self, *failure: object) -> None:
        never_started = self._joined and self._shard.total == 1 and not os.path.exists(self.ledger.path)
        self._locks.close(remove_files=never_started)
        if never_started and self._is_new:
            with suppress(OSError):
                os.rmdir(self._real)

    def wait_for_other_shards(self) -> None:
        self._locks.leave()
        while True:
            with self._writing():
                if not self._locks.others_running():
                    return
            time.sleep(0.2)

    def run_to_resume(self, request: Request, overwrite: bool) -> Manifest | None:
        if (stored := self._manifest_here(overwrite)) and not overwrite:
            self._refuse_differences(stored, request)
            return stored
        return None

    def accept(self) -> None:
        """The run goes ahead. Bring the folder up to date with what has been learnt since it was opened."""
        with self._writing():
            migrate(self._real, self.ledger, self._locks, self._replace)
            if self._is_behind:
                self.ledger.reread()
                self.ledger.append(self._lost_entries())
            self._is_accepted = True
            for entry, moved_from in self._amendments:
                self.amend(entry, moved_from)

    def begin(self, manifest: Manifest, overwrite: bool, inputs: Iterable[Input]) -> None:
        """Record the run's settings, unless they differ from those of the rows that are here."""
        with self._writing():
            self.ledger.refresh()
            stored = self._manifest_here(overwrite)
            if stored and not overwrite:
                self._refuse_differences(stored, manifest.request, manifest.model)
                manifest = replace(manifest, search_version=stored.search_version, migrated_from=stored.migrated_from)
            self.accept()
            if overwrite or not stored:
                # Under the same settings, the other shards may already have started again.
                is_alike = stored and not stored.differences(manifest.request, manifest.model)
                is_same = is_alike and stored and stored.search_version == manifest.search_version
                self._remove([path for path in self.ledger.entries if not is_same or self._shard.owns(path)])
            self._write_if_changed(MANIFEST, replace(manifest, listed=False).as_bytes())
            self._manifest, self._manifest_stamp = manifest, fresh_stamp(self._own(MANIFEST))
        self._images.expect(inputs, SUFFIXES[manifest.request.settings.format])

    def is_own_file(self, path: str) -> bool:
        relative = resolved(path).removeprefix(self._real + os.sep)
        return relative in self._images.owners or relative in (RESULTS, MANIFEST) or relative.startswith(STATE_PREFIX)

    def amend(self, entry: Entry, moved_from: str) -> None:
        """Record where an input is now, whose row still holds."""
        if not self._is_accepted:
            self._amendments.append((entry, moved_from))
            return
        with self._writing():
            self.ledger.append([entry], moved_from)
            if entry.output:
                self._images.owners[entry.output] = entry.input

    def withdraw(self, inputs: Iterable[str]) -> None:
        """Take these inputs' rows out of results.csv, which must happen before their images are replaced."""
        with self._writing():
            known = filter(None, map(self.ledger.entries.get, inputs))
            if stale := {entry.input: entry.without_row() for entry in known if entry.status}:
                self.ledger.refresh()
                # results.csv first: a row that it has and the ledger lacks would be taken for lost, and brought back.
                self._write_results((self.ledger.entries | stale).values())
                self.ledger.append(list(stale.values()))

    def commit(self, item: Input, row: Row, data: bytes | None) -> Row:
        """Put the image in place, and only then record its row, which is returned with its `output`."""
        entry = Entry(item.path, item.name, row.input_sha256, item.stamp, item.label)
        with self._writing():
            self._check_settings_still_hold()
            if self.ledger.has_image(item.path):
                self.withdraw([item.path])
            self._images.delete(self.ledger.entries.get(item.path, entry))
            if data is not None:
                try:
                    entry = self._place(entry, data)
                    row = row._replace(output=entry.output)
                except ImageError as error:
                    row = Row(input=item.path, name=item.name, status="error", message=str(error))
            self.ledger.append([entry.with_row(row)])
            self._has_news = True
        return row

    def publish_if_due(self, listing: Listing) -> None:
        if self._has_news and time.monotonic() >= self._publish_at:
            self.publish(listing)

    def publish(self, listing: Listing, final: bool = False) -> None:
        """Write results.csv: rows for inputs that this run was not given, then the others in their order.

        Inputs with no row are recorded as still to do.
        """
        started, listed, order = time.monotonic(), listing.is_complete, listing.met.copy()  # a stream may be adding
        with self._writing():
            self.ledger.refresh()
            if final:
                self._remove_departed(order)
            known, self._has_news = self.ledger.entries, False
            self.ledger.append([Entry(path) for path in order if path not in known])
            others = [entry for path, entry in known.items() if path not in order]
            entries = [entry for entry in others if not final or self._outlasts_the_run(entry)]
            entries += [known[path] for path in order]
            manifest = replace(Manifest.read(self.path), inputs=len(entries), listed=listed)
            self._write_if_changed(MANIFEST, manifest.as_bytes())
            self._write_results(entries)
            if final and (self.ledger.line_count > len(entries) or list(known.values()) != entries):
                self._replace(self.ledger.path, self.ledger.replaced_by(entries))
        self._publish_at = started + max(PUBLISH_SECONDS, (time.monotonic() - started) / PUBLISH_SHARE)

    def _manifest_here(self, overwrite: bool) -> Manifest | None:
        """None if there are no rows, or their settings cannot be known."""
        with self._writing():
            if self.ledger.entries or os.path.exists(self.ledger.path) or is_run_folder(self._real):
                try:
                    return Manifest.read(self.path)
                except UsageError as error:
                    if not overwrite and any(entry.status for entry in self.ledger.entries.values()):
                        raise UsageError(f"{error}; --overwrite starts again") from error
                    return None
            if theirs := [name for name in (MANIFEST, RESULTS) if os.path.lexists(self._own(name))]:
                raise UsageError(f"{self.path} has a {theirs[0]} that deepfool did not write; choose another folder")
        return None

    def _refuse_differences(self, stored: Manifest, request: Request, model: ModelIdentity | None = None) -> None:
        if found := stored.differences(request, model):
            raise UsageError(f"{self.path} was made with {'; '.join(found)}. Use another folder, or --overwrite")

    def _outlasts_the_run(self, entry: Entry) -> bool:
        """A result does. An error, or work to do, goes with its file, and one for a folder goes with the run."""
        if entry.status not in (None, "error") or (Finder().at(entry.input).exists and not os.path.isdir(entry.input)):
            return True
        self._images.delete(entry)
        return False

    def _remove_departed(self, given: dict[str, Input]) -> None:
        """That is left to the last shard to finish, since another may yet take over their rows."""
        self._locks.leave()
        if self.ledger.entries.keys() - given.keys() and not self._locks.others_running():
            rounded = not Manifest.read(self.path).request.settings.evaluates
            if found := departed(self.ledger, given, rounded):
                self._remove(found)

    def _lost_entries(self) -> list[Entry]:
        """From results.csv, where the ledger has been lost, emptied or cut short."""
        recovered = []
        with suppress(FileNotFoundError, UsageError):
            results = Path(self._own(RESULTS))
            recorded = sum(entry.line.count("\n") for entry in self.ledger.entries.values())
            if results.read_bytes().count(b"\n") <= recorded + 1 or not is_run_folder(self._real):
                return []
            for row in read_rows(str(results)):
                if not ((known := self.ledger.entries.get(row.input)) and (known.status or known.output)):
                    entry = Entry(row.input, row.name, row.input_sha256).with_row(row)
                    recovered.append(self._images.as_found(entry, row.output))
        return recovered

    def _check_settings_still_hold(self) -> None:
        """Another shard may have been started with --overwrite and other settings."""
        if (stamp := fresh_stamp(self._own(MANIFEST))) != self._manifest_stamp:
            self._refuse_differences(Manifest.read(self.path), self._manifest.request, self._manifest.model)
            self._manifest_stamp = stamp

    def _place(self, entry: Entry, data: bytes) -> Entry:
        entry, path = self._images.claim(entry, data)
        self.ledger.append([entry])  # claimed first, so that a kill cannot leave a file that nobody owns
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
        entries = dict(self.ledger.entries)
        for path in inputs:
            self._images.delete(entries.pop(path))
        self._replace(self.ledger.path, self.ledger.replaced_by(entries.values()))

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
        with failing_as(WriteError, f"cannot write to {self.path}", OSError), self._locks.writing():
            yield

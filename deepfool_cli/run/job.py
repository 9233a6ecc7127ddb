"""A whole run, step by step. torch is imported only once it is needed.

A file goes without an attack if the `Finder` passes it over, if it is the output folder's own, if it is outside the
`Listing`'s sample or in another `Shard`, or if the `Plan` finds that its row still holds.
"""

import gc
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..data.inputs import Input
from ..data.listing import Listing, even_sample
from ..disk import file_stamp
from ..errors import DeepFoolError, UsageError
from ..machine import Shard, launch
from ..results.manifest import Manifest
from ..results.rows import Row
from ..results.stored_run import StoredRun
from ..settings import Request
from .folder import OutputFolder
from .plan import Plan

if TYPE_CHECKING:
    from .setup import Setup

log = logging.getLogger(__name__)


class Listener:
    def start(self, total: int | None) -> None: ...
    def row(self, row: Row) -> None: ...


@dataclass
class Summary:
    """Of this run's own work."""

    statuses: Counter[str] = field(default_factory=Counter)
    answers: Counter[tuple[int | None, int]] = field(default_factory=Counter)  # pairs of label and clean class
    class_count: int = 0
    already_done: int = 0
    l2_sum: float = 0
    seconds: float = 0  # reading, attacking and writing, without start-up

    def add(self, row: Row) -> None:
        self.statuses[row.status] += 1
        self.l2_sum += row.l2 or 0
        if row.clean_class is not None:
            self.answers[row.label, row.clean_class] += 1


@dataclass
class Job:
    request: Request
    listener: Listener = field(default_factory=Listener)
    device: str | None = None
    batch_size: int | None = None
    shard: Shard = field(default_factory=Shard)
    overwrite: bool = False
    shows_downloads: bool = False
    limit: int | None = None
    summary: Summary = field(default_factory=Summary)
    listing: Listing = field(init=False)
    _announced: set[str] = field(default_factory=set)

    def run(self, inputs: Iterable[Input], output: str, streaming: bool = False) -> None:
        """`streaming` inputs are taken as they arrive. Others are all checked before the work starts."""
        with OutputFolder(output, self.shard) as folder:
            stored = folder.run_to_resume(self.request, self.overwrite)
            inputs = (item for item in inputs if not folder.is_own_file(item.path))
            self.listing = listing = Listing(inputs, streaming, self.request.labels, self.limit)
            knows_the_model = stored and _has_the_same_model_files(stored, self.request)
            setup = self._load() if listing.streaming and not knows_the_model else None  # its faults should not wait

            to_do = self._to_do(folder, stored)
            at_hand = self._first_work(to_do)
            count = None if listing.streaming and at_hand else len(at_hand)
            if stored and knows_the_model and not at_hand:
                folder.accept()
                self._announce(stored, count)
            else:
                setup = setup or self._load()
                manifest = setup.prepare(listing, stored, count, self.batch_size)
                folder.begin(manifest, self.overwrite, listing.chosen)
                folder.withdraw(item.path for item in at_hand)
                self._announce(manifest, count)
                self._attack_into(folder, setup, itertools.chain(at_hand, self._arriving(to_do, folder, manifest)))
            folder.publish(listing, final=True)
            if self.summary.statuses["error"] and launch().stops_together:
                folder.wait_for_other_shards()

    def run_in_memory(self, inputs: Iterable[Input], kept_files: int) -> StoredRun:
        """With no output folder. Only an even sample of the inputs keep their output."""
        self.listing = Listing(inputs, False, self.request.labels, self.limit)
        chosen, rows = list(self.listing), dict[str, Row]()
        files = dict[str, bytes | None].fromkeys(item.path for item in even_sample(chosen, kept_files))

        def keep(item: Input, row: Row, data: bytes | None) -> Row:
            rows[item.path] = row
            if item.path in files:
                files[item.path] = data
            return row

        setup = self._load()
        manifest = setup.prepare(self.listing, None, len(chosen), self.batch_size)
        self._announce(manifest, len(chosen))
        self._attack(setup, chosen, keep)
        return StoredRun("", manifest, [rows[item.path] for item in chosen], files=files)

    def _to_do(self, folder: OutputFolder, stored: Manifest | None) -> Iterator[Input]:
        ours = (item for item in self.listing if self.shard.owns(item.path))
        if stored is None:
            yield from ours
            return
        plan = Plan(folder.ledger, self.listing, stored)
        for item in ours:
            needs_work, why, entry = plan.decide(item)
            log.debug("%s: %s, since %s", item.path, "to do" if needs_work else "skipped", why)
            if entry and (current := plan.up_to_date(entry, item)) is not entry:
                folder.amend(current, moved_from=entry.input)
            if needs_work:
                yield item
            else:
                self.summary.already_done += 1

    def _first_work(self, to_do: Iterator[Input]) -> list[Input]:
        """All of a list, or the start of a stream. Before --overwrite removes anything, an input must exist."""
        at_hand, met = [], self.listing.met
        for item in to_do:
            at_hand.append(item)
            if self.listing.streaming and (item.exists or not self.overwrite):
                break
        if self.overwrite and not any(item.exists for item in met.values()):
            raise UsageError(f"none of the inputs exists, such as {next(iter(met))}, so nothing was overwritten")
        return at_hand

    def _arriving(self, to_do: Iterator[Input], folder: OutputFolder, manifest: Manifest) -> Iterator[Input]:
        """The rest of a stream. Withdrawing a row rewrites results.csv, so that is done once for all that changed."""
        for item in to_do:
            self._announce_label_sources()
            if folder.ledger.has_image(item.path):
                changed = Plan(folder.ledger, self.listing, manifest).changed_results()
                folder.withdraw([item.path, *filter(self.shard.owns, changed)])
            yield item

    def _load(self) -> Setup:
        # Importing torch makes a great many objects that stay. Searching them for garbage costs half a second.
        gc.disable()
        try:
            from .setup import Setup

            return Setup(self.request, self.device, self.shows_downloads)
        finally:
            gc.freeze()
            gc.enable()

    def _announce(self, manifest: Manifest, count: int | None) -> None:
        device = f"; on {manifest.device}" if manifest.device else ""
        log.info("%s; %s%s", manifest.model_title, manifest.preprocessing_title, device)
        for assumption in manifest.assumptions:
            log.info("%s", assumption)
        self._announce_label_sources()
        self.summary.class_count = len(manifest.model.class_names)
        self.listener.start(count)

    def _announce_label_sources(self) -> None:
        for source in self.listing.label_sources:
            if source not in self._announced:
                log.info("the labels come from %s", source)
                self._announced.add(source)

    def _attack_into(self, folder: OutputFolder, setup: Setup, inputs: Iterable[Input]) -> None:
        folder.publish(self.listing)
        try:
            self._attack(setup, inputs, folder.commit, lambda: folder.publish_if_due(self.listing))
        except BaseException:
            with suppress(DeepFoolError):  # the ledger has the rows, and the first failure is the one to report
                folder.publish(self.listing)
            raise

    def _attack(
        self,
        setup: Setup,
        inputs: Iterable[Input],
        store: Callable[[Input, Row, bytes | None], Row],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        def keep(item: Input, row: Row, data: bytes | None) -> None:
            row = store(item, row, data)
            self.summary.add(row)
            self.listener.row(row)

        started = time.monotonic()
        setup.attack(inputs, keep, tick)
        self.summary.seconds = time.monotonic() - started


def _has_the_same_model_files(stored: Manifest, request: Request) -> bool:
    """Then the model need not be loaded to be recognised, unless it has the user's code, which can read any file."""
    model = stored.model
    has_code = model.code_sha256 not in (None, model.weights_file_sha256)
    if has_code or ":" in model.preprocessing.get("preprocess", "") or request.options != stored.request.options:
        return False
    return all(file_stamp(path) == stamp for path, stamp in stored.model_files.items())

"""A whole run, step by step. torch is imported only once there is something to attack."""

import gc
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..errors import UsageError, WriteError
from ..results import Row
from ..settings import SUFFIXES
from .folder import OutputFolder
from .inputs import Input, Shard, sharing_an_output
from .labels import FolderLabels, Labels, TableLabels
from .ledger import file_stamp
from .manifest import Request, make_manifest, refuse_differences
from .signals import uninterrupted
from .task import Task

if TYPE_CHECKING:
    from ..classifier.model import Classifier
    from .pipeline import Finished, Pipeline

log = logging.getLogger(__name__)

PUBLISH_SECONDS = 1.0  # results.csv is rewritten at most this often ...
PUBLISH_SHARE = 0.02  # ... and for at most this share of the time


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing torch makes a great many objects that stay. Searching them for garbage costs half a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Listener(Protocol):
    def start(self, total: int | None) -> None: ...
    def row(self, row: Row) -> None: ...


class _Loaded(NamedTuple):
    pipeline: "Pipeline"
    manifest: dict[str, Any]


@dataclass
class Summary:
    statuses: Counter[str] = field(default_factory=Counter)
    already_done: int = 0
    unlabelled: int = 0
    l2_sum: float = 0
    seconds: float = 0  # reading, attacking and writing, without start-up


@dataclass
class Job:
    request: Request
    device: str | None = None
    batch_size: int | None = None
    shard: Shard = field(default_factory=Shard)
    overwrite: bool = False
    show_downloads: bool = False
    summary: Summary = field(default_factory=Summary)
    _order: dict[str, list[Any]] = field(default_factory=dict)  # every input met so far, with its stamp

    def run(self, inputs: Iterable[Input], streaming: bool, output: str, listener: Listener) -> None:
        """`streaming` inputs are taken as they arrive. Others are all checked before the work starts."""
        labels = self._labels()
        with OutputFolder(output, self.shard) as folder:
            stored = folder.manifest(self.overwrite)
            if resuming := None if self.overwrite else stored:
                refuse_differences(output, resuming, {"settings": self.request.as_json()})
            tasks = self._tasks(inputs, streaming, folder, labels)
            at_hand = [] if streaming else list(tasks)
            if not streaming:
                self._check_inputs(labels)
            count = None if streaming else len(at_hand)

            loaded = None
            if not resuming or not self.request.is_surely_the_model_of(resuming):
                loaded = self._load(at_hand, labels, count)  # now, so that a stream does not delay its faults
            at_hand += itertools.islice(tasks, 1)
            if not at_hand:
                self._check_inputs(labels)
            elif not loaded:
                loaded = self._load(at_hand, labels, count)

            if loaded:
                folder.begin(loaded.manifest, self.overwrite)
            listener.start(count if at_hand else 0)
            self._work(loaded.pipeline.run(itertools.chain(at_hand, tasks)) if loaded else [], folder, listener)
            self._check_inputs(labels)
            if self.summary.statuses["error"] and "TORCHELASTIC_RUN_ID" in os.environ:
                folder.wait_for_other_shards()  # torchrun stops them all as soon as one exits with a failure

    def filter(self, task: Task) -> "Finished":
        """Attack one image, with no output folder."""
        (finished,) = filter(None, self._load([task], None, 1).pipeline.run([task]))
        return finished

    def _labels(self) -> Labels | None:
        if (labels := self.request.labels) is None:
            return None
        return FolderLabels() if labels == "folders" else TableLabels(labels)

    def _tasks(
        self, inputs: Iterable[Input], streaming: bool, folder: OutputFolder, labels: Labels | None
    ) -> Iterator[Task]:
        """This shard's inputs that need work."""
        inputs = ((path, name) for path, name in inputs if not folder.is_own_file(path))
        inputs = inputs if streaming else dict(inputs).items()
        clashing: set[str] | None = set() if streaming else None
        suffix = SUFFIXES[self.request.settings.format]
        for path, name in inputs:
            label, ours = labels.of(path) if labels else None, self.shard.owns(path)
            stamp = [*file_stamp(path), label] if ours else []
            if self._order.get(path) == stamp:  # a stream may name a file again, which matters if it has changed
                continue
            self.summary.unlabelled += labels is not None and label is None and path not in self._order
            self._order[path] = stamp
            if ours and not self.overwrite and folder.is_done(path, stamp):
                self.summary.already_done += 1
            elif ours:
                clashing = sharing_an_output(name for _, name in inputs) if clashing is None else clashing
                yield Task(path, name, suffix, name in clashing, label, stamp)

    def _check_inputs(self, labels: Labels | None) -> None:
        if not self._order:
            raise UsageError("no images found")
        if labels and self.summary.unlabelled == len(self._order):
            raise UsageError(f"no path in {self.request.labels} matches an input, such as {next(iter(self._order))}")

    @_without_garbage_collection()
    def _load(self, tasks: list[Task], labels: Labels | None, count: int | None) -> _Loaded:
        card = self.request.card()

        from ..classifier.device import choose_device
        from ..classifier.load import load
        from ..engine.attack import Attack
        from .pipeline import Pipeline

        device = choose_device(self.device)
        classifier = load(card, self.show_downloads)
        if self.request.weights:
            log.info("assuming %s; a model card can change that", classifier.preprocessing)
        if labels:
            _check_labels(classifier, labels.listed() | {task.label for task in tasks if task.label})
        manifest = make_manifest(self.request, card, classifier)
        attack = Attack(classifier, self.request.settings, device, self.batch_size, count)
        return _Loaded(Pipeline(attack, classifier, streaming=count is None), manifest)

    def _work(self, results: Iterable["Finished | None"], folder: OutputFolder, listener: Listener) -> None:
        started = time.monotonic()
        publish_at, unpublished = started, True
        try:
            for finished in results:
                if finished:
                    with uninterrupted():
                        row = folder.commit(*finished)
                    self.summary.statuses[row["status"]] += 1
                    self.summary.l2_sum += row["l2"] or 0
                    listener.row(row)
                    unpublished = True
                if unpublished and (now := time.monotonic()) >= publish_at:
                    folder.publish(self._order.copy(), final=False)  # a stream adds to it from another thread
                    publish_at = now + max(PUBLISH_SECONDS, (time.monotonic() - now) / PUBLISH_SHARE)
                    unpublished = False
        except BaseException:
            with suppress(WriteError):  # the ledger has the rows, and the first failure is the one to report
                folder.publish(self._order.copy(), final=False)
            raise
        with uninterrupted():
            folder.publish(self._order, final=True)
        self.summary.seconds = time.monotonic() - started


def _check_labels(classifier: "Classifier", texts: set[str]) -> None:
    faults = []
    for text in sorted(texts):
        try:
            classifier.classes.find(text)
        except UsageError as error:
            faults.append(f"label {error}")
        if len(faults) > 3:  # each suggestion searches every class name
            break
    if faults:
        raise UsageError("; ".join(faults[:3]) + "; and more" * (len(faults) > 3))

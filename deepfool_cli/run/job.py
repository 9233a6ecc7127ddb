"""A whole run, step by step. torch is imported only once it is needed."""

import gc
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..errors import DeepFoolError
from ..machine import launch
from ..results import Row, StoredRun, model_title, preprocessing_title
from .folder import OutputFolder
from .inputs import Input, Shard, even_sample
from .intake import Intake, check_inputs
from .labels import Labels, TableLabels, labels_from
from .manifest import Request, make_manifest, refuse_differences
from .signals import uninterrupted
from .task import Task

if TYPE_CHECKING:
    from ..data.preprocessing import Preprocessing
    from .pipeline import Finished, Pipeline

log = logging.getLogger(__name__)

PUBLISH_SECONDS = 1.0  # results.csv is rewritten at most this often ...
PUBLISH_SHARE = 0.02  # ... and for at most this share of the time


class Listener(Protocol):
    def start(self, total: int | None) -> None: ...
    def row(self, row: Row) -> None: ...


class _Loaded(NamedTuple):
    pipeline: "Pipeline"
    manifest: dict[str, Any]


@dataclass
class Summary:
    """Of this run's own work."""

    statuses: Counter[str] = field(default_factory=Counter)
    answers: Counter[tuple[int | None, int]] = field(default_factory=Counter)  # pairs of label and clean class
    class_count: int = 0
    inputs: list[str] = field(default_factory=list)  # of all shards
    already_done: int = 0
    unlabelled: int = 0
    l2_sum: float = 0
    seconds: float = 0  # reading, attacking and writing, without start-up

    def add(self, row: Row) -> None:
        self.statuses[row["status"]] += 1
        self.l2_sum += row["l2"] or 0
        if row["clean_class"] is not None:
            self.answers[row["label"], row["clean_class"]] += 1


@dataclass
class Job:
    request: Request
    device: str | None = None
    batch_size: int | None = None
    shard: Shard = field(default_factory=Shard)
    overwrite: bool = False
    show_downloads: bool = False
    limit: int | None = None
    summary: Summary = field(default_factory=Summary)

    def run(self, inputs: Iterable[Input], streaming: bool, output: str, listener: Listener) -> None:
        """`streaming` inputs are taken as they arrive. Others are all checked before the work starts."""
        labels, settings = labels_from(self.request.labels), self.request.settings
        with OutputFolder(output, self.shard) as folder:
            stored = self._run_to_resume(folder)
            intake = Intake(inputs, streaming, folder, labels, self.shard, settings, self.overwrite, self.limit)
            loaded = self._load_if_needed(stored, intake, labels, output)
            self._begin(folder, loaded.manifest if loaded else stored, intake)
            self._work(loaded, intake, folder, listener)
            self._finish(folder, intake)

    def run_in_memory(self, inputs: Iterable[Input], listener: Listener, kept_files: int) -> StoredRun:
        """With no output folder. Only an even sample of the inputs keep their output."""
        labels, offered = labels_from(self.request.labels), dict(inputs)
        given = even_sample(offered, self.limit or len(offered))
        tasks = [Task(path, name, label=labels.of(path)) for path, name in given.items()]
        self.summary.inputs = list(given)
        self.summary.unlabelled = sum(task.label is None for task in tasks) * isinstance(labels, TableLabels)
        check_inputs(given, labels, self.summary.unlabelled)
        pipeline, manifest = self._load(None, labels, offered, len(tasks))
        self._announce(manifest)

        rows, files = dict[str, Row](), dict[str, bytes | None].fromkeys(even_sample(given, kept_files))
        listener.start(len(tasks))
        started = time.monotonic()
        with pipeline:
            for task, row, data in filter(None, pipeline.run(tasks)):
                rows[task.path] = row
                if task.path in files:
                    files[task.path] = data
                self.summary.add(row)
                listener.row(row)
        self.summary.seconds = time.monotonic() - started
        return StoredRun("", manifest, self.request.settings, [rows[path] for path in given], files=files)

    def filter(self, task: Task) -> tuple["Finished", "Preprocessing"]:
        """Attack one image, with no output folder."""
        loaded = self._load(None, None, (), count=1)
        self._announce(loaded.manifest)
        with loaded.pipeline as pipeline:
            (finished,) = filter(None, pipeline.run([task]))
        return finished, pipeline.classifier.preprocessing

    def _run_to_resume(self, folder: OutputFolder) -> dict[str, Any]:
        stored = folder.manifest(self.overwrite)
        if self.overwrite or not stored:
            return {}
        refuse_differences(folder.path, stored, {"settings": self.request.as_json()})
        return stored

    def _load_if_needed(
        self, stored: dict[str, Any], intake: Intake, labels: Labels | None, output: str
    ) -> _Loaded | None:
        if not intake.streaming:
            intake.check()
        is_known = stored and self.request.is_surely_the_model_of(stored)
        # A stream does not delay the model's faults, unless its first folder may have to name the classes.
        if (is_known or self.request.labels == "folders") and not intake.wait_for_work() and is_known:
            return None
        count = None if intake.streaming else len(intake.at_hand)
        loaded = self._load(stored, labels, intake.offered or intake.met, count)
        if stored:
            refuse_differences(output, stored, loaded.manifest)
        intake.wait_for_work()
        return loaded

    def _load(
        self, stored: dict[str, Any] | None, labels: Labels | None, paths: Iterable[str], count: int | None
    ) -> _Loaded:
        """A stream has no `count`."""
        card = self.request.card()
        with _without_garbage_collection():
            from ..engine.attacker import Attack
            from ..models.load import load
            from ..network.devices import as_current, choose_device
            from .naming import with_classes_named
            from .pipeline import Pipeline

            device = choose_device(self.device)
            with as_current(device):
                classifier = load(card, self.show_downloads)
            if labels:
                inputs = {path: labels.of(path) for path in paths}
                classifier = with_classes_named(classifier, self.request, stored, labels, inputs, count is None)
            manifest = make_manifest(self.request, card, classifier, str(device))
            heed = manifest["doubts"].extend if labels else None  # one image alone gives no figure
            attack = Attack(classifier, self.request.settings, device, self.batch_size, count, heed=heed)
        return _Loaded(Pipeline(attack, classifier, count is None), manifest)

    def _begin(self, folder: OutputFolder, manifest: dict[str, Any], intake: Intake) -> None:
        self._announce(manifest)
        if intake.at_hand or self.overwrite or manifest != folder.manifest(self.overwrite):
            folder.begin(manifest, self.overwrite)
            folder.withdraw(intake.stale())
            _publish(folder, intake)

    def _announce(self, manifest: dict[str, Any]) -> None:
        self.summary.class_count = len(manifest["model"]["class_names"])
        device = f"; on {manifest['device']}" if "device" in manifest else ""
        log.info("%s; %s%s", model_title(manifest), preprocessing_title(manifest), device)

    def _work(self, loaded: _Loaded | None, intake: Intake, folder: OutputFolder, listener: Listener) -> None:
        listener.start(None if intake.streaming and intake.at_hand else len(intake.at_hand))
        if not loaded:
            return
        started = time.monotonic()
        publish_at, unpublished = started, False
        try:
            with loaded.pipeline as pipeline:
                for finished in pipeline.run(intake):
                    if finished:
                        with uninterrupted():
                            row = folder.commit(*finished)
                        self.summary.add(row)
                        listener.row(row)
                        unpublished = True
                    if unpublished and (now := time.monotonic()) >= publish_at:
                        _publish(folder, intake)
                        publish_at = now + max(PUBLISH_SECONDS, (time.monotonic() - now) / PUBLISH_SHARE)
                        unpublished = False
        except BaseException:
            with suppress(DeepFoolError):  # the ledger has the rows, and the first failure is the one to report
                _publish(folder, intake)
            raise
        self.summary.seconds = time.monotonic() - started

    def _finish(self, folder: OutputFolder, intake: Intake) -> None:
        with uninterrupted():
            _publish(folder, intake, final=True)
        summary = self.summary
        summary.inputs, summary.already_done, summary.unlabelled = (
            list(intake.met),
            intake.already_done,
            intake.unlabelled,
        )
        intake.check()
        if summary.statuses["error"] and launch().stops_together:
            folder.wait_for_other_shards()


def _publish(folder: OutputFolder, intake: Intake, final: bool = False) -> None:
    listed = intake.is_listed  # read first, and the inputs copied, since a stream's thread may still be adding
    folder.publish(intake.met.copy(), listed, final)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing torch makes a great many objects that stay. Searching them for garbage costs half a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

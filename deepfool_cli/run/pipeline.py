"""From tasks to rows and file contents. Decoding, the attack and encoding overlap, in bounded memory."""

import hashlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from .. import datasets
from ..data.decode import pixel_count, read_levels
from ..engine.attacker import Attack
from ..engine.files.source import Source
from ..engine.lanes import use_threads
from ..engine.outcome import Outcome
from ..errors import ImageError, UsageError
from ..machine import cores, pixel_budget
from ..models.classifier import Classifier
from ..results import Row, make_row
from .gate import Gate
from .task import Task

TICK_SECONDS = 0.25


class Finished(NamedTuple):
    task: Task
    row: Row
    data: bytes | None = None


class Pipeline:
    def __init__(self, attack: Attack, classifier: Classifier, streaming: bool) -> None:
        """With `streaming`, the attack goes ahead with what has arrived. Otherwise it waits for a full
        batch, so that the same inputs always make the same batches, and so the same bytes."""
        self._attack, self.classifier, self._streaming = attack, classifier, streaming
        images_ahead = attack.lanes.count * attack.lanes.batch_size + cores()
        self._decoding, self._encoding = (Gate(images_ahead, pixel_budget()) for _ in range(2))
        # A lane with a batch keeps to the pixel budget itself. Lanes of one image each must share it.
        self._attacking = Gate(attack.lanes.count, pixel_budget()) if attack.lanes.batch_size == 1 else None
        self._codecs = ThreadPoolExecutor(cores(), initializer=use_threads, initargs=(1,))
        self._decoded: queue.SimpleQueue[tuple[Task, int, Future[Source]] | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[tuple[int, Future[Finished]] | BaseException | None] = queue.SimpleQueue()
        self._feed_failure: BaseException | None = None
        self._attacker = threading.Thread(target=self._attack_all, daemon=True)
        self._closing = threading.Event()

    def __enter__(self) -> "Pipeline":
        self._attacker.start()
        return self

    def __exit__(self, *failure: object) -> None:
        """Stops after the round in progress. Only a thread that waits for a stream's next path is left behind."""
        self._closing.set()
        self._decoding.open()
        self._encoding.open()
        self._wake_lanes()
        self._attacker.join()
        self._codecs.shutdown(cancel_futures=True)

    def run(self, tasks: Iterable[Task]) -> Iterator[Finished | None]:
        """Yields each result once it is ready, and None now and then while there is none."""
        threading.Thread(target=self._feed, args=(tasks,), daemon=True).start()
        while True:
            try:
                item = self._finished.get(timeout=TICK_SECONDS)
            except queue.Empty:
                yield None
                continue
            if isinstance(item, tuple):
                yield item[1].result()
                self._encoding.leave(item[0])
            elif failure := item or self._feed_failure:
                raise failure
            else:
                return

    def _feed(self, tasks: Iterable[Task]) -> None:
        try:
            for task in tasks:
                task = _with_content(task, self._attack.settings.evaluates)
                pixels = pixel_count(task.data or task.path)
                self._decoding.enter(pixels)
                if self._closing.is_set():
                    break
                self._decoded.put((task, pixels, self._codecs.submit(self._decode, task)))
        except BaseException as failure:  # raised to the caller once the images before it are finished
            self._feed_failure = failure
        self._decoded.put(None)

    def _decode(self, task: Task) -> Source:
        try:
            label = None if task.label is None else self.classifier.classes.find(task.label)
        except UsageError as error:  # only in a stream; other labels are checked before the work starts
            raise ImageError(f"label {error}") from error
        preprocessing = self.classifier.preprocessing
        data, settings = datasets.content(task.path) if task.data is None else task.data, self._attack.settings
        picture = read_levels(data, preprocessing.channels, settings.white_level)
        return Source.of(picture, preprocessing, settings, label, (task, hashlib.sha256(data).hexdigest()))

    def _attack_all(self) -> None:
        try:
            self._attack.run(self._take, self._deliver, self._wake_lanes, self._closing)
            self._finished.put(None)
        except BaseException as failure:
            self._finished.put(failure)

    def _wake_lanes(self) -> None:
        self._decoded.put(None)
        if self._attacking:
            self._attacking.open()

    def _take(self, idle: bool) -> Source | None:
        while True:
            try:
                item = self._decoded.get(block=idle or not self._streaming)
            except queue.Empty:
                return None
            if item is None:
                self._decoded.put(None)  # for the other lanes
                return None
            task, pixels, decoding = item
            try:
                source = decoding.result()
                if self._attacking:
                    self._attacking.enter(source.pixel_count)
                return source
            except ImageError as error:
                self._finish(0, Finished, task, task.error_row(error))
            finally:
                self._decoding.leave(pixels)

    def _deliver(self, outcome: Outcome) -> None:
        self._finish(outcome.source.pixel_count, self._encode, outcome)
        if self._attacking:
            self._attacking.leave(outcome.source.pixel_count)

    def _finish(self, pixels: int, make: Callable[..., Finished], *arguments: object) -> None:
        self._encoding.enter(pixels)
        self._finished.put((pixels, self._codecs.submit(make, *arguments)))

    def _encode(self, outcome: Outcome) -> Finished:
        (task, sha256), metrics = outcome.source.tag, outcome.metrics
        names = {
            f"{when}_name": self.classifier.class_names[metrics[f"{when}_class"]]
            for when in ("clean", "adv")
            if f"{when}_class" in metrics
        }
        facts = {"status": outcome.status, "message": outcome.message, "label": outcome.source.label}
        return Finished(
            task,
            make_row(input=task.path, name=task.name, input_sha256=sha256, **facts, **metrics, **names),
            outcome.file(),
        )


def _with_content(task: Task, unrounded: bool) -> Task:
    """A data set's members are read here, in order, rather than by whichever thread decodes them."""
    with suppress(ImageError):  # decoding will meet it again, and report it
        return replace(task, data=datasets.content(task.path, unrounded)) if datasets.split(task.path) else task
    return task

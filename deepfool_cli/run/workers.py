"""Running the loop on all the cores. Each worker decodes, attacks and encodes the images that it is dealt."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import machine
from ..engine.judge import Judge
from ..engine.loop import deepfool
from ..engine.outcome import Outcome
from ..engine.spaces.source import Source
from ..errors import ImageError, UsageError, failing_as
from ..models.classifier import Classifier
from ..network import audit
from ..network.devices import as_current, true_float32
from ..network.passes import Network
from ..settings import Settings
from .forking import Forked, Rounds, Take, Work, can_fork
from .inbox import Inbox, Task

SMALL_INPUT_VALUES = 3 * 96 * 96
BATCH_VALUES = {"cpu": 1 << 19, "cuda": 128 * 3 * 224 * 224}
LEAST_SHARED_BATCH, MOST_BATCH_SIZE = 16, 4096
PROCESS_BYTES = 1 << 29
# Threads wait for each other at Python's interpreter lock, and most of all with small inputs.
MOST_THREADS, MOST_THREADS_WITH_BATCHES = 8, 2
TICK_SECONDS = 0.25
NO_GRADIENT = (
    "no gradient reaches the image through the model, so it cannot be attacked. The likely cause is a step outside "
    "PyTorch, as in NumPy or Pillow, or with --method paper, a no_grad or a detach. Write that step in PyTorch, or "
    "lend it a gradient: x + (f(x) - x).detach()"
)

_setting_threads = threading.Lock()


class Codec(NamedTuple):
    """What a worker does before the attack, and after it."""

    decode: Callable[[Any], Source]  # from a task's content; an ImageError becomes that image's outcome
    encode: Callable[[Any, Outcome], Any]  # from the same content and the outcome


class Workers:
    """For one run, within the calling thread's count of torch threads."""

    def __init__(
        self,
        classifier: Classifier,
        settings: Settings,
        device: torch.device,
        batch_size: int | None,
        image_count: int | None,
        tuned: bool = True,
        may_fork: bool = False,
    ) -> None:
        """A given `batch_size` is for them all together."""
        self.classifier, self.settings, self._device = classifier, settings, device
        self._target = None if settings.target is None else classifier.classes.find(settings.target)
        self._float32 = partial(true_float32, device, classifier.module)
        self._cores = min(torch.get_num_threads(), machine.cores())
        images = image_count or sys.maxsize
        with self._trying_the_model():
            audit.refuse_randomness(classifier, device)
            if device.type != "cpu":
                audit.refuse_dependence_on_the_device(classifier, device)
            network = Network(classifier, device, settings.method == "paper", tuned, settings.evaluates)
            if not network.has_gradient and not settings.evaluates:  # an evaluation still gives the clean accuracy
                raise UsageError(NO_GRADIENT)
            # One large image a core beats a shared batch: cores never wait for each other, the work stays in cache,
            # and no backward pass carries an image that is already fooled.
            is_large = device.type == "cpu" and network.input_values > SMALL_INPUT_VALUES
            if (is_large and not batch_size) or (batch_size != 1 and not network.takes_batches()):
                batch_size = 1

        self.network = network
        most = images if batch_size == 1 else 1 if batch_size else max(1, images // LEAST_SHARED_BATCH)
        most = most if device.type == "cpu" and network.can_be_shared else 1
        processes = min(self._cores, machine.memory() // PROCESS_BYTES)
        self._forks = may_fork and 1 < processes <= most and network.can_be_forked and can_fork()
        threads = min(most, self._cores, MOST_THREADS if batch_size else MOST_THREADS_WITH_BATCHES)
        self.count = processes if self._forks else threads
        fitting = min(MOST_BATCH_SIZE, BATCH_VALUES[device.type] // network.input_values, -(-images // self.count))
        self.batch_size = max(1, min(batch_size or fitting, network.fixed_batch_size or sys.maxsize))

    def doubts(self) -> list[str]:
        with self._trying_the_model():
            return audit.doubts(self.classifier, self.network)

    @contextmanager
    def _trying_the_model(self) -> Iterator[None]:
        hint = "" if self._device.type == "cpu" else " (--device cpu may help)"
        with failing_as(UsageError, f"cannot take the model's gradient on {self._device}{hint}"), self._float32():
            yield

    def run(
        self,
        tasks: Iterable[Task],
        codec: Codec,
        deliver: Callable[[Any, Any], None],
        streaming: bool = False,
        tick: Callable[[], None] | None = None,
    ) -> None:
        """`deliver` gets each task's key and its encoded outcome, one at a time but from any thread. Meanwhile
        this thread calls `tick`. On any failure, the work stops after the round in progress."""
        inbox = Inbox(self.count, self._cores, self.batch_size, streaming)
        works: list[Work] = [partial(self._work, codec)] * self.count

        def serve(number: int) -> None:
            with closing(works[number](partial(inbox.take, number))) as rounds:
                for results in rounds:
                    if not inbox.hand_over(number, results, deliver):
                        return

        with ExitStack() as stack:
            stack.enter_context(self._float32())
            threads = stack.enter_context(ThreadPoolExecutor(self.count))
            with suppress(OSError):  # a worker that cannot have a process gets a thread
                for number in range(self.count if self._forks else 0):
                    works[number] = stack.enter_context(closing(Forked(works[number])))
            stack.callback(inbox.close)
            # A daemon, since it may be waiting for a stream's next path when the run ends.
            threading.Thread(target=inbox.fill, args=(tasks,), daemon=True).start()
            if self.count == 1 and not tick:  # another thread would start a second OpenMP pool, and slow both
                serve(0)
            else:
                running = {threads.submit(copy_context().run, serve, number) for number in range(self.count)}
                while running:
                    done, running = wait(running, TICK_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if tick:
                        tick()
        if inbox.failure:
            raise inbox.failure

    def run_in_memory(self, sources: Iterable[Source], deliver: Callable[[Source, Outcome], None]) -> None:
        """An outcome's ticket is its source's place."""
        tasks = (Task(source, source, math.prod(source.picture.pixels.shape[:2])) for source in sources)
        self.run(tasks, Codec(lambda source: source, lambda source, outcome: outcome), deliver)

    def _work(self, codec: Codec, take: Take) -> Rounds:
        """One worker's whole job. After each round, it yields the tickets and results of those that finished."""
        contents, refused = dict[int, Any](), list[Outcome]()

        def decode(ticket: int) -> Source | None:
            try:
                return replace(codec.decode(contents[ticket]), ticket=ticket)
            except ImageError as error:
                refused.append(Outcome.error(ticket, error))
                return None

        def encode(outcome: Outcome) -> tuple[int, Any]:
            return outcome.ticket, codec.encode(contents.pop(outcome.ticket), outcome)

        def refill(count: int) -> list[Source] | None:
            if (taken := take(count)) is None:
                return None
            contents.update(taken)
            return list(filter(None, run_each(decode, taken)))

        if self.count > 1:
            _use_threads(1 if self._forks else self._cores // self.count)  # a fork leaves OpenMP's pool broken
            self.network.give_thread_own_layers()
        pool = ThreadPoolExecutor(self._cores, initializer=_use_threads, initargs=(1,))
        with as_current(self.network.device), pool:
            # A lone worker's batch, as on a GPU, has all the cores for its files.
            run_each: Any = pool.map if self.count == 1 and self.batch_size > 1 else map
            judge = Judge(self.network, self.settings, self._target, self.classifier.class_names, run_each)
            for finished in deepfool(refill, judge, self.batch_size):
                yield dict(run_each(encode, finished + refused))
                refused.clear()


def _use_threads(count: int) -> None:
    """For the calling thread alone. torch would also make it the count of every thread that starts later."""
    with _setting_threads:
        usual = torch.get_num_threads()  # this also sets the thread up, which would otherwise undo the next line
        torch.set_num_threads(count)
        (other := threading.Thread(target=torch.set_num_threads, args=(usual,))).start()
        other.join()

"""The engine's entry point."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from functools import partial

import torch

from ..errors import UsageError, reason
from ..machine import cores, pixel_budget
from ..models.classifier import Classifier
from ..network.audit import doubts
from ..network.devices import on_own_stream, true_float32
from ..network.passes import Network
from ..settings import Settings
from .files.render import Spread
from .files.source import Source
from .judge import Judge
from .lanes import Lanes, use_threads
from .loop import Loop, Refill, Room, Rounds, deepfool, fill
from .outcome import Outcome
from .turns import Turns
from .worker import Worker


class Attack:
    """A classifier, tuned and ready for one run with the given settings."""

    def __init__(
        self,
        classifier: Classifier,
        settings: Settings,
        device: torch.device,
        batch_size: int | None,
        image_count: int | None,
        tuned: bool = True,
        heed: Callable[[list[str]], None] | None = None,
    ) -> None:
        """With `heed`, the model is audited. It is called with the doubts, before any worker exists."""
        self.settings = settings
        self.target = None if settings.target is None else classifier.classes.find(settings.target)
        self._model, self._streaming = classifier.module, image_count is None
        self._pixel_budget = pixel_budget()
        with true_float32(device, self._model):
            try:
                self.network = Network(classifier, device, settings.method == "paper", tuned, settings.evaluates)
            except RuntimeError as error:
                hint = "" if device.type == "cpu" else "; try --device cpu"
                raise UsageError(f"cannot take the model's gradient on {device}: {reason(error)}{hint}") from error
            self.lanes = Lanes.fit(self.network, batch_size, image_count, not classifier.preprocessing.own_view)
            if heed:
                heed(doubts(classifier, self.network))
            # Now, before the caller starts any threads.
            self._workers = self._fork() if self.lanes.forked else []

    def run(
        self,
        take: Callable[[bool], Source | None],
        deliver: Callable[[Outcome], None],
        wake: Callable[[], None] = lambda: None,
        stopping: threading.Event | None = None,
    ) -> None:
        """Attack all that `take` gives: see `fill`. Both it and `deliver` are called from the lanes' threads.

        If one lane fails, `wake` must make `take` return in the others. Setting `stopping` ends the work after
        the round in progress.
        """
        lanes, stopping = self.lanes, stopping or threading.Event()
        # Batches of one give the same results whichever lane takes them, and a stream's depend on its timing anyway.
        turns = Turns(lanes.count if lanes.batch_size > 1 and not self._streaming else 0)

        def lane(number: int, loop: Loop) -> None:
            def next_source(idle: bool) -> Source | None:
                if (source := take(idle)) is None:
                    turns.end()  # nothing is left to share out
                return source

            def refill(room: Room) -> list[Source]:
                with turns.of(number):
                    return fill(next_source, room)

            with closing(loop(refill)) as rounds:
                for finished in rounds:
                    for outcome in finished:
                        deliver(outcome)
                    if stopping.is_set():
                        return turns.end()  # or the others would wait for this lane's turn

        with ExitStack() as stack:
            for worker in self._workers:
                stack.callback(worker.close)
            stack.enter_context(true_float32(self.network.device, self._model))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            helpers = stack.enter_context(ThreadPoolExecutor(cores(), initializer=use_threads, initargs=(1,)))
            in_thread = partial(self._loop, map if lanes.batch_size == 1 else helpers.map)
            loops: list[Loop] = [*self._workers, *[in_thread] * (lanes.count - len(self._workers))]
            if lanes.count == 1 and threading.current_thread() is threading.main_thread():
                # Another thread would start a second OpenMP pool, which makes both slow to wake.
                return lane(0, in_thread)
            running = stack.enter_context(ThreadPoolExecutor(lanes.count))
            for callback in (wake, turns.end, stopping.set):
                stack.callback(callback)
            for future in as_completed([running.submit(lane, *numbered) for numbered in enumerate(loops)]):
                future.result()

    def run_all(self, sources: Iterator[Source], deliver: Callable[[Outcome], None]) -> None:
        lock = threading.Lock()

        def take(idle: bool) -> Source | None:
            with lock:
                return next(sources, None)

        self.run(take, deliver)

    def _loop(self, spread: Spread, refill: Refill) -> Rounds:
        use_threads(self.lanes.threads)
        judge = Judge(self.network, self.settings, self.target, spread)
        with on_own_stream(self.network.device):
            if self.lanes.count > 1 and not self.network.tape:
                self.network.give_thread_own_layers()
            yield from deepfool(refill, judge, self.lanes.batch_size, self._pixel_budget // self.lanes.count)

    def _fork(self) -> list[Worker]:
        """A lane that cannot have a process gets a thread."""
        workers = []
        with ExitStack() as restore, ExitStack() as if_interrupted:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            self.network.warm_up(min(2, self.lanes.batch_size))  # so that the workers share one layout of the weights
            with suppress(OSError):
                for _ in range(self.lanes.count):
                    workers.append(if_interrupted.enter_context(closing(Worker(partial(self._loop, map)))))
            if_interrupted.pop_all()
        return workers

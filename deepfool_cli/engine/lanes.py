"""Fitting the loop to the machine: how large a batch, and how many loops side by side."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from ..classifier.device import true_float32
from ..classifier.model import Classifier
from ..classifier.network import Network
from ..errors import UsageError, reason
from ..machine import cores, pixel_budget
from ..settings import Settings
from .loop import Take, deepfool
from .outcome import Outcome
from .verdict import Judge

MOST_LANES = 8  # beyond this they wait for each other at Python's interpreter lock
SMALL_INPUT_VALUES = 3 * 96 * 96
BATCH_VALUES = {"cpu": 1 << 18, "cuda": 128 * 3 * 224 * 224}
MOST_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Lanes:
    """Each lane is a thread that runs the loop on a batch of its own."""

    count: int
    batch_size: int
    threads: int  # torch's, within each lane

    @classmethod
    def fit(cls, network: Network, batch_size: int | None, image_count: int | None) -> "Lanes":
        kind, threads = network.device.type, cores()
        if batch_size is None:
            # On a CPU, one large image a core beats a shared batch: cores never wait for each other, the
            # work stays in cache, and no backward pass carries an image that is already fooled.
            alone = kind == "cpu" and network.input_values > SMALL_INPUT_VALUES
            batch_size = 1 if alone else min(MOST_BATCH_SIZE, max(1, BATCH_VALUES[kind] // network.input_values))
        if batch_size > 1 and not network.takes_batches():
            batch_size = 1
        # Batches of one give the same results whichever lane takes which image. Larger ones would not.
        side_by_side = kind == "cpu" and batch_size == 1 and network.thread_safe
        count = min(threads, MOST_LANES, image_count or threads) if side_by_side else 1
        return cls(count, batch_size, threads // count if kind == "cpu" else 1)


class Attack:
    """A classifier, tuned and ready to be attacked with the given settings."""

    def __init__(
        self,
        classifier: Classifier,
        settings: Settings,
        device: torch.device,
        batch_size: int | None,
        image_count: int | None,
    ) -> None:
        self.settings = settings
        self.target = None if settings.target is None else classifier.classes.find(settings.target)
        with true_float32():
            try:
                self.network = Network(classifier, device, exact_gradients=settings.method == "paper")
            except RuntimeError as error:
                hint = "; try --device cpu" * (device.type != "cpu")
                raise UsageError(f"cannot take the model's gradient on {device}: {reason(error)}{hint}") from error
            self.lanes = Lanes.fit(self.network, batch_size, image_count)

    def run(self, take: Take, deliver: Callable[[Outcome], None], wake: Callable[[], None] = lambda: None) -> None:
        """Attack all that `take` gives. Both it and `deliver` are called from the lanes' threads.

        If one lane fails, `wake` must make `take` return in the others.
        """
        lanes, stopping = self.lanes, threading.Event()

        def lane(judge: Judge) -> None:
            use_threads(lanes.threads)
            for finished in deepfool(take, judge, lanes.batch_size, pixel_budget()):
                for outcome in finished:
                    deliver(outcome)
                if stopping.is_set():
                    return

        with ExitStack() as stack:
            stack.enter_context(true_float32())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            helpers = stack.enter_context(ThreadPoolExecutor(cores(), initializer=use_threads, initargs=(1,)))
            judge = Judge(self.network, self.settings, self.target, map if lanes.batch_size == 1 else helpers.map)
            running = stack.enter_context(ThreadPoolExecutor(lanes.count))
            stack.callback(wake)
            stack.callback(stopping.set)
            for future in as_completed([running.submit(lane, judge) for _ in range(lanes.count)]):
                future.result()


def use_threads(count: int) -> None:
    """Set how many threads torch uses for the calling thread's work."""
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(count)

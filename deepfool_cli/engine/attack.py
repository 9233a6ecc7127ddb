"""The engine's entry point."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, nullcontext
from functools import partial

import torch

from ..classifier.device import as_current, true_float32
from ..classifier.model import Classifier
from ..classifier.network import Network
from ..errors import UsageError, reason
from ..machine import cores, pixel_budget
from ..settings import Settings
from .lanes import Lanes, use_threads
from .loop import Take, deepfool
from .outcome import Outcome
from .turns import Turns
from .verdict import Judge


class Attack:
    """A classifier, tuned and ready to be attacked with the given settings."""

    def __init__(
        self,
        classifier: Classifier,
        settings: Settings,
        device: torch.device,
        batch_size: int | None,
        image_count: int | None,
        tuned: bool = True,
    ) -> None:
        self.settings = settings
        self.target = None if settings.target is None else classifier.classes.find(settings.target)
        self._model, self._streaming = classifier.module, image_count is None
        with true_float32(device, self._model):
            try:
                self.network = Network(classifier, device, exact_gradients=settings.method == "paper", tuned=tuned)
            except RuntimeError as error:
                hint = "" if device.type == "cpu" else "; try --device cpu"
                raise UsageError(f"cannot take the model's gradient on {device}: {reason(error)}{hint}") from error
            self.lanes = Lanes.fit(self.network, batch_size, image_count)

    def run(
        self,
        take: Take,
        deliver: Callable[[Outcome], None],
        wake: Callable[[], None] = lambda: None,
        stopping: threading.Event | None = None,
    ) -> None:
        """Attack all that `take` gives. Both it and `deliver` are called from the lanes' threads.

        If one lane fails, `wake` must make `take` return in the others. Setting `stopping` ends the work after
        the round in progress.
        """
        lanes, stopping = self.lanes, stopping or threading.Event()

        turns = Turns(lanes.count)
        # Batches of one give the same results whichever lane takes them, and a stream's depend on its timing anyway.
        in_turns = lanes.batch_size > 1 and not self._streaming

        def lane(number: int, judge: Judge) -> None:
            with ExitStack() as stack:
                stack.callback(turns.leave, number)
                stack.enter_context(as_current(self.network.device))
                use_threads(lanes.threads)
                if lanes.count > 1:
                    self.network.give_thread_own_layers()
                turn = partial(turns.of, number) if in_turns else nullcontext
                for finished in deepfool(take, judge, lanes.batch_size, pixel_budget() // lanes.count, turn):
                    for outcome in finished:
                        deliver(outcome)
                    if stopping.is_set():
                        return

        with ExitStack() as stack:
            stack.enter_context(true_float32(self.network.device, self._model))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            helpers = stack.enter_context(ThreadPoolExecutor(cores(), initializer=use_threads, initargs=(1,)))
            judge = Judge(self.network, self.settings, self.target, map if lanes.batch_size == 1 else helpers.map)
            running = stack.enter_context(ThreadPoolExecutor(lanes.count))
            stack.callback(wake)
            stack.callback(stopping.set)
            for future in as_completed([running.submit(lane, number, judge) for number in range(lanes.count)]):
                future.result()

"""The engine's entry point."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import torch

from ..classifier.device import true_float32
from ..classifier.model import Classifier
from ..classifier.network import Network
from ..errors import UsageError, reason
from ..machine import cores, pixel_budget
from ..settings import Settings
from .lanes import Lanes, use_threads
from .loop import Take, deepfool
from .outcome import Outcome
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
        with true_float32(device):
            try:
                self.network = Network(classifier, device, exact_gradients=settings.method == "paper", tuned=tuned)
            except RuntimeError as error:
                hint = "; try --device cpu" * (device.type != "cpu")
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

        def lane(judge: Judge) -> None:
            use_threads(lanes.threads)
            for finished in deepfool(take, judge, lanes.batch_size, pixel_budget()):
                for outcome in finished:
                    deliver(outcome)
                if stopping.is_set():
                    return

        with ExitStack() as stack:
            stack.enter_context(true_float32(self.network.device))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            helpers = stack.enter_context(ThreadPoolExecutor(cores(), initializer=use_threads, initargs=(1,)))
            judge = Judge(self.network, self.settings, self.target, map if lanes.batch_size == 1 else helpers.map)
            running = stack.enter_context(ThreadPoolExecutor(lanes.count))
            stack.callback(wake)
            stack.callback(stopping.set)
            for future in as_completed([running.submit(lane, judge) for _ in range(lanes.count)]):
                future.result()

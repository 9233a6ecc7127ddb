"""A worker in a process of its own. Threads would queue for Python's interpreter lock after each small operation."""

import multiprocessing
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from ..errors import DeepFoolError

Take = Callable[[int], dict[int, Any] | None]  # see `Inbox.take`
Rounds = Generator[dict[int, Any]]  # the results of each, by their tickets
Work = Callable[[Take], Rounds]


def can_fork() -> bool:
    """Not beside a thread that may be inside torch, nor once autograd has threads, which a fork would lose.

    It starts one for each GPU, and also for the made-up ones of torch.export and torch.compile.
    """
    is_alone = all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate())
    if sys.platform != "linux" or not is_alone or torch.accelerator.device_count():
        return False
    with suppress(OSError):  # a thread has just ended
        return not any(name.read_text().startswith("pt_autograd") for name in Path("/proc/self/task").glob("*/comm"))
    return False


class Forked:
    """Called once, like the work that it was given. The process ends when it is closed, or when this one does."""

    def __init__(self, work: Work) -> None:
        self._line, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(None, self._serve, args=(work, theirs), daemon=True)
        with theirs:
            self._process.start()

    def __call__(self, take: Take) -> Rounds:
        try:
            while (message := self._line.recv()) is not None:
                if isinstance(message, int):
                    self._line.send(take(message))
                elif isinstance(message, dict):
                    yield message
                else:
                    break
        except (EOFError, OSError) as error:
            raise DeepFoolError("a worker process was killed, perhaps for lack of memory") from error
        if message:
            raise message

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _serve(self, work: Work, line: Connection) -> None:
        def take(count: int) -> dict[int, Any] | None:
            line.send(count)
            return line.recv()

        self._line.close()
        with suppress(BaseException):  # the parent has gone, or has had the same signal
            try:
                for results in work(take):
                    line.send(results)
                line.send(None)
            except Exception as error:
                error.add_note("In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__)))
                line.send(error)

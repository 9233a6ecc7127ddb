"""A lane's loop in a forked process. Threads would queue for Python's interpreter lock after each small operation."""

import gc
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..errors import DeepFoolError
from .files.source import Source
from .loop import Loop, Refill, Room, Rounds


def can_fork() -> bool:
    """Not beside a thread that may be inside torch, nor once autograd has threads, which a fork would lose."""
    alone = all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate())
    is_main = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and alone and is_main and not _autograd_has_threads()


def _autograd_has_threads() -> bool:
    """It starts one for each GPU, and also for the made-up ones of torch.export and torch.compile."""
    if torch.accelerator.device_count():
        return True
    torch.zeros((), device="cpu", requires_grad=True).backward()  # they start with the first backward pass
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # that thread has just ended
            if path.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


class Worker:
    """Called once, like the loop that it was given. The process ends when it is closed, or when this one does."""

    def __init__(self, loop: Loop) -> None:
        ours, theirs = socket.socketpair()
        # Blocked for good in the worker, since this process decides when to stop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        with ours, theirs, ExitStack() as restore, warnings.catch_warnings():
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, such as OpenMP's idle ones
            if not (pid := os.fork()):
                _serve(loop, theirs)
            self._pid, self._line = pid, _Line(ours)

    def __call__(self, refill: Refill) -> Rounds:
        sources, tickets = dict[int, Source](), count()  # a source stays here, and its ticket comes back
        while (message := self._ask(self._line.receive)) is not None:
            if isinstance(message, BaseException):
                raise message
            if isinstance(message, Room):
                sources |= (new := {next(tickets): source for source in refill(message)})
                self._ask(self._line.send, [replace(source, tag=ticket) for ticket, source in new.items()])
            else:
                yield [replace(outcome, source=sources.pop(outcome.source)) for outcome in message]

    def _ask(self, action: Any, *arguments: object) -> Any:
        try:
            return action(*arguments)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise DeepFoolError("a worker process was killed, perhaps for lack of memory") from error

    def close(self) -> None:
        with suppress(OSError):  # a program that ignores SIGCHLD has no children to wait for
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        with suppress(OSError):
            self._line.file.close()


class _Line:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        self.file = end.makefile("rwb")

    def send(self, message: object) -> None:
        pickle.dump(message, self.file, pickle.HIGHEST_PROTOCOL)
        self.file.flush()

    def receive(self) -> Any:
        return pickle.load(self.file)


def _serve(loop: Loop, end: socket.socket) -> NoReturn:
    try:
        gc.freeze()  # collecting would copy the parent's pages, and could run its finalisers
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, end.fileno()}:
            os.closerange(descriptor, descriptor + 1)  # among them the output folder's locks, and other workers' lines
        # A new thread has none of the caller's torch modes, nor its OpenMP pool, which a fork leaves broken.
        (lane := threading.Thread(target=_run, args=(loop, _Line(end)))).start()
        lane.join()
    finally:
        os._exit(0)


def _run(loop: Loop, line: _Line) -> None:
    def refill(room: Room) -> list[Source]:
        line.send(room)
        return line.receive()

    with suppress(OSError):  # the parent has gone
        try:
            for finished in loop(refill):
                line.send([replace(outcome, source=outcome.source.tag) for outcome in finished])
            line.send(None)
        except Exception as error:
            error.add_note("In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__)))
            line.send(error)

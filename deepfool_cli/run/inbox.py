"""The tasks that wait for the workers or are with them, in bounded memory."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import machine

PIXELS_PER_CORE = 14_000_000  # a phone's photo; more would only wait in memory
BYTES_PER_PIXEL = 128  # read, decoded, rendered, kept and encoded copies, with room to spare


class Task(NamedTuple):
    key: Any  # the caller's, which comes back with the result
    content: Any  # for the worker
    pixels: int


class _Pile(dict[int, Task]):
    """Tasks by their ticket, oldest first."""

    pixels = 0

    def add(self, ticket: int, task: Task) -> None:
        self[ticket] = task
        self.pixels += task.pixels

    def remove(self, ticket: int) -> Task:
        self.pixels -= self[ticket].pixels
        return self.pop(ticket)


class Inbox:
    """Tasks are dealt in turn, and a worker waits until it can fill its batch. So the same inputs always make the
    same batches, and the same bytes. From a stream, or for batches of one, any worker takes what there is."""

    def __init__(self, workers: int, cores: int, batch_size: int, streaming: bool) -> None:
        self.failure: BaseException | None = None  # in getting the tasks; those before it are still done
        self._batch_size, self._streaming = batch_size, streaming
        self._waiting = [_Pile()] * workers if streaming or batch_size == 1 else [_Pile() for _ in range(workers)]
        self._taken = [_Pile() for _ in range(workers)]
        self._memory_share = machine.memory() // BYTES_PER_PIXEL // workers
        self._most_pixels = min(self._memory_share, PIXELS_PER_CORE * cores // workers)  # a pile may overrun it once
        self._oversized: int | None = None  # the one ticket whose picture is past a worker's share of the memory
        self._changed, self._delivering = threading.Condition(), threading.Lock()
        self._is_filled = self._is_closed = False

    def fill(self, tasks: Iterable[Task]) -> None:
        try:
            for ticket, task in enumerate(tasks):
                if not self._put(ticket, task):
                    break
        except BaseException as failure:
            self.failure = failure
        with self._changed:
            self._is_filled = True
            self._changed.notify_all()

    def take(self, worker: int, count: int) -> dict[int, Any] | None:
        """Up to `count` contents by their tickets, or None once no more will come."""
        waiting, taken, found = self._waiting[worker], self._taken[worker], dict[int, Any]()
        with self._changed:
            while len(found) < count and taken.pixels < self._most_pixels and not self._is_closed:
                if waiting:
                    ticket = next(iter(waiting))
                    taken.add(ticket, waiting.remove(ticket))
                    found[ticket] = taken[ticket].content
                    self._changed.notify_all()
                elif self._is_filled or (self._streaming and taken):
                    break
                else:
                    self._changed.wait()
            return None if self._is_closed or (self._is_filled and not found and not waiting) else found

    def hand_over(self, worker: int, results: dict[int, Any], deliver: Callable[[Any, Any], None]) -> bool:
        """Returns whether the work goes on."""
        for ticket, result in results.items():
            with self._changed:
                key = self._taken[worker].remove(ticket).key
                if ticket == self._oversized:
                    self._oversized = None
                    self._changed.notify_all()
            with self._delivering:
                try:
                    if not self._is_closed:
                        deliver(key, result)
                except BaseException:
                    self.close()
                    raise
        return not self._is_closed

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _put(self, ticket: int, task: Task) -> bool:
        pile = self._waiting[ticket % len(self._waiting)]
        is_oversized = task.pixels > self._memory_share

        def has_room() -> bool:
            is_full = len(pile) >= self._batch_size or pile.pixels >= self._most_pixels
            return not is_full and not (is_oversized and self._oversized is not None)

        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or has_room())
            pile.add(ticket, task)
            self._oversized = ticket if is_oversized else self._oversized
            self._changed.notify_all()
        return not self._is_closed

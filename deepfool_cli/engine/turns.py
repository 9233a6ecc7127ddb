"""Lanes that refill in strict turns always make the same batches from the same inputs, and so the same bytes."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self, lanes: int) -> None:
        self._queue, self._changed = deque(range(lanes)), threading.Condition()

    @contextmanager
    def of(self, lane: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] == lane)
        yield
        with self._changed:
            self._queue.remove(lane)
            self._queue.append(lane)
            self._changed.notify_all()

    def leave(self, lane: int) -> None:
        with self._changed:
            self._queue.remove(lane)
            self._changed.notify_all()

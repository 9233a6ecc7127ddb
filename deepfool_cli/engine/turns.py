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
            self._changed.wait_for(lambda: not self._queue or self._queue[0] == lane)
        yield
        with self._changed:
            self._queue.rotate(-1)
            self._changed.notify_all()

    def end(self) -> None:
        """From now on, no lane waits."""
        with self._changed:
            self._queue.clear()
            self._changed.notify_all()

"""Bounding the memory in one stretch of the pipeline."""

import sys
import threading


class Gate:
    """Limits the pictures inside, by number and by pixels. One picture is always let through."""

    def __init__(self, most_pictures: int, most_pixels: int) -> None:
        self._most_pictures, self._most_pixels = most_pictures, most_pixels
        self._pictures = self._pixels = 0
        self._changed = threading.Condition()

    def enter(self, pixels: int) -> None:
        def has_room() -> bool:
            fits = self._pictures < self._most_pictures and self._pixels + pixels <= self._most_pixels
            return fits or not self._pictures

        with self._changed:
            self._changed.wait_for(has_room)
            self._pictures, self._pixels = self._pictures + 1, self._pixels + pixels

    def leave(self, pixels: int) -> None:
        with self._changed:
            self._pictures, self._pixels = self._pictures - 1, self._pixels - pixels
            self._changed.notify_all()

    def open(self) -> None:
        with self._changed:
            self._most_pictures = self._most_pixels = sys.maxsize
            self._changed.notify_all()

"""What each kind of data set provides."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .decode import Content

Label = str | int  # a number is always a class's index


class Dataset(ABC):
    def __init__(self) -> None:
        self.members: dict[str, Label | None] = {}  # in stored order, with the labels that the file gives
        self.class_names: tuple[str, ...] = ()  # in the file's order, if it has them
        self.passed_over: Counter[str] = Counter()

    @abstractmethod
    def read(self, member: str) -> "Content":
        """Quickest in the stored order, and from one thread at a time."""

    def name(self, member: str) -> str:
        """Its place in the mirrored tree. Numbers are padded, so that they sort."""
        return member.zfill(len(str(len(self.members) - 1)))

"""What each kind of data set provides."""

from abc import ABC, abstractmethod
from collections import Counter

Label = str | int  # a number is always a class's index


class Dataset(ABC):
    def __init__(self) -> None:
        self.members: dict[str, Label | None] = {}  # in stored order, with the labels that the file gives
        self.class_names: tuple[str, ...] = ()  # in the file's order, if it has them
        self.passed_over: Counter[str] = Counter()

    @abstractmethod
    def read(self, member: str) -> bytes:
        """As an image file."""

    def read_unrounded(self, member: str) -> bytes:
        """As an .npy file of grey levels, if no image file could hold them."""
        return self.read(member)

    def name(self, member: str) -> str:
        """Its place in the mirrored tree. Numbers are padded, so that they sort."""
        return member.zfill(len(str(len(self.members) - 1)))

"""One input that needs work."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..data.dataset import Label
from ..disk import Stamp
from ..results import Row, make_row


@dataclass(frozen=True, slots=True)
class Task:
    path: str
    name: str = ""  # its place in the mirrored tree
    suffix: str = ""  # of the output
    keeps_extension: bool = False
    label: Label | None = None
    stamp: Stamp = field(default_factory=list)
    data: bytes | None = None  # the image itself, when it came on standard input or from a data set

    def output_names(self) -> Iterator[str]:
        """Names for the output, best first. The later ones are for when a name is taken."""
        if not self.keeps_extension:
            yield os.path.splitext(self.name)[0] + self.suffix
        yield self.name + self.suffix
        yield from (f"{self.name}.{count}{self.suffix}" for count in itertools.count(2))

    def error_row(self, error: Exception) -> Row:
        return make_row(input=self.path, name=self.name, status="error", message=str(error))

"""What the loop needs from a method. Each image passes through a list of stages, at its own pace."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ...classifier.network import Probe
from ...settings import Settings
from ..batch import Batch


@dataclass(frozen=True)
class Stage(ABC):
    settings: Settings
    in_floats: ClassVar[bool] = False  # works on the model's unrounded input, whatever the file will be

    @abstractmethod
    def finished(self, batch: Batch) -> Tensor:
        """Which images this stage is done with, given the verdict on their current point."""

    @abstractmethod
    def step(self, batch: Batch, probe: Probe) -> None:
        """Move each image's `r`, and its `cap` under L∞."""

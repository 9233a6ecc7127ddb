"""What the loop needs from a method."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch, Survey
from ..norms import NORMS
from ..records import Record
from ..spaces.space import space_for


class Step(NamedTuple):
    """Where each image goes next. One whose `r` is not finite has no way to step, and is given up."""

    r: Tensor
    cap: Tensor  # the most that one value may change
    survey: Survey | None = None  # if the step measured something new
    slope: tuple[Tensor, Tensor] | None = None  # the rival class and the gradient that was followed, to be tested
    searched: Tensor | None = None  # the radius, if the search keeps within one
    may_be_last: Tensor | bool = True  # or else it is spared the judge's other views, each of which costs a pass


def is_far(r: Tensor) -> Tensor:
    """Whether r is over a grey level RMS, as on hardened models. Most photos fall to a fifth of that."""
    return r.square().mean((1, 2, 3)) > 1


class Stage[State: Record](ABC):
    """The loop carries a stage's state from round to round, and nothing else reads it."""

    iterates: ClassVar[bool] = True  # its steps along a gradient count as DeepFool iterations

    def __init__(self, settings: Settings) -> None:
        self.settings, self.norm = settings, NORMS[settings.norm]
        self.space = space_for(settings)  # in which its steps are taken

    @abstractmethod
    def start(self, batch: Batch) -> State:
        """The state of images that have just entered this stage."""

    def review(self, batch: Batch, state: State) -> State:
        """The state, with what the verdict on the current point has shown."""
        return state

    @abstractmethod
    def done(self, batch: Batch, state: State) -> Tensor:
        """Which images go on to the next stage, given the verdict on their current point."""

    @abstractmethod
    def step(self, batch: Batch, state: State, probe: Probe) -> tuple[Step, State]:
        """`probe` gives gradients at the current point."""

"""Projected descent: the one way to search at a radius."""

from torch import Tensor

from ...settings import Settings
from ..batch import Clean
from ..records import Record, per_image
from ..spaces.space import Space
from .gradient import between
from .stage import Stage

LAST_STRIDE = 0.1


class Descending[State: Record](Stage[State]):
    def __init__(self, settings: Settings, space: Space) -> None:
        super().__init__(settings)
        self.space = space

    def descended(self, clean: Clean, r: Tensor, w: Tensor, radius: Tensor, stride: Tensor, progress: Tensor) -> Tensor:
        """A step along the gradient w, and then back within the radius. `stride` is the first step's length, in
        radii, and the steps shrink as `progress` goes from 0 to 1."""
        room = self.space.room(clean)
        heading = self.norm.heading(self.space.gradient(clean, w), r, room)
        r = r.addcmul(heading, per_image(radius * between(stride, LAST_STRIDE, progress)))
        return self.norm.projected(r, radius, room)

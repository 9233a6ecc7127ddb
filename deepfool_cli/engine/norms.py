"""All that differs between minimising L2 and minimising L∞. Tensors have one row an image."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .batch import Point
from .records import per_image
from .spaces.space import Bounds
from .spaces.step_size import NO_CAP, StepSizer

L2_STRIDE = 2  # on a sphere, a step turns r less than a step of signs does
PROJECTION_PASSES = 2


class Norm(ABC):
    order: float

    @abstractmethod
    def of(self, r: Tensor) -> Tensor: ...

    @abstractmethod
    def dual(self, w: Tensor) -> Tensor:
        """The slope along the gradient w: the most logits that a step of norm 1 can gain."""

    @abstractmethod
    def direction(self, w: Tensor) -> Tensor:
        """That step."""

    @abstractmethod
    def heading(self, w: Tensor, r: Tensor, room: Bounds) -> Tensor:
        """The direction of a descent's step from r, within a radius. It is zero where w is."""

    @abstractmethod
    def projected(self, r: Tensor, radius: Tensor, room: Bounds) -> Tensor:
        """The nearest point within the radius and the room."""

    @abstractmethod
    def least_cap(self, sizer: StepSizer, gain: Tensor) -> Tensor:
        """The bound on each value that the least perturbation with this gain keeps to."""

    @abstractmethod
    def cap_of(self, r: Tensor) -> Tensor:
        """The bound that r already keeps to."""

    @abstractmethod
    def step(self, sizer: StepSizer, gain: Tensor, keep: Tensor, cap: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The new r and its cap: `keep` times the old r, plus a step with this gain, cut back to `radius`."""

    @abstractmethod
    def smaller(self, point: Point, other: Point) -> Tensor: ...


class L2(Norm):
    order = 2

    def of(self, r: Tensor) -> Tensor:
        return r.flatten(1).norm(dim=1)

    def dual(self, w: Tensor) -> Tensor:
        return self.of(w)

    def direction(self, w: Tensor) -> Tensor:
        return w / per_image(self.of(w))

    def heading(self, w: Tensor, r: Tensor, room: Bounds) -> Tensor:
        w = w * torch.where(w > 0, r < room[1], r > room[0])  # or most of the step could go on values that are stuck
        return w * per_image(L2_STRIDE / self.of(w).clamp_min(1e-30))

    def projected(self, r: Tensor, radius: Tensor, room: Bounds) -> Tensor:
        """clip(t r). Each pass raises t to use what clipping has left of the radius, and none overshoots."""
        t = (radius / self.of(r).clamp_min(1e-30)).clamp_max(1)
        for _ in range(PROJECTION_PASSES):
            scaled = r * per_image(t)
            clipped = scaled.clamp(*room)
            free = self.of(scaled.mul_(scaled == clipped)).square()
            spare = (radius.square() - self.of(clipped).square()).clamp_min(0)
            t = (t * (1 + spare / free.clamp_min(1e-30)).sqrt()).clamp_max(1)
        r = (r * per_image(t)).clamp_(*room)
        return r * per_image((radius / self.of(r.double()).clamp_min(1e-30)).clamp_max(1).float())

    def least_cap(self, sizer: StepSizer, gain: Tensor) -> Tensor:
        return torch.full_like(gain, NO_CAP)

    def cap_of(self, r: Tensor) -> Tensor:
        return r.new_full((len(r),), NO_CAP)

    def step(self, sizer: StepSizer, gain: Tensor, keep: Tensor, cap: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        r = sizer.step(sizer.w, gain, keep, cap)
        return r * per_image((radius / self.of(r)).clamp_max(1)), self.cap_of(r)

    def smaller(self, point: Point, other: Point) -> Tensor:
        return point.l2 < other.l2


class Linf(Norm):
    order = torch.inf

    def of(self, r: Tensor) -> Tensor:
        return r.flatten(1).abs().amax(1)  # twenty times as quick as torch's own

    def dual(self, w: Tensor) -> Tensor:
        return w.flatten(1).abs().sum(1)

    def direction(self, w: Tensor) -> Tensor:
        return w.sign()

    def heading(self, w: Tensor, r: Tensor, room: Bounds) -> Tensor:
        return w.sign() + 0 * w  # NaN stays NaN

    def projected(self, r: Tensor, radius: Tensor, room: Bounds) -> Tensor:
        return r.clamp_min(-per_image(radius)).clamp_max_(per_image(radius)).clamp_(*room)

    def least_cap(self, sizer: StepSizer, gain: Tensor) -> Tensor:
        return sizer.least_cap(gain)

    def cap_of(self, r: Tensor) -> Tensor:
        return self.of(r)

    def step(self, sizer: StepSizer, gain: Tensor, keep: Tensor, cap: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        cap = cap.minimum(radius)
        # At one level, all that is left to shrink is how many values change. And a resize would blur the signs.
        largest_first = ((cap <= 1) & sizer.space.on_grid) | sizer.resized
        return sizer.step(torch.where(per_image(largest_first), sizer.w, sizer.w.sign()), gain, keep, cap), cap

    def smaller(self, point: Point, other: Point) -> Tensor:
        return (point.linf < other.linf) | ((point.linf == other.linf) & (point.l2 < other.l2))


NORMS: dict[str, Norm] = {"2": L2(), "inf": Linf()}

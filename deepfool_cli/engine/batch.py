"""What is known about the images in flight. Every record is frozen, and its docstring says who makes it.

Pixels are in grey levels, from 0 to 255. Shapes are [N] unless given: N images, K rivals, and C x H x W for the
model's input.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

from torch import Tensor

from .records import Record, pick
from .spaces.canvas import Rendering
from .spaces.source import Source

ENOUGH_STEPS = 8


class Fault(IntEnum):
    NONE = 0
    WRONG_LABEL = 1
    ALREADY_TARGET = 2
    BAD_LOGITS = 3
    BAD_GRADIENT = 4


@dataclass(frozen=True)
class Clean(Record):
    """The unperturbed image. Written once, by `Judge.meet`."""

    sources: list[Source]
    x: Tensor  # [N, C, H, W]: what the model sees of the source
    region: Tensor  # [N, 1, H, W]: 1 where that may change, and else 0; [N, 1, 1, 1] with no mask
    activations: Tensor  # [N, layers, units]: see `Probe`
    resized: Tensor  # the model sees the file through a resize
    has_views: Tensor  # the file must fool it in other ways too; see views.py
    logits: Tensor  # [N, classes]
    top_class: Tensor
    probability: Tensor
    tolerance: Tensor  # the logits by which a class must win, for another machine's float32 to agree


@dataclass(frozen=True)
class Rivals(Record):
    """The classes that may take over, each [N, K]. Written once, by `Judge.meet`."""

    classes: Tensor
    clean_gaps: Tensor


@dataclass(frozen=True)
class Survey(Record):
    """What the gradients have shown of the model around this image. A step may hand back a new one."""

    slopes: Tensor  # [N, K]: the dual norm of each gap's gradient, as last measured or estimated
    hard: Tensor  # the model has proved far from linear


@dataclass(frozen=True)
class Point(Record):
    """A perturbed image. Made by a `Space`, from a step."""

    r: Tensor  # [N, C, H, W]: the perturbation before it is rounded and clipped
    cap: Tensor  # the most that one value may change
    seen: Tensor  # [N, C, H, W]: what the model sees
    renderings: list[Rendering | None]  # the file, where it differs from `seen`
    l2: Tensor  # of the file against the source
    linf: Tensor
    size: Tensor  # whichever of those two is in the run's norm
    writable: Tensor  # it may be the result: the output format can hold it, and its step was not only on the way


@dataclass(frozen=True)
class Verdict(Record):
    """What the float32 logits say of the current point. Made by `Judge`."""

    logits: Tensor  # [N, classes]
    leader: Tensor  # the class that the rivals must beat
    gaps: Tensor  # [N, K]: the logits that each rival lacks
    lead: Tensor  # how far past the boundary the logits are
    fooled: Tensor
    least_tie: Tensor  # the size of the smallest point at which another class has drawn level
    view_lag: Tensor  # the logits by which the weakest view was behind when last checked
    fault: Tensor


@dataclass(frozen=True)
class Best(Record):
    """The smallest point that has fooled the model, or the strongest within a budget. Made by `Judge`."""

    point: Point  # of infinite size until there is one
    top_class: Tensor  # and -1
    probability: Tensor
    lead: Tensor

    @property
    def found(self) -> Tensor:
        return self.top_class >= 0


@dataclass(frozen=True)
class Cost(Record):
    """Counted by the loop."""

    iterations: Tensor
    gradients: Tensor
    searched: Tensor  # the radius that the search now keeps within, if it does


@dataclass(frozen=True)
class Gains(Record):
    """Kept by the loop. It tests the gradients for free: a step promises to close a gap, and the next pass tells."""

    # The step that is waiting for its verdict: its classes, the gap before it, and the sign of its promise, or 0.
    rival: Tensor
    leader: Tensor
    gap: Tensor
    promise: Tensor
    # The steps that have moved their gap at all, and the logits that they gained in the promised direction.
    steps: Tensor
    total: Tensor

    @classmethod
    def none(cls, zero: Tensor) -> Gains:
        return cls(zero.long(), zero.long(), zero, zero, zero, zero)

    @property
    def mislead(self) -> Tensor:
        return (self.steps >= ENOUGH_STEPS) & (self.total <= 0)

    def expecting(self, rival: Tensor, leader: Tensor, logits: Tensor, promised: Tensor) -> Gains:
        gap = pick(logits, leader) - pick(logits, rival)
        return replace(self, rival=rival, leader=leader, gap=gap, promise=promised.nan_to_num(0).sign())

    def after(self, logits: Tensor, tolerance: Tensor) -> Gains:
        gained = (self.gap - pick(logits, self.leader) + pick(logits, self.rival)) * self.promise
        moved = gained.abs() > tolerance
        return replace(self, promise=0 * self.promise, steps=self.steps + moved, total=self.total + gained * moved)


@dataclass(frozen=True)
class Batch(Record):
    clean: Clean
    rivals: Rivals
    survey: Survey
    point: Point
    verdict: Verdict
    best: Best
    cost: Cost
    gains: Gains

    def __len__(self) -> int:
        return len(self.clean.sources)

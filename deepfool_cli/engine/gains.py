"""Testing the gradients for free: each step promises to close a gap, and the next pass shows whether it did."""

from dataclasses import dataclass, replace

from torch import Tensor

from .records import Record, pick

ENOUGH_STEPS = 8


@dataclass(frozen=True)
class Gains(Record):
    """Kept by the loop, for any stage that says which gradient it followed."""

    # The step that is waiting for its verdict: its classes, the gap before it, and the sign of its promise, or 0.
    rival: Tensor
    leader: Tensor
    gap: Tensor
    promise: Tensor
    # The steps that have moved their gap at all, and the logits that they gained in the promised direction.
    steps: Tensor
    total: Tensor

    @classmethod
    def none(cls, zero: Tensor) -> "Gains":
        return cls(zero.long(), zero.long(), zero, zero, zero, zero)

    @property
    def mislead(self) -> Tensor:
        return (self.steps >= ENOUGH_STEPS) & (self.total <= 0)

    def expecting(self, rival: Tensor, leader: Tensor, logits: Tensor, promised: Tensor) -> "Gains":
        gap = pick(logits, leader) - pick(logits, rival)
        return replace(self, rival=rival, leader=leader, gap=gap, promise=promised.nan_to_num(0).sign())

    def after(self, logits: Tensor, tolerance: Tensor) -> "Gains":
        gained = (self.gap - pick(logits, self.leader) + pick(logits, self.rival)) * self.promise
        moved = gained.abs() > tolerance
        return replace(self, promise=0 * self.promise, steps=self.steps + moved, total=self.total + gained * moved)

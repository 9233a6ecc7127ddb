"""The paper's baseline: one step of ε along the sign of the loss's gradient, with the least ε that fools."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch
from ..goal import loss_weights
from ..norms import Linf
from ..records import Record, per_image, where_true
from ..spaces.step_size import NO_CAP
from .stage import Stage, Step

GROWTH = 1.5
FLOAT_TOLERANCE = 1e-3
SATURATING = 1e20  # r is so long that the cap alone sets each value: clip(r, ±ε) = ε sign(w)


def stages(settings: Settings) -> list[Stage[Any]]:
    return [Fgsm(settings)]


@dataclass(frozen=True)
class Bracket(Record):
    """The least ε lies above `too_small`, and at `enough` or below."""

    too_small: Tensor
    enough: Tensor


class Fgsm(Stage[Bracket]):
    """ε is the step's cap. After the one gradient, it is bracketed and bisected with forward passes only."""

    def start(self, batch: Batch) -> Bracket:
        return Bracket(torch.zeros_like(batch.point.cap), torch.full_like(batch.point.cap, torch.inf))

    def done(self, batch: Batch, state: Bracket) -> Tensor:
        state = self._narrowed(batch, state)
        tolerance = 1 if self.space.on_grid else FLOAT_TOLERANCE * state.too_small + 1e-6
        return (state.enough - state.too_small <= tolerance) | (state.too_small >= NO_CAP)

    def step(self, batch: Batch, state: Bracket, probe: Probe) -> tuple[Step, Bracket]:
        state, r = self._narrowed(batch, state), batch.point.r
        epsilon = torch.where(state.enough.isinf(), state.too_small * GROWTH, (state.too_small + state.enough) / 2)
        if rows := where_true(batch.cost.gradients == 0):
            w = probe[rows].gradient(loss_weights(batch, probe.logits, self.settings)[rows])
            r = r.clone()
            r[rows] = w / per_image(Linf().of(w)) * SATURATING
            linear_guess = (batch.verdict.gaps.amin(1) + batch.clean.tolerance)[rows] / Linf().dual(w)
            epsilon[rows] = linear_guess / GROWTH
        return Step(r, self.space.usable(epsilon).clamp_max(NO_CAP)), state

    def _narrowed(self, batch: Batch, state: Bracket) -> Bracket:
        """With the verdict on the ε that was last tried."""
        epsilon, fooled = batch.point.cap, batch.verdict.fooled
        narrowed = Bracket(torch.where(fooled, state.too_small, epsilon), torch.where(fooled, epsilon, state.enough))
        return narrowed.where(batch.cost.gradients > 0, state)

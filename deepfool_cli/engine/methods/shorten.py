"""A search along the best perturbation for the place where it crosses the boundary, with forward passes only."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch
from ..records import Record, per_image
from .stage import Stage, Step, is_far

ROUGH, LANDING = 0.03, 0.003  # precisions: before a descent, and after one
MOST_PASSES = 12
HELD_BACK = 0.9  # the secant's step is cut to this share, so that it tends to land on the fooling side
LONGEST_STEP = 0.75  # of the bracket
MISJUDGED = 0.8  # a perturbation that must be cut below this share did not come from a linear model


@dataclass(frozen=True)
class End(Record):
    """One end of the bracket."""

    scale: Tensor  # of the perturbation that the search began with
    size: Tensor
    lead: Tensor  # logits past the boundary


@dataclass(frozen=True)
class Search(Record):
    r: Tensor
    cap: Tensor
    short: End  # does not fool the model
    long: End  # does
    scale: Tensor  # the one being tried
    passes: Tensor


class Shorten(Stage[Search]):
    """For the images that `applies` to, until less than the share `precision` of the size is left to gain."""

    def __init__(self, settings: Settings, precision: float, applies: Callable[[Batch], Tensor]) -> None:
        super().__init__(settings)
        self._precision, self._applies = precision, applies

    def start(self, batch: Batch) -> Search:
        best, zero = batch.best, torch.zeros_like(batch.point.cap)
        short = End(zero, zero, -batch.rivals.clean_gaps.amin(1))
        long = End(zero + 1, self.space.progress(best.point), best.lead)
        return Search(best.point.r, best.point.cap, short, long, zero + 1, zero.long())

    def done(self, batch: Batch, state: Search) -> Tensor:
        short, long = self._bracket(batch, state)
        to_gain = (1 - short.size / long.size) * _share_past(short, long, batch.clean.tolerance)
        finished = (to_gain <= self._precision) | (state.passes >= MOST_PASSES)
        return torch.where(state.passes == 0, ~(batch.best.found & self._applies(batch)), finished)

    def step(self, batch: Batch, state: Search, probe: Probe) -> tuple[Step, Search]:
        short, long = self._bracket(batch, state)
        back = (HELD_BACK * _share_past(short, long, batch.clean.tolerance)).clamp_max(LONGEST_STEP)
        scale = torch.lerp(long.scale, short.scale, back)
        r = state.r * per_image(scale)
        cap = self.norm.cap_of(r.abs().minimum(per_image(state.cap * scale)))
        step = Step(r, cap, replace(batch.survey, hard=batch.survey.hard | is_far(state.r) | (scale < MISJUDGED)))
        return step, replace(state, short=short, long=long, scale=scale, passes=state.passes + 1)

    def _bracket(self, batch: Batch, state: Search) -> tuple[End, End]:
        tried = End(state.scale, self.space.progress(batch.point), batch.verdict.lead)
        begun, fooled = state.passes > 0, batch.verdict.fooled
        return tried.where(begun & ~fooled, state.short), tried.where(begun & fooled, state.long)


def _share_past(short: End, long: End, tolerance: Tensor) -> Tensor:
    """How much of the bracket lies past the boundary, if the logits are linear between its ends."""
    return ((long.lead - tolerance) / (long.lead - short.lead)).nan_to_num(0).clamp(0, 1)

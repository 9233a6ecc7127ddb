"""The strongest result at a radius, for `attack --radius`.

Its descent goes on after the model is fooled: to make the model sure, and then to fool it in warped views of the
picture, which is what carries over to other models. An image that outlasts it starts again, as in `evaluate`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...network.probe import Probe
from ...settings import SAME_RADIUS, Settings
from .. import distortions
from ..batch import Batch
from ..goal import BUDGET_GRADIENTS, SURE, loss_weights
from ..norms import L2
from ..records import Record, where_true
from ..spaces.budget import budget_space, safely_within
from ..spaces.space import Map, Space
from .at_radius import AtRadius
from .descent import Descending
from .gradient import gradient_of, gradient_through, widths
from .stage import Stage, Step

VIEWS = 2  # in a step that takes distorted ones
STRIDE = 0.6  # the first, in radii
PLAIN_LOOK_AHEAD, LOOK_AHEAD = 0.3, 0.6  # see gradient.widths
MOMENTUM = 0.8
JUDGED_GRADIENTS = 6  # the last ones, after each step of which the judge looks at its other views


def stages(settings: Settings, radius: float, least_change: list[Stage[Any]], run_each: Map) -> list[Stage[Any]]:
    space = budget_space(settings, radius)
    found = [Strongest(settings, space, radius, run_each), *least_change]
    if settings.target is not None or settings.margin or settings.survive:  # `AtRadius` knows only the plain boundary
        return found
    return [*found, AtRadius(settings, space, [radius * (1 + 2 * SAME_RADIUS)])]


@dataclass(frozen=True)
class Momentum(Record):
    w: Tensor


class Strongest(Descending[Momentum]):
    iterates = False

    def __init__(self, settings: Settings, space: Space, radius: float, run_each: Map) -> None:
        super().__init__(settings, space)
        self._radius, self._run_each = radius, run_each

    def start(self, batch: Batch) -> Momentum:
        return Momentum(torch.zeros_like(batch.point.r))

    def done(self, batch: Batch, state: Momentum) -> Tensor:
        """Only back at the clean image. One that is fooled has been retired by then."""
        return (batch.cost.gradients >= BUDGET_GRADIENTS) & ~batch.point.r.flatten(1).any(1)

    def step(self, batch: Batch, state: Momentum, probe: Probe) -> tuple[Step, Momentum]:
        left, w = BUDGET_GRADIENTS - batch.cost.gradients, torch.zeros_like(state.w)
        sure = batch.verdict.lead >= SURE
        for warps in (False, True):
            if rows := where_true((sure == warps) & (left > 0)):
                w[rows] = MOMENTUM * state.w[rows] + L2().direction(self._gradient(batch[rows], probe[rows], warps))
        progress = 1 - left / BUDGET_GRADIENTS
        radius = safely_within(torch.full_like(progress, self._radius, dtype=torch.float64)) * (left > 0)
        r = self.descended(batch.clean, batch.point.r, w, radius, torch.full_like(radius, STRIDE), progress)
        return Step(r, radius, may_be_last=(left <= JUDGED_GRADIENTS) | ~batch.best.found), Momentum(w)

    def _gradient(self, batch: Batch, probe: Probe, warps: bool) -> Tensor:
        service = self.settings.service
        if not warps and not service.names:
            tau = widths(batch.clean, probe, torch.full_like(batch.point.cap, PLAIN_LOOK_AHEAD))
            return gradient_of(probe, loss_weights(batch, probe.logits, self.settings), tau)
        found = []
        for number in range(VIEWS):
            steps = [distortions.upload(batch, probe, service, not number, self._run_each)] if service.names else []
            steps += [distortions.warp(batch, probe)] if warps else []
            found.append(L2().direction(gradient_through(steps, batch, probe, self.settings, LOOK_AHEAD)[0]))
        return torch.stack(found).nanmean(0)

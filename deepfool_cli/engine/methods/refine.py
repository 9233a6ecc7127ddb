"""Shrinking a perturbation that already fools the model.

At the least perturbation, r is parallel to the boundary's normal. Each step of a descent is

    r ← clip((1 − α) r + t w)

where w is the newest gradient and t takes the point back to the boundary, so r becomes a running average of
normals. A descent starts hot, with a large α and a widely smoothed w, and cools as its progress slows. Then the
next plausible rival gets a descent. The judge keeps the smallest point that fooled the model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch
from ..records import Rows, pick
from ..step_size import StepSizer
from .gradient import gap_gradient, widths
from .shorten import LANDING, Shorten
from .stage import Stage, Step

# Each from cold to hot. In between, they change geometrically.
FORGET_RATE = (0.08, 0.6)  # α
LOOK_AHEAD = (0.05, 1.5)  # see gradient.widths
PROGRESS = 0.01  # a step that shrinks r by this share ...
COOLING, STALL_COOLING = 0.1, 0.25  # ... cools by the first amount rather than the second, at a pace of 1
SETTLING_STEPS, HOPELESS = 4, 1.1  # after these steps, a descent this far above the best size is dropped
REVISIT = 1.3  # each descent that a rival has had multiplies its estimated distance by this
RADIUS = 1.5  # the trust region, as a multiple of the best r
# Under L∞, a bound with no room would have to turn every sign. So it follows the least one slowly, from above.
CAP_RATE, CAP_ROOM = 0.2, 1.01


class Effort(NamedTuple):
    """For each image."""

    gradients: Tensor
    pace: Tensor  # of the cooling
    reach: Tensor  # rivals are tried up to this many times the nearest one's estimated distance


def stages(settings: Settings) -> list[Stage[Any]]:
    """For `--refine`. A larger budget cools more slowly and tries more rivals, up to what 100 gradients allow."""
    scale = min(settings.refine, 100)

    def effort(batch: Batch) -> Effort:
        pace = torch.full_like(batch.point.cap, 0.4 * min(1, 20 / scale) ** 0.5)
        # On a near-linear image the estimates are good, and fewer rivals are plausible.
        reach = 1.1 + scale / torch.where(batch.survey.hard, 75, 200)
        return Effort(settings.refine * batch.best.found, pace, reach)

    return [Refine(settings, effort), Shorten(settings, LANDING, lambda batch: batch.best.found)] if scale else []


@dataclass(frozen=True)
class Descent(Rows):
    rival: Tensor  # a column of `Rivals`
    steps: Tensor
    heat: Tensor  # from 1 down to 0
    overshoot_logits: Tensor  # how far past the boundary the last step aimed
    least_size: Tensor

    @classmethod
    def towards(cls, rival: Tensor) -> "Descent":
        zero = torch.zeros_like(rival, dtype=torch.float32)
        return cls(rival, zero.long(), zero + 1, zero, zero + torch.inf)


@dataclass(frozen=True)
class Refinement(Rows):
    descent: Descent
    visits: Tensor  # [N, K]: the descents that each rival has had
    last_gradient: Tensor  # the image's count of gradients at which its budget is spent
    pace: Tensor
    reach: Tensor


class Refine(Stage[Refinement]):
    iterates = False

    def __init__(self, settings: Settings, effort: Callable[[Batch], Effort]) -> None:
        super().__init__(settings)
        self._effort = effort

    def start(self, batch: Batch) -> Refinement:
        gaps, (gradients, pace, reach) = batch.verdict.gaps, self._effort(batch)
        descent = Descent.towards(gaps.argmin(1))
        return Refinement(descent, one_hot(descent.rival, gaps.shape[1]), batch.cost.gradients + gradients, pace, reach)

    def done(self, batch: Batch, state: Refinement) -> Tensor:
        if (spent := batch.cost.gradients >= state.last_gradient).all():
            return spent
        return spent | (self._review(batch, state)[1] & self._prospects(batch, state).amin(1).isinf())

    def step(self, batch: Batch, state: Refinement, probe: Probe) -> tuple[Step, Refinement]:
        gaps = batch.verdict.gaps
        descent, over = self._review(batch, state)
        # Whichever rival has won is the nearest in this direction.
        descent = replace(descent, rival=torch.where(batch.verdict.fooled, gaps.argmin(1), descent.rival))
        descent = Descent.towards(self._prospects(batch, state).argmin(1)).where(over, descent)
        visits = state.visits + one_hot(descent.rival, gaps.shape[1]) * over[:, None]
        heat = descent.heat.minimum((state.last_gradient - batch.cost.gradients - 1) * STALL_COOLING)  # end cold
        alpha = torch.where(over, 1, _at(heat, *FORGET_RATE))

        tau = widths(batch.clean, probe, _at(heat, *LOOK_AHEAD))
        rival = pick(batch.rivals.classes, descent.rival)
        w = gap_gradient(probe, rival, batch.verdict.leader, tau)
        gap = pick(gaps, descent.rival) + 1.5 * batch.clean.tolerance
        # A gradient's length can be wrong, so the step towards the boundary is at most α ‖r‖.
        limit = alpha * self.norm.of(batch.point.seen - batch.clean.x) * self.norm.dual(w)
        # The boundary curves away, so aim beyond it by as much as the last step fell short.
        overshoot = (gap + descent.overshoot_logits).clamp_min(0).minimum(limit / 2) * (descent.steps > 0)
        gain = (gap + overshoot).clamp(-limit, torch.where(over, torch.inf, limit))

        sizer = StepSizer(batch, w, self.settings.on_grid)
        least = self.norm.least_cap(sizer, gain)
        cap = torch.lerp(batch.point.cap, least, torch.where(over, 1, alpha * CAP_RATE)).maximum(least * CAP_ROOM)
        if self.settings.on_grid:  # only a whole level less than the best is a gain
            lower = self.norm.cap_of(batch.best.point.seen - batch.clean.x) - 1
            cap = torch.where(least <= lower, cap.minimum(lower), cap)
        r, cap = self.norm.step(sizer, gain, 1 - alpha, cap, RADIUS * self.norm.of(batch.best.point.r))
        descent = replace(descent, steps=descent.steps + 1, heat=heat, overshoot_logits=overshoot)
        return Step(r, cap, slope=(rival, w)), replace(state, descent=descent, visits=visits)

    def _review(self, batch: Batch, state: Refinement) -> tuple[Descent, Tensor]:
        """The descent, cooled by how its last step went, and whether it is over."""
        descent, on_grid = state.descent, self.settings.on_grid
        clean_gap, gap = pick(batch.rivals.clean_gaps, descent.rival), pick(batch.verdict.gaps, descent.rival)
        # The size that this direction would have on the boundary itself.
        size = self.norm.size(batch.point, on_grid) * (clean_gap / (clean_gap - gap).clamp_min(1e-30)).clamp(0.5, 4)
        progressing = size < descent.least_size * (1 - PROGRESS * state.pace)
        heat = descent.heat - torch.where(progressing, COOLING, STALL_COOLING) * state.pace * (descent.steps > 0)
        least = size.minimum(descent.least_size)
        hopeless = (descent.steps >= SETTLING_STEPS) & (least > HOPELESS * self.norm.size(batch.best.point, on_grid))
        return replace(descent, heat=heat, least_size=least), hopeless | (heat < 0)

    def _prospects(self, batch: Batch, state: Refinement) -> Tensor:
        """Each rival's estimated distance, or infinity where it is too far to be worth a descent."""
        distances = (batch.rivals.clean_gaps + batch.clean.tolerance[:, None]) / batch.survey.slopes
        limit = distances.amin(1, keepdim=True) * state.reach[:, None]
        distances = distances * REVISIT**state.visits
        return distances.masked_fill(~(distances <= limit), torch.inf)


def _at(heat: Tensor, cold: float, hot: float) -> Tensor:
    return cold * (hot / cold) ** heat

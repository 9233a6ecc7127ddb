"""Shrinking a perturbation that already fools the model.

At the least perturbation, r is parallel to the boundary's normal. Each step of a descent is

    r ← clip((1 − α) r + t w)

where w is the newest gradient and t takes the point back to the boundary, so r becomes a running average of
normals. A descent starts hot, with a large α and a widely smoothed w, and cools as its progress slows. Then the
next plausible rival gets a descent. The judge keeps the smallest point that fooled the model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch
from ..records import Record, pick
from ..spaces.step_size import StepSizer
from .gradient import between, gap_gradient, widths
from .shorten import LANDING, Shorten
from .stage import Stage, Step

# Each from cold to hot. In between, they change geometrically.
FORGET_RATE = (0.08, 0.6)  # α
LOOK_AHEAD = (0.05, 1.5)  # see gradient.widths
PROGRESS = 0.01  # a step that shrinks r by this share ...
COOLING, STALL_COOLING = 0.1, 0.25  # ... cools by the first amount rather than the second, at a cooling_rate of 1
SETTLING_STEPS, HOPELESS = 4, 1.1  # after these steps, a descent this far above the best size is dropped
REVISIT = 1.3  # each descent that a rival has had multiplies its estimated distance by this
RADIUS = 1.5  # the trust region, as a multiple of the best r
# Under L∞, a bound with no room would have to turn every sign. So it follows the least one slowly, from above.
CAP_RATE, CAP_ROOM = 0.2, 1.01


@dataclass(frozen=True)
class Effort(Record):
    gradients: Tensor
    cooling_rate: Tensor
    rival_range: Tensor  # rivals are tried up to this many times the nearest one's estimated distance


def stages(settings: Settings) -> list[Stage[Any]]:
    """For `--refine`. A larger budget cools more slowly and tries more rivals, up to what 100 gradients allow."""
    scale = min(settings.refine, 100)

    def effort(batch: Batch) -> Effort:
        cooling_rate = torch.full_like(batch.point.cap, 0.4 * min(1, 20 / scale) ** 0.5)
        # On a near-linear image the estimates are good, and fewer rivals are plausible.
        rival_range = 1.1 + scale / torch.where(batch.survey.hard, 75, 200)
        return Effort(settings.refine * batch.best.found, cooling_rate, rival_range)

    return [Refine(settings, effort), Shorten(settings, LANDING, lambda batch: batch.best.found)] if scale else []


@dataclass(frozen=True)
class Descent(Record):
    rival: Tensor  # a column of `Rivals`
    steps: Tensor
    temperature: Tensor  # from 1 down to 0
    overshoot_logits: Tensor  # how far past the boundary the last step aimed
    least_size: Tensor

    @classmethod
    def towards(cls, rival: Tensor) -> Descent:
        zero = torch.zeros_like(rival, dtype=torch.float32)
        return cls(rival, zero.long(), zero + 1, zero, zero + torch.inf)


@dataclass(frozen=True)
class Refinement(Record):
    descent: Descent
    visits: Tensor  # [N, K]: the descents that each rival has had
    last_gradient: Tensor  # the image's count of gradients at which its budget is spent
    effort: Effort


class Refine(Stage[Refinement]):
    iterates = False

    def __init__(self, settings: Settings, effort: Callable[[Batch], Effort]) -> None:
        super().__init__(settings)
        self._effort = effort

    def start(self, batch: Batch) -> Refinement:
        gaps, effort = batch.verdict.gaps, self._effort(batch)
        descent = Descent.towards(gaps.argmin(1))
        visits = one_hot(descent.rival, gaps.shape[1])
        return Refinement(descent, visits, batch.cost.gradients + effort.gradients, effort)

    def done(self, batch: Batch, state: Refinement) -> Tensor:
        if (spent := batch.cost.gradients >= state.last_gradient).all():
            return spent
        return spent | (self._review(batch, state)[1] & self._rival_distances(batch, state).amin(1).isinf())

    def step(self, batch: Batch, state: Refinement, probe: Probe) -> tuple[Step, Refinement]:
        gaps = batch.verdict.gaps
        descent, over = self._review(batch, state)
        # Whichever rival has won is the nearest in this direction.
        descent = replace(descent, rival=torch.where(batch.verdict.fooled, gaps.argmin(1), descent.rival))
        descent = Descent.towards(self._rival_distances(batch, state).argmin(1)).where(over, descent)
        visits = state.visits + one_hot(descent.rival, gaps.shape[1]) * over[:, None]
        steps_left = state.last_gradient - batch.cost.gradients - 1
        temperature = descent.temperature.minimum(steps_left * STALL_COOLING)  # so that it ends cold
        alpha = torch.where(over, 1, between(*FORGET_RATE, temperature))

        tau = widths(batch.clean, probe, between(*LOOK_AHEAD, temperature))
        rival = pick(batch.rivals.classes, descent.rival)
        w = gap_gradient(probe, rival, batch.verdict.leader, tau)
        gap = pick(gaps, descent.rival) + 1.5 * batch.clean.tolerance
        # A gradient's length can be wrong, so the step towards the boundary is at most α ‖r‖.
        limit = alpha * self.norm.of(batch.point.seen - batch.clean.x) * self.norm.dual(w)
        # The boundary curves away, so aim beyond it by as much as the last step fell short.
        overshoot = (gap + descent.overshoot_logits).clamp_min(0).minimum(limit / 2) * (descent.steps > 0)
        gain = (gap + overshoot).clamp(-limit, torch.where(over, torch.inf, limit))

        sizer = StepSizer(batch, w, self.space)
        least = self.norm.least_cap(sizer, gain)
        cap = torch.lerp(batch.point.cap, least, torch.where(over, 1, alpha * CAP_RATE)).maximum(least * CAP_ROOM)
        if self.space.on_grid:  # only a whole level less than the best is a gain
            lower = self.norm.cap_of(batch.best.point.seen - batch.clean.x) - 1
            cap = torch.where(least <= lower, cap.minimum(lower), cap)
        r, cap = self.norm.step(sizer, gain, 1 - alpha, cap, RADIUS * self.norm.of(batch.best.point.r))
        descent = replace(descent, steps=descent.steps + 1, temperature=temperature, overshoot_logits=overshoot)
        return Step(r, cap, slope=(rival, w)), replace(state, descent=descent, visits=visits)

    def _review(self, batch: Batch, state: Refinement) -> tuple[Descent, Tensor]:
        """The descent, cooled by how its last step went, and whether it is over."""
        descent = state.descent
        clean_gap = pick(batch.rivals.clean_gaps, descent.rival)
        gap = pick(batch.verdict.gaps, descent.rival)
        # The size that this direction would have on the boundary itself.
        size = self.space.progress(batch.point) * (clean_gap / (clean_gap - gap).clamp_min(1e-30)).clamp(0.5, 4)
        progressing = size < descent.least_size * (1 - PROGRESS * state.effort.cooling_rate)
        cooling = torch.where(progressing, COOLING, STALL_COOLING) * state.effort.cooling_rate
        temperature = descent.temperature - cooling * (descent.steps > 0)
        least = size.minimum(descent.least_size)
        hopeless = (descent.steps >= SETTLING_STEPS) & (least > HOPELESS * self.space.progress(batch.best.point))
        return replace(descent, temperature=temperature, least_size=least), hopeless | (temperature < 0)

    def _rival_distances(self, batch: Batch, state: Refinement) -> Tensor:
        """Each rival's estimated distance, or infinity where it is too far to be worth a descent."""
        distances = (batch.rivals.clean_gaps + batch.clean.tolerance[:, None]) / batch.survey.slopes
        limit = distances.amin(1, keepdim=True) * state.effort.rival_range[:, None]
        distances = distances * REVISIT**state.visits
        return distances.masked_fill(~(distances <= limit), torch.inf)

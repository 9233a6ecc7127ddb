"""Shrinking a perturbation that already fools the model.

The least perturbation is parallel to the boundary's normal. Each step lets a share of r fade and goes back to
the boundary along the newest gradient, so r becomes a running average of normals. The share falls as progress
slows. When it is spent, the next plausible rival gets a descent. The loop keeps the smallest point that fooled.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...classifier.network import Probe
from ..batch import Batch
from ..rows import Rows, pick
from ..step_size import StepSizer
from .stage import Stage, Step

FIRST_FADE = 0.75
FADE_PER_STEP_LEFT = 0.08  # a large fade takes several steps to recover from
LAST_FADE_ON_GRID = 0.25  # smaller fades barely change the rounded image
LAST_FADE_IN_FLOATS = 0.05
LANDING_ROOM = 8  # a descent that has not yet ended on the fooling side may go this much lower
# For a budget of 20 gradients. A larger one slows the pace in proportion.
PROGRESS = 0.005  # the share by which a step must shrink r ...
DECAY, STALL_DECAY = 0.77, 0.4  # ... for the fade to fall by the first factor rather than the second
REACH, REACH_PER_GRADIENT = 1.05, 1 / 75  # rivals are tried up to this many times the nearest one's distance
SETTLING_STEPS = 3  # before these, a descent's size says little
HOPELESS = 1.05  # a settled descent this far above the best is dropped
CAP_ROOM = 1.01  # under L∞, a bound with no room would have to turn every sign


@dataclass(frozen=True)
class Descent(Rows):
    rival: Tensor
    tried: Tensor
    steps: Tensor
    descent_steps: Tensor
    forget_rate: Tensor
    overshoot_logits: Tensor
    gain: Tensor
    least_size: Tensor


class Refine(Stage[Descent]):
    iterates = False

    def start(self, batch: Batch) -> Descent:
        gaps, count = batch.verdict.gaps, torch.zeros_like(batch.cost.gradients)
        return Descent(gaps.argmin(1), torch.zeros_like(gaps).bool(), count, count, *gaps.new_zeros(4, len(batch)))

    def done(self, batch: Batch, state: Descent) -> Tensor:
        out_of_ideas = self._review(batch, state)[2] & self._prospects(batch, state).amin(1).isinf()
        return ~batch.best.found | (state.steps >= self.settings.refine) | out_of_ideas

    def step(self, batch: Batch, state: Descent, probe: Probe) -> tuple[Step, Descent]:
        low, fade, over = self._review(batch, state)
        entering = state.steps == 0
        starting = entering | over
        rival = torch.where(over, self._prospects(batch, state).argmin(1), state.rival)
        tried = state.tried | one_hot(rival, state.tried.shape[1]).bool()
        descent_steps = torch.where(starting, 0, state.descent_steps) + 1
        affordable = FADE_PER_STEP_LEFT * (self.settings.refine - state.steps)
        fade = torch.where(over, 1, torch.where(entering, FIRST_FADE, fade).minimum(affordable))

        w = probe.gap_gradient(pick(batch.rivals.classes, rival), batch.verdict.leader)
        gap = pick(batch.verdict.gaps, rival) + 1.5 * batch.clean.tolerance
        # The boundary curves away, so aim beyond it by as much as the last step fell short.
        shortfall = (gap + state.overshoot_logits).clamp_min(0) * fade / state.forget_rate
        landing = (descent_steps > SETTLING_STEPS) | (~starting & (fade == affordable))
        overshoot = torch.where(landing, shortfall, 0)
        gain = gap + overshoot

        sizer = StepSizer(batch, w, self.settings.on_grid)
        cap = self.norm.cap(sizer, gain)
        cap = torch.lerp(batch.point.cap, cap, fade).maximum(cap * CAP_ROOM)
        low = torch.where(starting, torch.inf, low)
        state = Descent(rival, tried, state.steps + 1, descent_steps, fade, overshoot, sizer.gain_so_far + gain, low)
        return Step(sizer.step(gain, 1 - fade, cap), cap), state

    def _review(self, batch: Batch, state: Descent) -> tuple[Tensor, Tensor, Tensor]:
        """The descent's lowest size so far, its next fade, and whether it is over."""
        # The size that this direction would have on the boundary itself.
        stretch = 1 + pick(batch.verdict.gaps, state.rival) / state.gain.abs().maximum(batch.clean.tolerance)
        size = self.norm.size(batch.point, self.settings.on_grid) * stretch.clamp_min(0.5)
        best = self.norm.size(batch.best.point, self.settings.on_grid)
        low = size.minimum(state.least_size)

        pace = min(1, 20 / self.settings.refine)
        progressing = size < state.least_size * (1 - PROGRESS * pace)
        fade = (state.forget_rate * torch.where(progressing, DECAY, STALL_DECAY) ** pace).clamp_max(FIRST_FADE)
        hopeless = (state.descent_steps >= SETTLING_STEPS) & (low > HOPELESS * best)
        landed = best <= low * 1.005
        last_fade = LAST_FADE_ON_GRID if self.settings.on_grid else LAST_FADE_IN_FLOATS
        spent = fade < torch.where(landed, last_fade, last_fade / LANDING_ROOM)
        return low, fade, (state.steps > 0) & (hopeless | spent)

    def _prospects(self, batch: Batch, state: Descent) -> Tensor:
        """Each untried rival's estimated distance, or infinity where it is too far to be worth a descent."""
        distances = (batch.rivals.clean_gaps + batch.clean.tolerance[:, None]) / batch.rivals.slopes
        limit = distances.amin(1, keepdim=True) * (REACH + REACH_PER_GRADIENT * self.settings.refine)
        return distances.masked_fill(state.tried | (distances > limit), torch.inf)

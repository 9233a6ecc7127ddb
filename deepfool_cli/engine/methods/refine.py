"""Shrinking a perturbation that already fools the model.

The least perturbation is parallel to the boundary's normal. Each step lets a share of r fade and goes back to
the boundary along the newest gradient, so r becomes a running average of normals. The share falls as progress
slows. When it is spent, the next plausible rival gets a descent. The loop keeps the smallest point that fooled.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...classifier.network import Probe
from ..batch import Batch, pick
from ..step_size import LinearModel
from .boundary import check_gradient, gap_gradient
from .stage import Stage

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


class Refine(Stage):
    def finished(self, batch: Batch) -> Tensor:
        out_of_ideas = self._review(batch)[2] & self._prospects(batch).amin(1).isinf()
        return (batch.best_class < 0) | (batch.stage_steps >= self.settings.refine) | out_of_ideas

    def step(self, batch: Batch, probe: Probe) -> None:
        low, fade, over = self._review(batch)
        entering = batch.stage_steps == 0
        starting = entering | over
        batch.rival = torch.where(over, self._prospects(batch).argmin(1), batch.rival)
        batch.rival = torch.where(entering, batch.gaps.argmin(1), batch.rival)
        batch.tried = batch.tried | one_hot(batch.rival, batch.tried.shape[1]).bool()
        batch.low = torch.where(starting, torch.inf, low)
        batch.descent_steps = torch.where(starting, 0, batch.descent_steps) + 1
        affordable = FADE_PER_STEP_LEFT * (self.settings.refine - batch.stage_steps)
        fade = torch.where(over, 1, torch.where(entering, FIRST_FADE, fade).minimum(affordable))

        w = gap_gradient(batch, probe, torch.arange(len(batch), device=fade.device), batch.rival)
        check_gradient(batch, w)
        gap = pick(batch.gaps, batch.rival) + 1.5 * batch.margin
        # The boundary curves away, so aim beyond it by as much as the last step fell short.
        shortfall = (gap + batch.push).clamp_min(0) * fade / batch.fade
        landing = (batch.descent_steps > SETTLING_STEPS) | (~starting & (fade == affordable))
        batch.push = torch.where(landing, shortfall, 0)
        wanted = gap + batch.push

        model = LinearModel(batch, w, self.settings)
        if self.settings.norm == "inf":
            cap = model.least_cap(wanted)
            batch.cap = torch.lerp(batch.cap, cap, fade).maximum(cap * CAP_ROOM)
        batch.r = model.advance(wanted, keep=1 - fade)
        batch.gain, batch.fade = model.gain_now + wanted, fade

    def _review(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The descent's lowest size so far, its next fade, and whether it is over."""
        # The size that this direction would have on the boundary itself.
        stretch = 1 + pick(batch.gaps, batch.rival) / batch.gain.abs().maximum(batch.margin)
        size = self._size(batch, batch.l2, batch.linf) * stretch.clamp_min(0.5)
        best = self._size(batch, batch.best_l2, batch.best_linf)
        low = size.minimum(batch.low)

        pace = min(1, 20 / self.settings.refine)
        progressing = size < batch.low * (1 - PROGRESS * pace)
        fade = (batch.fade * torch.where(progressing, DECAY, STALL_DECAY) ** pace).clamp_max(FIRST_FADE)
        hopeless = (batch.descent_steps >= SETTLING_STEPS) & (low > HOPELESS * best)
        landed = best <= low * 1.005
        last_fade = LAST_FADE_ON_GRID if self.settings.on_grid else LAST_FADE_IN_FLOATS
        spent = fade < torch.where(landed, last_fade, last_fade / LANDING_ROOM)
        return low, fade, (batch.stage_steps > 0) & (hopeless | spent)

    def _prospects(self, batch: Batch) -> Tensor:
        """Each untried rival's estimated distance, or infinity where it is too far to be worth a descent."""
        distances = (batch.clean_gaps + batch.margin[:, None]) / batch.slopes
        limit = distances.amin(1, keepdim=True) * (REACH + REACH_PER_GRADIENT * self.settings.refine)
        return distances.masked_fill(batch.tried | (distances > limit), torch.inf)

    def _size(self, batch: Batch, l2: Tensor, linf: Tensor) -> Tensor:
        if self.settings.norm == "2":
            return l2
        # On the grid L∞ moves in whole levels, and changing fewer values is the progress in between.
        return linf + l2 / batch.x[0].numel() ** 0.5 if self.settings.on_grid else linf

"""Shrinking a perturbation that already fools the model.

The least perturbation is parallel to the boundary's normal. Each step lets part of r fade and goes back to
the boundary along the newest gradient, so r becomes a running average of normals. When this descent stops
paying, the next plausible rival gets one. The loop keeps the smallest point that fooled.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..classifier.network import Probe
from .batch import Batch, pick
from .boundary import check_gradient, gap_gradient
from .grid import LinearModel
from .stage import Stage

LEAST_FADE = 0.05
SETTLING_STEPS = 3  # before these, a descent's size says little
HOPELESS = 1.05  # a settled descent this far above the best is dropped
LANDING_STEPS = 4  # how much longer a stalled descent may try to end on the fooling side
CAP_ROOM = 1.01  # under L∞, a bound with no room would have to turn every sign


class Refine(Stage):
    def finished(self, batch: Batch) -> Tensor:
        out_of_ideas = self._review(batch)[2] & self._prospects(batch).amin(1).isinf()
        return (batch.best_class < 0) | (batch.stage_steps >= self.settings.refine) | out_of_ideas

    def step(self, batch: Batch, probe: Probe) -> None:
        entering = batch.stage_steps == 0
        batch.low, batch.idle_steps, over = self._review(batch)
        # r itself was built from about two steps' worth of gradients.
        steps = torch.where(entering, 2, torch.where(over, 0, batch.descent_steps))
        batch.rival = torch.where(over, self._prospects(batch).argmin(1), batch.rival)
        batch.rival = torch.where(entering, batch.gaps.argmin(1), batch.rival)
        batch.tried = batch.tried | one_hot(batch.rival, batch.tried.shape[1]).bool()
        batch.low = torch.where(entering | over, torch.inf, batch.low)
        batch.descent_steps = steps + 1

        w = gap_gradient(batch, probe, torch.arange(len(batch), device=steps.device), batch.rival)
        check_gradient(batch, w)
        gap = pick(batch.gaps, batch.rival) + 1.5 * batch.margin
        # The boundary curves away, so aim beyond it by as much as the last step fell short.
        batch.push = torch.where(steps >= SETTLING_STEPS, (gap + batch.push).clamp_min(0), 0)
        memory = 2 + self.settings.refine / 50
        fade = (memory / (steps + memory)).clamp_min(LEAST_FADE)

        model = LinearModel(batch, w, self.settings)
        wanted = gap + batch.push
        if self.settings.norm == "inf":
            cap = model.least_cap(wanted)
            batch.cap = torch.lerp(batch.cap, cap, fade).maximum(cap * CAP_ROOM)
        batch.r = model.advance(wanted, keep=1 - fade)
        batch.gain = model.gain_now + wanted

    def _review(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The descent's lowest size so far, its steps without progress, and whether it is over."""
        budget = self.settings.refine
        # The size that this direction would have on the boundary itself.
        stretch = 1 + pick(batch.gaps, batch.rival) / batch.gain.abs().maximum(batch.margin)
        size = self._size(batch, batch.l2, batch.linf) * stretch.clamp_min(0.5)
        best = self._size(batch, batch.best_l2, batch.best_linf)
        low = size.minimum(batch.low)
        idle = torch.where(size < batch.low * (1 - 0.06 / budget), 0, batch.idle_steps + 1)

        patience = 1 + budget // 15
        hopeless = (batch.descent_steps >= SETTLING_STEPS) & (low > HOPELESS * best)
        landed = best <= low * 1.005
        stalled = idle >= torch.where(landed, patience, patience + LANDING_STEPS)
        return low, idle, (batch.stage_steps > 0) & (hopeless | stalled)

    def _prospects(self, batch: Batch) -> Tensor:
        """Each untried rival's estimated distance, or infinity where it is too far to be worth a descent."""
        distances = (batch.clean_gaps + batch.margin[:, None]) / batch.slopes
        limit = distances.amin(1, keepdim=True) * (1.2 + self.settings.refine / 75)
        return distances.masked_fill(batch.tried | (distances > limit), torch.inf)

    def _size(self, batch: Batch, l2: Tensor, linf: Tensor) -> Tensor:
        if self.settings.norm == "2":
            return l2
        # On the grid L∞ moves in whole levels, and changing fewer values is the progress in between.
        return linf + l2 / batch.x[0].numel() ** 0.5 if self.settings.on_grid else linf

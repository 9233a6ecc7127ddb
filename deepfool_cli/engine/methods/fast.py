"""The default method: reach the boundary in few gradients, and go on only where the model proves far from linear."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch, Survey
from ..norms import L2, Norm
from ..records import Record, pick
from ..spaces.step_size import StepSizer
from .boundary import nearest_boundary
from .gradient import widths
from .refine import Effort, Refine
from .shorten import LANDING, ROUGH, Shorten
from .stage import Stage, Step, is_far

RIVAL_SLACK = 1.1  # on the first step, rivals estimated within 10% of the nearest get a true gradient
# The share of r that each early step keeps. The first gradient is the noisiest guide, so it is let fade.
KEEP = (1.0, 0.7, 0.85, 1.0)
CURVATURE = 0.15  # later steps gain about this much less than their gradient promises
STALLED = 0.6  # a step that leaves this share of the gap open raises the overshoot ...
ESCALATION = 2  # ... by this factor
# The views that give no gradients trail by about this share of the gap, and aiming for them at once saves a step.
VIEW_LAG = 0.07
CAP_ROOM = 1.5  # under L∞, later steps leave room for this many gaps, or they would have to turn every sign
FIRST_RADIUS = 2.5 * 255  # the trust region is the size of an even change with this L2 norm ...
GROWTH = 1.6  # ... or this multiple of r, whichever is larger
MASKED_STRIDE = 0.15  # of that region. In a mask, longer steps would undo each other until all is black or white.
LOOK_AHEAD = 0.3  # see gradient.widths
ALIGNED = 0.5  # an image is hard once the cosine between r and a gradient is less
# A point is shortened if it lands this share of the clean gap past its aim. Rounding alone scatters it on the grid.
FAR_EXCESS, EXCESS, GRID_EXCESS = 0.01, 0.05, 0.1
SETTLING_GRADIENTS = 24


def stages(settings: Settings) -> list[Stage[Any]]:
    def overshot(batch: Batch) -> Tensor:
        clean_gap = pick(batch.rivals.clean_gaps, batch.verdict.gaps.argmin(1))
        near = GRID_EXCESS if settings.on_grid else EXCESS
        excess_logits = torch.where(is_far(batch.point.r), FAR_EXCESS, near) * clean_gap
        return batch.best.lead > _first_overshoot(settings, batch, clean_gap) + excess_logits

    def settling(batch: Batch) -> Effort:
        # Gradients at the clean image say least about a boundary that is far from it, so there the descent
        # cools slowly, and close rivals get one too.
        far = is_far(batch.best.point.r)
        gradients = SETTLING_GRADIENTS * (batch.best.found & batch.survey.hard)
        return Effort(gradients, cooling_rate=torch.where(far, 0.4, 1.0), rival_range=torch.where(far, 1.2, 0.0))

    def worth_landing(batch: Batch) -> Tensor:
        # Near the clean image, the views differ by more than there is to gain, and each costs a pass.
        return batch.survey.hard & (is_far(batch.best.point.r) | ~batch.clean.has_views)

    return [
        Approach(settings),
        Shorten(settings, ROUGH, overshot),
        Refine(settings, settling),
        Shorten(settings, LANDING, worth_landing),
    ]


@dataclass(frozen=True)
class Aim(Record):
    overshoot_logits: Tensor  # how far past the boundary the last step aimed; 0 before the first
    last_gap: Tensor


class Approach(Stage[Aim]):
    """DeepFool steps within a trust region, until the model is fooled."""

    def start(self, batch: Batch) -> Aim:
        return Aim(*batch.point.cap.new_zeros(2, len(batch)))

    def done(self, batch: Batch, state: Aim) -> Tensor:
        return batch.verdict.fooled | (batch.cost.iterations >= self.settings.max_iter)

    def step(self, batch: Batch, state: Aim, probe: Probe) -> tuple[Step, Aim]:
        first = batch.cost.iterations == 0
        slack = torch.where(first, torch.inf if probe.network.head is None else RIVAL_SLACK, 1.0)
        tau = widths(batch.clean, probe, torch.full_like(slack, LOOK_AHEAD))
        rival, w, slopes = nearest_boundary(batch, probe, self.norm, slack, tau)
        gap = pick(batch.verdict.gaps, rival).clamp_min(0)
        overshoot = self._overshoot(batch, state, rival, gap)
        gain = torch.where(first, gap, gap * (1 + CURVATURE)) + overshoot
        radius = trust_region(batch, self.norm)
        if self.settings.mask:
            gain = torch.where(first, gain, gain.minimum(MASKED_STRIDE * radius * self.norm.dual(w)))

        sizer = StepSizer(batch, w, self.space)
        cap = self.norm.least_cap(sizer, torch.where(first, gain, gain * CAP_ROOM))
        cap = torch.where(first, cap, cap.maximum(batch.point.cap))
        keep = gap.new_tensor(KEEP)[batch.cost.iterations.clamp_max(len(KEEP) - 1)]
        r, cap = self.norm.step(sizer, gain, keep, cap, radius)
        hard = batch.survey.hard | (~first & (self._has_turned(batch.point.r, w) | is_far(r)))
        return Step(r, cap, Survey(slopes, hard), (pick(batch.rivals.classes, rival), w)), Aim(overshoot, gap)

    def _has_turned(self, r: Tensor, w: Tensor) -> Tensor:
        """On a linear model, r stays along the gradient or along its steepest direction."""
        best_possible = torch.minimum(L2().of(r) * L2().of(w), self.norm.of(r) * self.norm.dual(w))
        return (r * w).sum((1, 2, 3)) < ALIGNED * best_possible

    def _overshoot(self, batch: Batch, state: Aim, rival: Tensor, gap: Tensor) -> Tensor:
        """How many logits past the boundary to aim."""
        last = state.overshoot_logits
        first = _first_overshoot(self.settings, batch, pick(batch.rivals.clean_gaps, rival))
        return torch.where(last == 0, first, torch.where(gap > STALLED * state.last_gap, ESCALATION * last, last))


def trust_region(batch: Batch, norm: Norm) -> Tensor:
    """The largest r that the next step may reach."""
    first = FIRST_RADIUS * batch.point.r[0].numel() ** (1 / norm.order - 1 / 2)
    return (GROWTH * norm.of(batch.point.r)).clamp_min(first)


def _first_overshoot(settings: Settings, batch: Batch, clean_gap: Tensor) -> Tensor:
    share = settings.overshoot + VIEW_LAG * batch.clean.has_views
    return (share * clean_gap).maximum(2 * batch.clean.tolerance)

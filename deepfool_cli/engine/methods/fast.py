"""The default method: DeepFool with few gradients, and with steps that survive rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...classifier.network import Probe
from ..batch import Batch
from ..rows import Rows, pick
from ..step_size import StepSizer
from .boundary import nearest_boundary
from .stage import Stage, Step

RIVAL_SLACK = 1.1  # on the first step, rivals estimated within 10% of the nearest get a true gradient
# The share of r that each early step keeps. The first gradient is the noisiest guide, so it is let fade.
KEEP = (1.0, 0.7, 0.85, 1.0)
CURVATURE = 0.15  # later steps gain about this much less than their gradient promises
STALLED = 0.6  # a step that leaves this share of the gap open raises the overshoot ...
ESCALATION = 1.5  # ... by this factor,
LARGE_OVERSHOOT = 0.1  # or, once it is this share of the clean gap, ...
GENTLE_ESCALATION = 1.1  # ... by this one: on a rough model, long steps lead nowhere
JPEG_ESCALATION = 2  # JPEG swallows short steps whole, above all when the source was coded the same way
# A resized file must fool two resizes that round differently. The one that gives no gradients trails by about
# this share of the gap, and aiming for it at once saves a step.
TENSOR_ROUTE_LAG = 0.07
CAP_ROOM = 1.5  # under L∞, later steps leave room for this many gaps, or they would have to turn every sign


@dataclass(frozen=True)
class Approach(Rows):
    overshoot_logits: Tensor  # how far past the boundary the last step aimed; 0 before the first
    last_gap: Tensor


class Fast(Stage[Approach]):
    def start(self, batch: Batch) -> Approach:
        return Approach(*batch.point.cap.new_zeros(2, len(batch)))

    def done(self, batch: Batch, state: Approach) -> Tensor:
        return batch.verdict.fooled | (batch.cost.iterations >= self.settings.max_iter)

    def step(self, batch: Batch, state: Approach, probe: Probe) -> tuple[Step, Approach]:
        first = batch.cost.iterations == 0
        first_slack = torch.inf if probe.network.head is None else RIVAL_SLACK
        rival, w, slopes = nearest_boundary(batch, probe, self.norm, slack=torch.where(first, first_slack, 1.0))
        gap = pick(batch.verdict.gaps, rival).clamp_min(0)
        overshoot = self._overshoot(batch, state, rival, gap)
        gain = torch.where(first, gap, gap * (1 + CURVATURE)) + overshoot

        sizer = StepSizer(batch, w, self.settings.on_grid)
        cap = self.norm.cap(sizer, torch.where(first, gain, gain * CAP_ROOM))
        cap = torch.where(first, cap, cap.maximum(batch.point.cap))
        keep = gap.new_tensor(KEEP)[batch.cost.iterations.clamp_max(len(KEEP) - 1)]
        return Step(sizer.step(gain, keep, cap), cap, slopes), Approach(overshoot, gap)

    def _overshoot(self, batch: Batch, state: Approach, rival: Tensor, gap: Tensor) -> Tensor:
        """How many logits past the boundary to aim."""
        clean_gap, last = pick(batch.rivals.clean_gaps, rival), state.overshoot_logits
        share = self.settings.overshoot + TENSOR_ROUTE_LAG * batch.clean.resized
        at_first = (share * clean_gap).maximum(2 * batch.clean.tolerance)
        factor = torch.where(last < LARGE_OVERSHOOT * clean_gap, ESCALATION, GENTLE_ESCALATION)
        raised = last * (JPEG_ESCALATION if self.settings.format == "jpeg" else factor)
        return torch.where(last == 0, at_first, torch.where(gap > STALLED * state.last_gap, raised, last))

"""The default method: DeepFool with few gradients, and with steps that survive rounding."""

import torch
from torch import Tensor

from ...classifier.network import Probe
from ..batch import Batch, pick
from ..step_size import LinearModel
from .boundary import nearest_boundary
from .stage import Stage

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


class Fast(Stage):
    def finished(self, batch: Batch) -> Tensor:
        return batch.fooled | (batch.iterations >= self.settings.max_iter)

    def step(self, batch: Batch, probe: Probe) -> None:
        first = batch.iterations == 0
        first_slack = torch.inf if probe.network.head is None else RIVAL_SLACK
        w, gap = nearest_boundary(batch, probe, self.settings, slack=torch.where(first, first_slack, 1.0))
        gap = gap.clamp_min(0)
        batch.push, batch.last_gap = self._overshoot(batch, gap), gap
        wanted = torch.where(first, gap, gap * (1 + CURVATURE)) + batch.push

        model = LinearModel(batch, w, self.settings)
        if self.settings.norm == "inf":
            cap = model.least_cap(torch.where(first, wanted, wanted * CAP_ROOM))
            batch.cap = torch.where(first, cap, cap.maximum(batch.cap))
        keep = gap.new_tensor(KEEP)[batch.iterations.clamp_max(len(KEEP) - 1)]
        batch.r = model.advance(wanted, keep)
        batch.iterations += 1

    def _overshoot(self, batch: Batch, gap: Tensor) -> Tensor:
        """How many logits past the boundary to aim."""
        clean_gap = pick(batch.clean_gaps, batch.rival)
        at_first = ((self.settings.overshoot + TENSOR_ROUTE_LAG * batch.resized) * clean_gap).maximum(2 * batch.margin)
        factor = torch.where(batch.push < LARGE_OVERSHOOT * clean_gap, ESCALATION, GENTLE_ESCALATION)
        raised = batch.push * (JPEG_ESCALATION if self.settings.format == "jpeg" else factor)
        later = torch.where(gap > STALLED * batch.last_gap, raised, batch.push)
        return torch.where(batch.stage_steps == 0, at_first, later)

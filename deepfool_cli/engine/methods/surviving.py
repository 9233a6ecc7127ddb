"""The least change that survives an upload.

Each step sends the file through the harshest upload and a few random ones. r is a running average of their gradients,
as in refine.py, and is kept just long enough for the mean lead to be about twice its spread. The judge's fixed uploads
then set its size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...network.probe import Probe
from ...settings import Settings
from .. import distortions
from ..batch import Batch
from ..goal import lead_of
from ..records import Record
from ..spaces.space import Map
from ..spaces.step_size import StepSizer
from .fast import trust_region
from .gradient import between, gradient_through
from .shorten import ROUGH, Shorten
from .stage import Stage, Step

GRADIENTS, UPLOADS = 32, 4  # in all, and in each step
# The mean lead to aim for, in standard deviations. The last step goes further, since coming back takes no gradients.
SPREADS, LAST_SPREADS = 1.8, 2.5
FORGET_RATE = (0.6, 0.15)  # from the first step to the last
LOOK_AHEAD = 0.5  # see gradient.widths
MEMORY = 0.7  # of the spread, from one step to the next
CAP_ROOM = 1.2  # under L∞, or each step would have to turn every sign


def stages(settings: Settings, run_each: Map) -> list[Stage[Any]]:
    return [Surviving(settings, run_each), Shorten(settings, ROUGH, lambda batch: batch.best.found)]


@dataclass(frozen=True)
class Spread(Record):
    """Sums over the steps so far, in which the earlier ones fade."""

    variance: Tensor  # of the lead, from upload to upload
    weight: Tensor


class Surviving(Stage[Spread]):
    def __init__(self, settings: Settings, run_each: Map) -> None:
        super().__init__(settings)
        self._run_each = run_each
        self._steps = min((GRADIENTS + settings.refine) // UPLOADS, settings.max_iter)

    def start(self, batch: Batch) -> Spread:
        return Spread(*batch.point.cap.new_zeros(2, len(batch)))

    def done(self, batch: Batch, state: Spread) -> Tensor:
        return batch.best.found | (batch.cost.iterations >= self.settings.max_iter)

    def step(self, batch: Batch, state: Spread, probe: Probe) -> tuple[Step, Spread]:
        tried = [self._through_an_upload(batch, probe, harshest=not number) for number in range(UPLOADS)]
        gradients, leads = map(torch.stack, zip(*tried, strict=True))
        variance, mean = torch.var_mean(leads, 0)
        state = Spread(MEMORY * state.variance + variance, MEMORY * state.weight + 1)
        spread = (state.variance / state.weight).sqrt() + batch.clean.tolerance

        taken = batch.cost.iterations + 1
        gain = torch.where(taken < self._steps, SPREADS, LAST_SPREADS) * spread - mean
        # A file that the judge has turned down gets what it lacked, and more each time.
        refusals = taken - self._steps
        gain = torch.where(refusals > 0, gain.maximum(refusals * spread - batch.verdict.lead), gain)

        shares = (-leads / spread).softmax(0)  # the uploads that the file barely survives count most
        sizer = StepSizer(batch, torch.einsum("un,unchw->nchw", shares, gradients.nan_to_num(0)), self.space)
        keep = 1 - between(*FORGET_RATE, (taken / self._steps).clamp_max(1))
        cap = CAP_ROOM * self.norm.least_cap(sizer, gain)
        r, cap = self.norm.step(sizer, gain, keep, cap, trust_region(batch, self.norm))
        return Step(r, cap, may_be_last=refusals >= 0), state

    def _through_an_upload(self, batch: Batch, probe: Probe, harshest: bool) -> tuple[Tensor, Tensor]:
        upload = distortions.upload(batch, probe, self.settings.service, harshest, self._run_each)
        w, logits = gradient_through([upload], batch, probe, self.settings, LOOK_AHEAD)
        return w, lead_of(batch, logits, self.settings)

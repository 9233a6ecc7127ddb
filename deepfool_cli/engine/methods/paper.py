"""DeepFool as published (Moosavi-Dezfooli, Fawzi and Frossard, CVPR 2016), in its authors' Python form."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch
from ..records import Record, per_image
from ..spaces.space import Space
from .fast import Approach
from .stage import Stage, Step

STEP_PADDING = 1e-4 * 255  # the authors lengthen each step by 1e-4 of the pixel range


def stages(settings: Settings) -> list[Stage[Any]]:
    return [Paper(settings), OntoGrid(settings), Approach(settings)] if settings.on_grid else [Paper(settings)]


class Paper(Stage[Record]):
    """Algorithm 2. Until the class changes: linearise every rival's boundary, and step onto the nearest."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.space = Space(self.norm.order)  # floats, whatever the file will be

    def start(self, batch: Batch) -> Record:
        return Record()

    def done(self, batch: Batch, state: Record) -> Tensor:
        return batch.verdict.fooled | (batch.cost.iterations >= self.settings.max_iter)

    def step(self, batch: Batch, state: Record, probe: Probe) -> tuple[Step, Record]:
        nearest = torch.full_like(batch.point.cap, torch.inf)
        w = torch.zeros_like(batch.point.r)
        slopes = []
        for k, f_k in zip(batch.rivals.classes.T, batch.verdict.gaps.T, strict=True):  # f'_k = f_k − f_c
            w_k = probe.gap_gradient(k, batch.verdict.leader)  # w'_k = ∇f_k − ∇f_c
            slopes.append(self.norm.dual(w_k).nan_to_num(0, 0))
            distance = f_k.abs() / slopes[-1]
            nearer = distance < nearest  # l = argmin |f'_k| / ‖w'_k‖
            nearest = torch.where(nearer, distance, nearest)
            w = torch.where(per_image(nearer), w_k, w)
        r_i = per_image(nearest + STEP_PADDING) * self.norm.direction(w)
        r = batch.point.r + (1 + self.settings.overshoot) * r_i
        return Step(r, self.norm.cap_of(r), replace(batch.survey, slopes=torch.stack(slopes, 1))), state


@dataclass(frozen=True)
class Rounded(Record):
    yet: Tensor


class OntoGrid(Stage[Rounded]):
    """Round the paper's result into the file and look at it. `Approach` then wins back what rounding lost."""

    def start(self, batch: Batch) -> Rounded:
        return Rounded(torch.zeros_like(batch.verdict.fooled))

    def done(self, batch: Batch, state: Rounded) -> Tensor:
        return state.yet

    def step(self, batch: Batch, state: Rounded, probe: Probe) -> tuple[Step, Rounded]:
        return Step(batch.point.r, batch.point.cap), Rounded(~state.yet)

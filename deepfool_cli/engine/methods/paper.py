"""DeepFool as published (Moosavi-Dezfooli, Fawzi and Frossard, CVPR 2016), in its authors' Python form."""

import torch
from torch import Tensor

from ...classifier.network import Probe
from ..batch import Batch, per_image
from .boundary import nearest_boundary
from .stage import Stage

STEP_PADDING = 1e-4 * 255  # the authors lengthen each step by 1e-4 of the pixel range


class Paper(Stage):
    """Until the class changes: linearise every rival's boundary, and step onto the nearest."""

    in_floats = True

    def finished(self, batch: Batch) -> Tensor:
        return batch.fooled | (batch.iterations >= self.settings.max_iter)

    def step(self, batch: Batch, probe: Probe) -> None:
        # Algorithm 2: w = ∇f_k − ∇f_c and m = f_c − f_k, for the k with the least |m| / ‖w‖.
        w, m = nearest_boundary(batch, probe, self.settings, slack=torch.inf)
        if self.settings.norm == "2":
            length = w.flatten(1).norm(dim=1)
            direction = w / per_image(length)
        else:
            length = w.flatten(1).abs().sum(1)
            direction = w.sign()
        r = per_image(m.abs() / length + STEP_PADDING) * direction
        batch.r = batch.r + (1 + self.settings.overshoot) * r
        batch.iterations += 1


class OntoGrid(Stage):
    """Round the paper's result into the file and look at it. `Fast` then wins back what rounding lost."""

    def finished(self, batch: Batch) -> Tensor:
        return batch.stage_steps > 0

    def step(self, batch: Batch, probe: Probe) -> None:
        if self.settings.norm == "inf":
            batch.cap = batch.r.flatten(1).abs().amax(1)

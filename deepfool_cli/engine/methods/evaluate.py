"""The search behind `deepfool evaluate`: `fast`, then more effort for the images whose fate is still open.

The judge retires an image once it is broken within the smallest radius, so only survivors get this far.
"""

from typing import Any

import torch
from torch import Tensor

from ...settings import Settings
from ..batch import Batch
from ..distance import distance
from ..norms import NORMS
from . import fast
from .blind import BlindSearch
from .refine import Effort, Refine
from .shorten import Shorten
from .stage import Stage

MOST_GRADIENTS = 70
# An image this many times as far as the next radius below it is plainly out of reach.
PLAINLY_FAR, PLAINLY_FAR_IF_HARD = 1.5, 2.0
LANDING = 1e-3
NARROW_MISS, POLISHING_GRADIENTS = 0.95, 20  # a stake above this is within about 2% of a radius


def stages(settings: Settings) -> list[Stage[Any]]:
    def stake(batch: Batch) -> Tensor:
        """From 1, for an image just outside a radius, to 0 for one that is plainly far from them all."""
        if not settings.radii:
            return batch.best.found.float()
        found = distance(batch.clean, batch.best.point, NORMS[settings.norm]).float()
        ratios = found[:, None] / found.new_tensor(settings.radii)
        excess = ratios.masked_fill(~(ratios > 1), torch.inf).amin(1)
        far = torch.where(batch.survey.hard, PLAINLY_FAR_IF_HARD, PLAINLY_FAR)
        return (1 - excess.log() / far.log()).clamp(0, 1) * batch.best.found

    def effort(batch: Batch) -> Effort:
        share = stake(batch)
        reach = 1.1 + share * torch.where(batch.survey.hard, 1.3, 0.5)
        return Effort((MOST_GRADIENTS * share**2).ceil().long(), pace=0.6 - 0.4 * share, reach=reach)

    def polishing(batch: Batch) -> Effort:
        """One slow, cool descent from the best point, which is often worth a last percent."""
        share = stake(batch)
        missed = (share > NARROW_MISS) & bool(settings.radii)
        return Effort(POLISHING_GRADIENTS * missed, torch.full_like(share, 0.1), torch.zeros_like(share), heat=0.4)

    return [
        *fast.stages(settings),
        Refine(settings, effort),
        Shorten(settings, LANDING, lambda batch: stake(batch) > 0),
        Refine(settings, polishing),
        Shorten(settings, LANDING, lambda batch: stake(batch) > NARROW_MISS),
        BlindSearch(settings),
    ]

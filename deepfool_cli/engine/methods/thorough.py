"""The searches behind `evaluate`: within the given radii, or with none, for each image's least distance."""

from typing import Any

import torch

from ...settings import Settings
from ..batch import Batch
from ..spaces.space import OwnPixels
from . import fast, refine
from .at_radius import AtRadius
from .refine import Effort, Refine
from .shorten import Shorten
from .stage import Stage

GRADIENTS, COOLING_RATE = 70, 0.2
RIVAL_RANGE, HARD_RIVAL_RANGE = 1.6, 2.4
LANDING = 1e-3


def stages(settings: Settings) -> list[Stage[Any]]:
    if settings.radii:
        *to_the_boundary, _landing = fast.stages(settings)  # the first descent lands on the radius instead
        return [*to_the_boundary, AtRadius(settings, OwnPixels(float(settings.norm)), settings.radii)]

    def effort(batch: Batch) -> Effort:
        rival_range = torch.where(batch.survey.hard, HARD_RIVAL_RANGE, RIVAL_RANGE)
        return Effort(GRADIENTS * batch.best.found, torch.full_like(rival_range, COOLING_RATE), rival_range)

    landing = Shorten(settings, LANDING, lambda batch: batch.best.found)
    return [*fast.stages(settings), Refine(settings, effort), *refine.stages(settings), landing]

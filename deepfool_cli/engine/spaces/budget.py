"""Spaces in which r gives only the direction: each point is as large as the budget allows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ...settings import SAME_RADIUS, Settings
from ..batch import Clean, Point
from ..records import per_image
from .space import Grid, Map, Space
from .step_size import dithered

ROUNDING = (2e-6, 6e-5)  # kept clear of a radius, as a share and in levels, so that float32 cannot pass it
FULL, AIM = 0.99, 0.995  # of the budget
MOST_TRIES, MOST_GROWTH = 12, 4
RESIZE_BOOST = 10.0  # a resize blurs r, which would leave most of the file's values short of an L∞ bound


def safely_within(radius: Tensor) -> Tensor:
    """In grey levels."""
    return (255 * radius * (1 - ROUNDING[0]) - ROUNDING[1]).clamp_min(0).float()


@dataclass(frozen=True)
class Budget(Space):
    radius: float

    @cached_property
    def limit(self) -> float:
        """The largest size, in grey levels."""
        if self.on_grid and self.order == math.inf:
            return math.floor(255 * self.radius * (1 + SAME_RADIUS))
        return float(safely_within(torch.tensor(self.radius, dtype=torch.float64, device="cpu")))

    def render(self, clean: Clean, r: Tensor, cap: Tensor, writable: bool, run_each: Map) -> Point:
        """Rounding, clipping and the resize all move the file's size, so the scale of r is found by trial."""
        limit = torch.full_like(cap, self.limit)
        cap, direction = (limit - ROUNDING[1]).clamp_min(0), dithered(r) if self.on_grid else r
        scale, settled = torch.where(clean.resized, RESIZE_BOOST, 1.0), ~r.flatten(1).any(1)
        under, over, kept = cap.new_zeros(2, len(r)), cap.new_full((2, len(r)), torch.inf), None
        for _ in range(MOST_TRIES):
            point = super().render(clean, direction * per_image(scale), cap, writable, run_each)
            fits, tried = point.size <= limit, torch.stack([scale, point.size])
            kept = point.where(fits & ~settled, kept) if kept else point
            if (settled := settled | (fits & (point.size >= FULL * limit))).all():
                break
            under, over = tried.where(fits, under), over.where(fits, tried)
            scale = _next_scale(tried, under, over, AIM * limit)
        assert kept
        return replace(kept, r=r)


class GridBudget(Budget, Grid):
    pass


def budget_space(settings: Settings, radius: float) -> Budget:
    return (GridBudget if settings.on_grid else Budget)(float(settings.norm), radius)


def _next_scale(last: Tensor, under: Tensor, over: Tensor, aim: Tensor) -> Tensor:
    """Each trial is a scale and a size. Between two, size is taken to be a power of the scale."""
    share = ((aim / under[1]).log() / (over[1] / under[1]).log()).nan_to_num(0.5).clamp(0.05, 0.95)
    between = under[0] * (over[0] / under[0]) ** share
    return torch.where(between.isfinite(), between, last[0] * (aim / last[1]).nan_to_num(0).clamp_max(MOST_GROWTH))

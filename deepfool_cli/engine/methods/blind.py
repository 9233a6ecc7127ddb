"""A check on the gradients: a short search that uses none, and should not be able to beat them.

It shrinks the best perturbation, paints random squares on it, and keeps those that help, as in the Square
Attack (Andriushchenko and others, 2020). If that fools the model, the gradients were hiding the way.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ...classifier.probe import Probe
from ..batch import Batch
from ..files import levels
from ..rows import Rows, per_image
from ..step_size import NO_CAP
from .stage import Stage, Step

QUERIES = 20
SHRINK = 0.7  # it must win by this much, since even a sound result is not quite the least
SQUARE_SHARE = 0.4  # of the squared L2 norm, for each new square


@dataclass(frozen=True)
class Kept(Rows):
    r: Tensor
    lead: Tensor
    radius: Tensor
    queries: Tensor


class BlindSearch(Stage[Kept]):
    blind = True

    def start(self, batch: Batch) -> Kept:
        r, count = SHRINK * batch.best.point.r, torch.zeros_like(batch.cost.gradients)
        return Kept(r, torch.full_like(batch.best.lead, -torch.inf), self.norm.of(r), count)

    def done(self, batch: Batch, state: Kept) -> Tensor:
        return ~batch.best.found | batch.best.point.blind | (state.queries >= QUERIES)

    def step(self, batch: Batch, state: Kept, probe: Probe) -> tuple[Step, Kept]:
        tried = Kept(batch.point.r, batch.verdict.lead, state.radius, state.queries)
        state = tried.where((state.queries > 0) & (tried.lead > state.lead), state)
        square = _squares(state.r.shape[1:], state.r.device)[state.queries]
        height = SQUARE_SHARE ** (1 / self.norm.order) * state.radius / self.norm.of(square).clamp_min(1)
        r = torch.where(square == 0, state.r, square * per_image(height))
        r = r.clamp(*levels.bounds(batch.clean.x, r.new_tensor(NO_CAP), on_grid=False))
        r = r * per_image((state.radius / self.norm.of(r)).nan_to_num(1, 1))
        return Step(r, self.norm.cap_of(r)), Kept(state.r, state.lead, state.radius, state.queries + 1)


@lru_cache(maxsize=2)
def _squares(shape: torch.Size, device: torch.device) -> Tensor:
    """[QUERIES, C, H, W]: nothing, then ever smaller squares that are 1 or −1 in each channel."""
    chance, (channels, *sides) = torch.Generator().manual_seed(0), shape
    squares = torch.zeros(QUERIES, *shape, device="cpu")
    for query, square in enumerate(squares[1:]):
        sizes = [max(1, round(side * (0.5 - 0.3 * query / QUERIES))) for side in sides]
        draws = torch.rand(2 + channels, generator=chance, device="cpu")
        top, left = (int(draw * (side - size + 1)) for draw, side, size in zip(draws, sides, sizes, strict=False))
        square[:, top : top + sizes[0], left : left + sizes[1]] = (draws[2:] - 0.5).sign().view(-1, 1, 1)
    return squares.to(device)

"""The search within a radius: projected descents on one class's gap at a time, for as long as one might close.

What decides the effort is a class's *shortfall*: the gap that is left, over what the search has gained on it so far.
The nearer that is to zero, the more and the longer descents the class gets. Nothing depends on any other image.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ... import noise
from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch
from ..records import Record, per_image, pick, where_true
from ..spaces.budget import safely_within
from ..spaces.space import Space
from .descent import Descending
from .gradient import between, gap_gradient, widths
from .stage import Step

SCOUTED = 9  # classes that get a descent however far they seem
PROBES = 8  # random corners that show how steep each class is, where there are more classes than that
FIRST_STEPS, LEAST_STEPS, MOST_STEPS = 6, 2, 48
GROWTH = 2  # a descent has this many times the steps that its class has had so far
# A class gets another descent while (shortfall + LEAST_SHORTFALL) * steps ** PATIENCE is under WORTH.
LEAST_SHORTFALL, PATIENCE, WORTH = 0.01, 0.75, 2.5
MOST_GRADIENTS = 400  # of an image, after which no descent begins
CLOSE = 0.07  # the shortfall within which an image gets all of `--refine`; at twice that, it gets a quarter
LAST_LOOK_AHEAD = 0.03
INSIDE_AFTER = 0.7  # of a descent that begins beyond the radius


class Style(NamedTuple):
    """How a descent begins. Lengths are in radii."""

    corner: float  # how far from the clean image its random start is
    stride: float
    look_ahead: float  # see gradient.widths
    overreach: float = 0  # how far beyond the radius it may go at first


HERE = torch.nan  # as a corner: go on from the current point
FROM_LEAST = Style(HERE, 0.5, 0.3)  # the first descent, from the least perturbation that is known
# Then each class's descents take these in turn, since no one of them suits every network. Under L2, a few values
# may each have to cross a plateau, and they show themselves only beyond the radius.
STYLES = {
    "2": [
        Style(HERE, 1.5, 3, overreach=2),
        Style(0, 1.5, 10),
        Style(1, 1.5, 1),
        Style(0, 3, 1, overreach=4),
        Style(0, 1.5, 0.15),
        Style(1, 1.5, 3, overreach=2),
    ],
    "inf": [
        Style(HERE, 1.5, 1),
        Style(1, 1.5, 1),
        Style(1, 1.5, 1),
        Style(0, 1.5, 0.15),
        Style(0.5, 1, 2),
        Style(1, 1, 0.5),
    ],
}


@dataclass(frozen=True)
class Descent(Record):
    rival: Tensor
    style: Tensor  # [N, 4]
    length: Tensor
    steps: Tensor


@dataclass(frozen=True)
class Search(Record):
    """At one radius. Those of shape [N, K] have a column for every class."""

    radius: Tensor  # for pixels in [0, 1]; 0 once there is none left to try
    descent: Descent
    least_gaps: Tensor  # [N, K]
    swings: Tensor  # [N, K]: the sum of squares of the gap's change at the probes
    spent: Tensor  # [N, K]: gradients
    visits: Tensor  # [N, K]: descents
    probes: Tensor
    refined: Tensor  # the gradients of `--refine` that have been used


class AtRadius(Descending[Search]):
    """From the largest radius that is still open downwards, since an image that survives one survives the rest."""

    iterates = False

    def __init__(self, settings: Settings, space: Space, radii: Sequence[float]) -> None:
        super().__init__(settings, space)
        self._radii = radii

    def start(self, batch: Batch) -> Search:
        radii = batch.point.cap.new_tensor((0, *self._radii), dtype=torch.float64)
        radius = (radii * (radii < batch.best.point.size[:, None] / 255)).amax(1)
        gaps, zero = _gaps(batch, batch.clean.logits), torch.zeros_like(batch.point.cap)
        rival = torch.where(batch.best.found, batch.best.top_class, gaps.argmin(1))
        descent = Descent(rival, zero.new_tensor(FROM_LEAST).expand(len(zero), -1), zero + FIRST_STEPS, zero - 1)
        nothing = torch.zeros_like(gaps)
        return Search(radius, descent, gaps, nothing, nothing, one_hot(rival, gaps.shape[1]), zero, zero)

    def review(self, batch: Batch, state: Search) -> Search:
        gaps, clean_gaps = _gaps(batch, batch.verdict.logits), _gaps(batch, batch.clean.logits)
        inside = batch.point.size <= 255 * state.radius
        swings = (gaps - clean_gaps).nan_to_num(0).square() * (state.descent.length == 0)[:, None]
        least_gaps = torch.where(inside[:, None], state.least_gaps.minimum(gaps), state.least_gaps)
        state = replace(state, least_gaps=least_gaps, swings=state.swings + swings)
        broken = batch.best.point.size / 255 <= state.radius
        return self.start(batch).where(broken, state) if broken.any() else state

    def done(self, batch: Batch, state: Search) -> Tensor:
        is_over = (state.descent.steps >= state.descent.length) & ~_needs_probes(state)
        if not is_over.any():
            return state.radius == 0
        shortfalls = _shortfalls(batch, state)
        share = (CLOSE / shortfalls.amin(1)).clamp_max(1) ** 2
        refines = state.refined < (share * self.settings.refine).floor()
        return (state.radius == 0) | (is_over & ~_next_rival(state, shortfalls)[1] & ~refines)

    def step(self, batch: Batch, state: Search, probe: Probe) -> tuple[Step, Search]:
        state = self._with_next_descent(batch, state)
        descent, radius = state.descent, safely_within(state.radius)
        corner, stride, look_ahead, overreach = descent.style.T

        r, moving = batch.point.r.clone(), descent.steps >= 0
        if rows := where_true(~moving & corner.isnan()):
            r[rows] = self.space.change(batch.clean[rows], batch.best.point[rows])
        if rows := where_true(~moving & (corner >= 0)):
            seeds = (state.visits.sum(1) + state.probes).long()[rows].tolist()
            signs = torch.stack([noise.uniform(r.shape[1:], r.device, seed) for seed in seeds]).sign()
            r[rows] = self.norm.direction(signs) * per_image((corner * radius)[rows])
        w, progress = torch.zeros_like(r), descent.steps / (descent.length - 1).clamp_min(3)
        if rows := where_true(moving):
            tau = widths(batch.clean, probe, between(look_ahead, LAST_LOOK_AHEAD, progress))
            w[rows] = gap_gradient(probe[rows], descent.rival[rows], batch.clean.top_class[rows], tau[rows])
            # One class may be flat against the image's own in a sound model, but not the one that has fooled it.
            w = torch.where(per_image(descent.rival == batch.best.top_class), w, w.nan_to_num(0))
        outside = (1 - (descent.steps + 1) / (INSIDE_AFTER * descent.length)).relu().where(moving, 0)
        r = self.descended(batch.clean, r, w, radius * (1 + overreach * outside), stride, progress)
        spent = state.spent + one_hot(descent.rival, state.spent.shape[1]) * moving[:, None]
        state = replace(state, descent=replace(descent, steps=descent.steps + 1), spent=spent)
        return Step(r, self.norm.cap_of(r), slope=(descent.rival, w), searched=state.radius), state

    def _with_next_descent(self, batch: Batch, state: Search) -> Search:
        """For the images whose descent is over. A probe is a descent of no steps, and step -1 goes to the start."""
        if not (over := state.descent.steps >= state.descent.length).any():
            return state
        probes = over & _needs_probes(state)
        rival, is_worth_it = _next_rival(state, _shortfalls(batch, state))
        refines = over & ~probes & ~is_worth_it
        length = (GROWTH * pick(state.spent, rival)).clamp(LEAST_STEPS, MOST_STEPS) * ~probes
        length = torch.where(refines, length.minimum(self.settings.refine - state.refined), length)
        styles = length.new_tensor(STYLES[self.settings.norm])
        style = styles[pick(state.visits, rival) % len(styles)]
        style[:, 0].masked_fill_(probes, 1)
        return replace(
            state,
            descent=Descent(rival, style, length, style[:, 0].isnan().float() - 1).where(over, state.descent),
            visits=state.visits + one_hot(rival, state.visits.shape[1]) * (over & ~probes)[:, None],
            probes=state.probes + probes,
            refined=state.refined + length * refines,
        )


def _gaps(batch: Batch, logits: Tensor) -> Tensor:
    """Infinite for the image's own class."""
    own = batch.clean.top_class[:, None]
    return (logits.gather(1, own) - logits).scatter_(1, own, torch.inf)


def _needs_probes(state: Search) -> Tensor:
    return state.probes < PROBES * (state.spent.shape[1] - 1 > SCOUTED)


def _shortfalls(batch: Batch, state: Search) -> Tensor:
    """A class that has had no descent is expected to gain as the others did, in proportion to its swing."""
    clean_gaps = _gaps(batch, batch.clean.logits)
    scouted = state.visits > 0
    least = batch.clean.tolerance[:, None] / 4
    gains = (clean_gaps - state.least_gaps).nan_to_num(0)
    swings = state.swings.sqrt() + least
    expected = swings * (gains * scouted).sum(1, keepdim=True) / (swings * scouted).sum(1, keepdim=True)
    gains = torch.where(scouted, gains, gains.fmax(expected)).maximum(least)
    return (clean_gaps / gains - 1).nan_to_num(0).clamp(0, 1e30).masked_fill(clean_gaps.isinf(), torch.inf)


def _next_rival(state: Search, shortfalls: Tensor) -> tuple[Tensor, Tensor]:
    """The most promising class, and whether it is worth a descent."""
    scouted = state.visits > 0
    # Among a thousand classes, dozens are about as far. The more that are nearer, the less a class is worth.
    crowding = ((1 + shortfalls.argsort(dim=1, stable=True).argsort(1)) / SCOUTED).clamp_min(1)
    costs = crowding * (shortfalls + LEAST_SHORTFALL) * state.spent.clamp_min(LEAST_STEPS) ** PATIENCE
    must_scout = scouted.sum(1) < min(SCOUTED, scouted.shape[1] - 1)
    least, rival = costs.masked_fill(must_scout[:, None] & scouted, torch.inf).min(1)
    return rival, must_scout | ((least < WORTH) & (state.spent.sum(1) < MOST_GRADIENTS))

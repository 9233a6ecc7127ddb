"""Finding the nearest rival's boundary while paying for as few gradients as can be."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...network.probe import Probe
from ..batch import Batch
from ..norms import Norm
from ..records import per_image, pick, where_true
from .gradient import gap_gradient

MOST_CLOSE_RIVALS = 3  # where more are about as near, it matters little which is taken
MOST_FLAT_RIVALS = 20  # after so many with no gradient, the model is taken to have none


class Boundary(NamedTuple):
    rival: Tensor  # a column of `Rivals`
    w: Tensor  # the gradient along which its gap closes; NaN if no rival has one
    slopes: Tensor  # of all the rivals, with what the search measured


def nearest_boundary(batch: Batch, probe: Probe, norm: Norm, slack: Tensor, widths: Tensor) -> Boundary:
    """A rival's distance is estimated as gap / slope. True gradients are taken in that order, for as long as
    the estimate is within `slack` times the first."""
    gaps, slopes = batch.verdict.gaps.abs() + batch.clean.tolerance[:, None], batch.survey.slopes
    estimates, order = (gaps / slopes).sort(dim=1, stable=True)
    is_close = estimates < slack[:, None] * estimates[:, :1]
    is_close[:, MOST_CLOSE_RIVALS:] = False
    worth_a_gradient = is_close | slack[:, None].isinf()

    rival, w = order[:, 0].clone(), torch.full_like(batch.clean.x, torch.nan)
    nearest = torch.full_like(slack, torch.inf)
    rows = torch.arange(len(batch), device=w.device)
    for rank, columns in enumerate(order.T):
        if rank == MOST_FLAT_RIVALS:
            worth_a_gradient &= nearest.isfinite()[:, None]
        # A rival with no gradient says nothing about the next one.
        is_worth_it = worth_a_gradient[:, rank] | (nearest.isinf() & (rank < MOST_FLAT_RIVALS))
        if not (wanted := where_true(is_worth_it[rows])):
            break
        rows, probe = rows[wanted], probe[wanted]
        column = columns[rows]
        gradient = gap_gradient(probe, batch.rivals.classes[rows, column], batch.verdict.leader[rows], widths[rows])
        slope = norm.dual(gradient)
        if rank == 0:  # bring the other estimates to the scale of this measurement
            scale = slope / pick(slopes, column)
            slopes = slopes * torch.where(scale.isfinite() & (scale > 0), scale, 1)[:, None]
        slopes[rows, column] = slope.nan_to_num(0, 0)

        distance = gaps[rows, column] / slopes[rows, column]
        nearer = distance < nearest[rows]
        w[rows] = torch.where(per_image(nearer), gradient, w[rows])
        nearest[rows] = distance.where(nearer, nearest[rows])
        rival[rows] = column.where(nearer, rival[rows])
    return Boundary(rival, w, slopes)

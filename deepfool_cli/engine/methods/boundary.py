"""Finding the nearest rival's boundary while paying for as few gradients as can be."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...classifier.network import Probe
from ...settings import Settings
from ..batch import Batch, Fault, pick, where_true


def nearest_boundary(batch: Batch, probe: Probe, settings: Settings, slack: float | Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and the gap of each image's nearest boundary, whose rival becomes `batch.rival`.

    A rival's distance is estimated as gap / slope. True gradients are taken in that order, for as long as
    the estimate is within `slack` times the first. With infinite slack, that is the paper's search.
    """
    reach = batch.gaps.abs() + batch.margin[:, None]
    estimates, order = (reach / batch.slopes).sort(dim=1, stable=True)
    slack = torch.as_tensor(slack, device=reach.device).reshape(-1, 1)
    worth_a_gradient = (estimates < slack * estimates[:, :1]) | slack.isinf()

    nearest = torch.full_like(batch.margin, torch.inf)
    w = torch.zeros_like(batch.x)
    rows = torch.arange(len(batch), device=w.device)
    for rank, columns in enumerate(order.T):
        # A rival with no gradient says nothing about the next one.
        if not len(wanted := where_true((worth_a_gradient[:, rank] | nearest.isinf())[rows])):
            break
        rows, probe = rows[wanted], probe[wanted]
        column = columns[rows]
        gradient = gap_gradient(batch, probe, rows, column)
        slope = gradient.flatten(1).abs().sum(1) if settings.norm == "inf" else gradient.flatten(1).norm(dim=1)
        if rank == 0:  # bring the other estimates to the scale of this measurement
            scale = slope / pick(batch.slopes, column)
            batch.slopes = batch.slopes * torch.where(scale.isfinite() & (scale > 0), scale, 1)[:, None]
        batch.slopes[rows, column] = slope.nan_to_num(0, 0)

        distance = reach[rows, column] / batch.slopes[rows, column]
        nearer = where_true(distance < nearest[rows])
        w[rows[nearer]], nearest[rows[nearer]] = gradient[nearer], distance[nearer]
        batch.rival[rows[nearer]] = column[nearer]
    batch.fail(nearest.isinf(), Fault.BAD_GRADIENT)
    return w, pick(batch.gaps, batch.rival)


def gap_gradient(batch: Batch, probe: Probe, rows: Tensor, columns: Tensor) -> Tensor:
    """∇(f_rival − f_leader) for the images `rows`, which are the ones that `probe` holds."""
    class_count = probe.logits.shape[1]
    weights = one_hot(batch.rivals[rows, columns], class_count) - one_hot(batch.leader[rows], class_count)
    batch.gradients[rows] += 1
    return probe.gradient(weights.float())


def check_gradient(batch: Batch, w: Tensor) -> None:
    largest = w.flatten(1).abs().amax(1)
    batch.fail(~(largest.isfinite() & (largest > 0)), Fault.BAD_GRADIENT)

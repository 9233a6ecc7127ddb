"""The gradient that `fast` and refinement follow: smoothed, and sought nearby where the model is flat."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ... import noise
from ...network.probe import Probe
from ...settings import Settings
from ..batch import Batch, Clean
from ..distortions import Distortion
from ..goal import loss_weights
from ..records import per_image, where_true

# At the clean image nothing has moved yet. A perturbation's L2 norm hardly depends on the number of values D,
# so the first step moves each layer by a share of its RMS that falls as 1 / √D.
FIRST_WIDTH = 10
# Where there is no gradient: how far to look, in grey levels, and τ there, as a share of the layer's RMS.
# The first look only leaves the grid, on which a smooth rounding is flat.
ESCAPES = ((0.4, 0.03), (4, 0.3), (32, 1.0), (128, 3.0))


def widths(clean: Clean, probe: Probe, look_ahead: Tensor) -> Tensor:
    """τ for each layer: `look_ahead` times the RMS change of its input since the clean image."""
    change = (probe.activations - clean.activations).square().mean(2).sqrt()
    at_first = FIRST_WIDTH / clean.x[0].numel() ** 0.5 * _rms(probe)
    unmoved = (change == 0).all(1, keepdim=True)
    return torch.where(unmoved, at_first, look_ahead[:, None] * change).maximum(1e-3 * _rms(probe))


def between(first: Tensor | float, last: float, progress: Tensor) -> Tensor:
    """For a schedule that changes geometrically as `progress` goes from 0 to 1."""
    return first * (last / first) ** progress


def gap_gradient(probe: Probe, rival: Tensor, leader: Tensor, widths: Tensor) -> Tensor:
    """∇(f_rival − f_leader)"""
    return gradient_of(probe, probe.gap_weights(rival, leader), widths)


def gradient_of(probe: Probe, class_weights: Tensor, widths: Tensor) -> Tensor:
    """NaN where no attempt finds one."""
    w = probe.gradient(class_weights, widths)
    for seed, (distance, width) in enumerate(ESCAPES):
        if not (rows := where_true(~_usable(w))):
            return w
        nearby = probe[rows].shifted(distance * noise.uniform(w.shape[1:], w.device, seed).sign())
        w[rows] = nearby.gradient(class_weights[rows], widths[rows].maximum(width * _rms(nearby)))
    return torch.where(per_image(_usable(w)), w, torch.nan)


def gradient_through(
    distortions: Sequence[Distortion], batch: Batch, probe: Probe, settings: Settings, look_ahead: float
) -> tuple[Tensor, Tensor]:
    """The loss's gradient at the current point if the model sees it distorted, and the logits there."""
    levels = batch.point.seen.detach().requires_grad_()
    with torch.enable_grad():
        seen = reduce(lambda picture, distort: distort(picture), distortions, levels)
    there = probe.moved_to(seen)
    tau = widths(batch.clean, there, torch.full_like(batch.point.cap, look_ahead))
    w = gradient_of(there, loss_weights(batch, there.logits, settings), tau)
    return torch.autograd.grad(seen, levels, w)[0] * batch.clean.region, there.logits


def _rms(probe: Probe) -> Tensor:
    return probe.activations.square().mean(2).sqrt() + 1e-12


def _usable(w: Tensor) -> Tensor:
    length = w.flatten(1).norm(dim=1)
    return length.isfinite() & (length > 1e-17)  # below this, sums of squares underflow

"""The gradient that `fast` and refinement follow: smoothed, and sought nearby where the model is flat."""

import torch
from torch import Tensor

from ... import noise
from ...network.probe import Probe
from ..batch import Clean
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


def gap_gradient(probe: Probe, rival: Tensor, leader: Tensor, widths: Tensor) -> Tensor:
    """∇(f_rival − f_leader), or NaN where no attempt finds one."""
    w = probe.gap_gradient(rival, leader, widths)
    for seed, (distance, width) in enumerate(ESCAPES):
        if not (rows := where_true(~_usable(w))):
            return w
        nearby = probe[rows].shifted(distance * noise.uniform(w.shape[1:], w.device, seed).sign())
        w[rows] = nearby.gap_gradient(rival[rows], leader[rows], widths[rows].maximum(width * _rms(nearby)))
    return torch.where(per_image(_usable(w)), w, torch.nan)


def _rms(probe: Probe) -> Tensor:
    return probe.activations.square().mean(2).sqrt() + 1e-12


def _usable(w: Tensor) -> Tensor:
    length = w.flatten(1).norm(dim=1)
    return length.isfinite() & (length > 1e-17)  # below this, sums of squares underflow

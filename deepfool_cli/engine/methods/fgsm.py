"""The paper's baseline: one step of ε along the sign of the loss's gradient, with the least ε that fools."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...classifier.network import Probe
from ..batch import Batch, per_image, where_true
from .boundary import check_gradient
from .stage import Stage

GROWTH = 1.5
FLOAT_TOLERANCE = 1e-3
SATURATING = 1e20  # r is so long that the cap alone sets each value: clip(r, ±ε) = ε sign(w)


class Fgsm(Stage):
    """ε is `batch.cap`. After the one gradient, it is bracketed and bisected with forward passes only."""

    def finished(self, batch: Batch) -> Tensor:
        low, high = self._bracket(batch)
        tolerance = 1 if self.settings.on_grid else FLOAT_TOLERANCE * low + 1e-6
        return (batch.stage_steps > 0) & ((high - low <= tolerance) | (low >= 255))

    def step(self, batch: Batch, probe: Probe) -> None:
        first = batch.stage_steps == 0
        low, high = self._bracket(batch)
        batch.low, batch.high = torch.where(first, 0, low), torch.where(first, torch.inf, high)
        batch.cap = torch.where(high.isinf(), low * GROWTH, (low + high) / 2)

        if len(rows := where_true(first)):
            w = torch.ones_like(batch.x)
            w[rows] = probe[rows].gradient(self._loss_weights(batch, probe.logits)[rows])
            linear_guess = (batch.gaps.amin(1) + batch.margin) / w.flatten(1).abs().sum(1)
            check_gradient(batch, w)
            batch.r[rows] = (w / per_image(w.flatten(1).abs().amax(1)))[rows] * SATURATING
            batch.cap[rows] = linear_guess[rows] / GROWTH
            batch.iterations[rows] = batch.gradients[rows] = 1
        batch.cap = (batch.cap.ceil() if self.settings.on_grid else batch.cap).clamp_max(255)

    def _bracket(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return torch.where(batch.fooled, batch.low, batch.cap), torch.where(batch.fooled, batch.cap, batch.high)

    def _loss_weights(self, batch: Batch, logits: Tensor) -> Tensor:
        """The cross-entropy's gradient in the logits, divided by 1 − p so that it cannot underflow."""
        targeted = self.settings.target is not None
        own = one_hot(batch.rivals[:, 0] if targeted else batch.clean_class, logits.shape[1])
        away = logits.masked_fill(own.bool(), -torch.inf).softmax(1) - own
        return -away if targeted else away

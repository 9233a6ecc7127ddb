"""Steps that are sized for the pixels that can really be written.

A float DeepFool step is far below one grey level a value, so rounding erases it. Here the sum of steps r
keeps growing unrounded, and each step is lengthened until round(r) closes the gap. Values with large,
steady gradients cross the rounding threshold first, which is where a grey level buys the most.
"""

from functools import cache

import torch
from torch import Tensor

from ..settings import Settings
from .batch import Batch, per_image

BISECTIONS = 12
SEARCH_RANGE = 256  # how far past its first guesses a step's length may be
DITHER = 0.03


class LinearModel:
    """The logits that the gradient `w` promises for a perturbation, once it is rounded and clipped."""

    def __init__(self, batch: Batch, w: Tensor, settings: Settings) -> None:
        self._batch, self._on_grid = batch, settings.on_grid
        self._w = w
        self._file_w = self._into_file(w)
        self._weight = 1.0 if batch.sample_weight is None else batch.sample_weight
        self._source = batch.x if batch.sample is None else batch.sample
        self._file_r = self._into_file(batch.r)
        self.gain_now = self._gain(self._file_r.clone(), *self._bounds(batch.cap))

    def advance(self, wanted: Tensor, keep: Tensor) -> Tensor:
        """The new r: `keep` times the old, plus the shortest step along w that gains `wanted` more logits."""
        # Equal gradients would all cross the threshold together, and change far more values than needed.
        dither = _dither(self._w.shape[1:], self._w.device) if self._on_grid else 1
        step = self._w * dither
        file_step = step if self._batch.sample is None else self._into_file(step)
        start = self._file_r * per_image(keep)
        length = self._least(start, file_step, self._batch.cap, self.gain_now + wanted, self._on_grid)
        return torch.addcmul(self._batch.r * per_image(keep), step, per_image(length))

    def least_cap(self, wanted: Tensor) -> Tensor:
        """The least L∞ bound within which some perturbation gains `wanted` more logits."""
        no_cap = torch.full_like(wanted, 255)
        start = torch.zeros_like(self._file_w)
        return self._least(start, self._file_w.sign(), no_cap, self.gain_now + wanted, False).clamp_max(255)

    def _least(self, start: Tensor, step: Tensor, cap: Tensor, goal: Tensor, rounded: bool) -> Tensor:
        """The least t at which start + t * step gains `goal`. The gain never falls as t grows."""
        bounds = self._bounds(cap)
        point = torch.empty_like(start)

        def gain(t: Tensor) -> Tensor:
            return self._gain(torch.addcmul(start, step, per_image(t), out=point), *bounds, rounded)

        # Two guesses: the length in unclipped floats, and the one that moves the first value a level.
        unrounded = (goal.abs() / self._dot(step)).clamp_min(1e-30)
        one_level = 1 / step.flatten(1).abs().amax(1) if rounded else unrounded
        low = torch.minimum(unrounded, one_level) / SEARCH_RANGE
        high = torch.maximum(unrounded, one_level) * SEARCH_RANGE
        for _ in range(BISECTIONS):
            middle = low * (high / low).sqrt()
            enough = gain(middle) >= goal
            low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
        if rounded:
            return high
        below, above = gain(low), gain(high)
        return torch.lerp(low, high, ((goal - below) / (above - below)).nan_to_num(1).clamp(0, 1))

    def _gain(self, r: Tensor, lowest: Tensor, highest: Tensor, rounded: bool | None = None) -> Tensor:
        """Overwrites `r`."""
        if self._on_grid if rounded is None else rounded:
            r.round_()
        return self._dot(r.clamp_(lowest, highest))

    def _dot(self, r: Tensor) -> Tensor:
        return (self._file_w * r).sum((1, 2, 3)) * self._weight

    def _bounds(self, cap: Tensor) -> tuple[Tensor, Tensor]:
        cap = per_image(cap.ceil() if self._on_grid else cap)
        return -torch.minimum(self._source, cap), torch.minimum(255 - self._source, cap)

    def _into_file(self, values: Tensor) -> Tensor:
        rows, columns = self._batch.sample_rows, self._batch.sample_columns
        return values if rows is None or columns is None else rows[:, None] @ values @ columns[:, None].mT


@cache
def _dither(shape: torch.Size, device: torch.device) -> Tensor:
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return (1 + DITHER * (2 * noise - 1)).to(device)

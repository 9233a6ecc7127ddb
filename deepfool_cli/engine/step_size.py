"""Steps that are sized for the pixels that can really be written.

A float DeepFool step is far below one grey level a value, so rounding erases it. Here the sum of steps r
keeps growing unrounded, and each step is lengthened until round(r) closes the gap. Values with large,
steady gradients cross the rounding threshold first, which is where a grey level buys the most.
"""

import torch
from torch import Tensor

from . import noise
from .batch import Batch
from .files import levels
from .rows import per_image

NO_CAP = 255.0
BISECTIONS = 12
SEARCH_RANGE = 256  # how far past its first guesses a step's length may be
DITHER = 0.03


class StepSizer:
    """Sizes a step by its gain: the logits w · r that the gradient promises, once r is rounded and clipped.

    Gains are counted from the current point.
    """

    def __init__(self, batch: Batch, w: Tensor, on_grid: bool) -> None:
        self._r, self.w, self.on_grid = batch.point.r, w, on_grid
        # The model sees a crop, or a JPEG's own pixels, as they are. Only a resize needs the subsets.
        resized = any(source.canvas and source.canvas.resizes for source in batch.clean.sources)
        self._subsets = batch.clean.pixel_subsets if resized else None
        self._x, self.resized = batch.clean.x, batch.clean.resized
        self._source = batch.clean.x if self._subsets is None else self._subsets.pixels
        self._file_w, self._file_r = self._into_file(w), self._into_file(self._r)
        self._weighted_w = w if self._subsets is None else self._file_w * per_image(self._subsets.weight)
        if not any(source.canvas for source in batch.clean.sources):
            self.gain_so_far = self._dot(batch.point.seen - self._x)
        else:
            self.gain_so_far = self._gain(self._file_r.clone(), self._bounds(batch.point.cap), on_grid)

    def step(self, heading: Tensor, gain: Tensor, keep: Tensor, cap: Tensor) -> Tensor:
        """clip(keep r + t heading), for the least t that has this gain."""
        # Equal gradients would all cross the threshold together, and change far more values than needed.
        step = heading * (1 + DITHER * noise.uniform(heading.shape[1:], heading.device)) if self.on_grid else heading
        bounds, kept = self._bounds(cap), self._r * per_image(keep)
        if self._subsets is None:
            return kept.addcmul_(step, per_image(self._least(kept, step, bounds, gain, self.on_grid))).clamp_(*bounds)
        t = self._least(self._file_r * per_image(keep), self._into_file(step), bounds, gain, self.on_grid)
        r = kept.addcmul_(step, per_image(t))
        # What is clipped off is dropped, or it would take many steps to unwind. A resize blurs r on its way
        # into the file, so there r and the file's bounds are not alike.
        clipped = r.clamp(*levels.bounds(self._x, per_image(cap), self.on_grid))
        return torch.where(per_image(self.resized), r, clipped)

    def least_cap(self, gain: Tensor) -> Tensor:
        """The least L∞ bound within which some perturbation has this gain."""
        start, no_cap = torch.zeros_like(self._file_w), torch.full_like(gain, NO_CAP)
        return self._least(start, self._file_w.sign(), self._bounds(no_cap), gain, rounded=False).clamp_max(NO_CAP)

    def _least(self, start: Tensor, step: Tensor, bounds: tuple[Tensor, Tensor], gain: Tensor, rounded: bool) -> Tensor:
        """The least t at which start + t * step has this gain. The gain never falls as t grows."""
        goal, point = self.gain_so_far + gain, torch.empty_like(start)

        def gain_at(t: Tensor) -> Tensor:
            return self._gain(torch.addcmul(start, step, per_image(t), out=point), bounds, rounded)

        # Two guesses: the length in unclipped floats, and the one that moves the first value a level.
        unrounded = (goal.abs() / self._dot(step.clone())).clamp_min(1e-30)
        one_level = 1 / step.flatten(1).abs().amax(1) if rounded else unrounded
        low = torch.minimum(unrounded, one_level) / SEARCH_RANGE
        high = torch.maximum(unrounded, one_level) * SEARCH_RANGE
        for _ in range(BISECTIONS if rounded else BISECTIONS - 4):  # in floats, the secant below does the rest
            middle = low * (high / low).sqrt()
            enough = gain_at(middle) >= goal
            low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
        if rounded:
            return high
        below, above = gain_at(low), gain_at(high)
        return torch.lerp(low, high, ((goal - below) / (above - below)).nan_to_num(1).clamp(0, 1))

    def _gain(self, r: Tensor, bounds: tuple[Tensor, Tensor], rounded: bool) -> Tensor:
        """Overwrites `r`."""
        return self._dot(levels.change(r, *bounds, rounded))

    def _dot(self, r: Tensor) -> Tensor:
        """Overwrites `r`."""
        return r.mul_(self._weighted_w).sum((1, 2, 3))

    def _bounds(self, cap: Tensor) -> tuple[Tensor, Tensor]:
        return levels.bounds(self._source, per_image(cap), self.on_grid)

    def _into_file(self, values: Tensor) -> Tensor:
        return values if self._subsets is None else self._subsets.carry(values)

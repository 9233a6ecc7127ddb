"""Steps that are sized for the pixels that can really be written.

A float DeepFool step is far below one grey level a value, so rounding erases it. Here the sum of steps r
keeps growing unrounded, and each step is lengthened until round(r) closes the gap. Values with large,
steady gradients cross the rounding threshold first, which is where a grey level buys the most.
"""

import torch
from torch import Tensor

from ... import noise
from ..batch import Batch
from ..records import per_image
from .space import Bounds, Space
from .subset import Subsets

NO_CAP = 255.0
BISECTIONS = 12
SEARCH_RANGE = 256  # how far past its first guesses a step's length may be
DITHER = 0.03


def dithered(r: Tensor) -> Tensor:
    """Or equal values would all cross the rounding threshold together."""
    return r * (1 + DITHER * noise.uniform(r.shape[1:], r.device))


class StepSizer:
    """Sizes a step by its gain: the logits w · r that the gradient promises, once r is rounded and clipped.

    Gains are counted from the current point.
    """

    def __init__(self, batch: Batch, w: Tensor, space: Space) -> None:
        clean, point = batch.clean, batch.point
        self.w, self.space, self.resized = w, space, clean.resized
        self._x, self._r = clean.x, point.r
        # The model sees a crop, or a JPEG's own pixels, as they are. Only a resize needs the subsets.
        self._carry, self._source, self._file_w, self._file_r = None, clean.x, w, point.r
        if any(source.canvas and source.canvas.resizes for source in clean.sources):
            subsets = Subsets([source.pixel_subset for source in clean.sources], w.device)
            self._carry, self._source = subsets.carried, subsets.pixels
            self._file_w = self._carry(w) * per_image(subsets.weight)
            self._file_r = self._carry(point.r)
        self._gain_so_far = self._gain(self._file_r.clone(), self._bounds(point.cap), space)

    def step(self, heading: Tensor, gain: Tensor, keep: Tensor, cap: Tensor) -> Tensor:
        """clip(keep r + t heading), for the least t that has this gain.

        What is clipped off is dropped, or it would take many steps to unwind.
        """
        bounds, kept = self._bounds(cap), self._r * per_image(keep)
        heading = dithered(heading) if self.space.on_grid else heading
        if not self._carry:
            t = self._least(kept, heading, bounds, gain, self.space)
            return kept.addcmul_(heading, per_image(t)).clamp_(*bounds)
        t = self._least(self._file_r * per_image(keep), self._carry(heading), bounds, gain, self.space)
        r = kept.addcmul_(heading, per_image(t))
        # A resize blurs r on its way into the file, so there the file's bounds say little about r.
        return torch.where(per_image(self.resized), r, r.clamp(*self.space.bounds(self._x, per_image(cap))))

    def least_cap(self, gain: Tensor) -> Tensor:
        """The least L∞ bound within which some perturbation has this gain."""
        start, no_cap = torch.zeros_like(self._file_w), torch.full_like(gain, NO_CAP)
        in_floats = Space(self.space.order)
        return self._least(start, self._file_w.sign(), self._bounds(no_cap), gain, in_floats).clamp_max(NO_CAP)

    def _least(self, start: Tensor, step: Tensor, bounds: Bounds, gain: Tensor, space: Space) -> Tensor:
        """The least t at which start + t * step has this gain. The gain never falls as t grows."""
        goal, point = self._gain_so_far + gain, torch.empty_like(start)

        def gain_at(t: Tensor) -> Tensor:
            return self._gain(torch.addcmul(start, step, per_image(t), out=point), bounds, space)

        # Two guesses: the length in unclipped floats, and the one that moves the first value a level.
        unrounded = (goal.abs() / self._dot(step.clone())).clamp_min(1e-30)
        one_level = 1 / step.flatten(1).abs().amax(1) if space.on_grid else unrounded
        low = torch.minimum(unrounded, one_level) / SEARCH_RANGE
        high = torch.maximum(unrounded, one_level) * SEARCH_RANGE
        for _ in range(BISECTIONS if space.on_grid else BISECTIONS - 4):  # in floats, the secant below does the rest
            middle = low * (high / low).sqrt()
            enough = gain_at(middle) >= goal
            low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
        if space.on_grid:
            return high
        below, above = gain_at(low), gain_at(high)
        return torch.lerp(low, high, ((goal - below) / (above - below)).nan_to_num(1).clamp(0, 1))

    def _gain(self, r: Tensor, bounds: Bounds, space: Space) -> Tensor:
        """Overwrites `r`."""
        return self._dot(space.rounded(r).clamp_(*bounds))

    def _dot(self, r: Tensor) -> Tensor:
        """Overwrites `r`."""
        return r.mul_(self._file_w).sum((1, 2, 3))

    def _bounds(self, cap: Tensor) -> Bounds:
        return self.space.bounds(self._source, per_image(cap))

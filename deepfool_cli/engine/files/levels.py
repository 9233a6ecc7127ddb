"""What is left of a perturbation in a file: it is rounded, capped, and clipped to valid pixels."""

from torch import Tensor


def bounds(source: Tensor, cap: Tensor, on_grid: bool) -> tuple[Tensor, Tensor]:
    """The least and the greatest change that each value of `source` can take."""
    cap = cap.ceil() if on_grid else cap
    return -source.minimum(cap), (255 - source).minimum(cap)


def change(r: Tensor, lowest: Tensor, highest: Tensor, on_grid: bool) -> Tensor:
    """Overwrites `r`."""
    return (r.round_() if on_grid else r).clamp_(lowest, highest)


def written(source: Tensor, r: Tensor, cap: Tensor, on_grid: bool) -> Tensor:
    """source + change(r), without the bounds of each value, which a large photo has no time for. Overwrites `r`."""
    cap = cap.ceil() if on_grid else cap
    # Two passes, since torch does not vectorise a clamp between broadcast bounds.
    return (r.round_() if on_grid else r).clamp_min_(-cap).clamp_max_(cap).add_(source).clamp_(0, 255)

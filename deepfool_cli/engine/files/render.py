"""From each image's r to its next point: the file, its norms, and what the model sees of it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ..batch import Batch, Fault, per_image

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # `map`, or a thread pool's


def render(batch: Batch, on_grid: bool, spread: Spread) -> None:
    if (failed := batch.fault != Fault.NONE).any():  # their steps may not be numbers
        batch.r[failed] = batch.cap[failed] = 0
    cap = batch.cap.ceil() if on_grid else batch.cap
    change = (batch.r.round() if on_grid else batch.r).clamp(-per_image(cap), per_image(cap))
    batch.seen = change.add_(batch.x).clamp_(0, 255)
    change = (batch.seen - batch.x).flatten(1)
    batch.l2, batch.linf = change.norm(dim=1), change.abs().amax(1)

    canvases = {row: source.canvas for row, source in enumerate(batch.sources) if source.canvas and on_grid}
    if not canvases:
        return
    r, caps, rows = batch.r.cpu(), cap.tolist(), list(canvases)
    renderings = list(spread(lambda row: canvases[row].render(r[row], caps[row]), rows))
    for row, rendering in zip(rows, renderings, strict=True):
        batch.renderings[row] = rendering
    seen = torch.from_numpy(np.stack([rendering.seen for rendering in renderings]))
    batch.seen[rows] = seen.to(batch.seen.device).permute(0, 3, 1, 2).float()
    batch.l2[rows] = batch.l2.new_tensor([rendering.l2 for rendering in renderings])
    batch.linf[rows] = batch.linf.new_tensor([rendering.linf for rendering in renderings])

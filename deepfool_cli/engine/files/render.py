"""From each image's step to its next point: the file, its norms, and what the model sees of it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..batch import Clean, Point
from ..records import per_image
from .canvas import Rendering
from .levels import written
from .subset import stacked

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # `map`, or a thread pool's


def render(
    clean: Clean, r: Tensor, cap: Tensor, on_grid: bool, writable: bool, in_own_pixels: bool, spread: Spread
) -> Point:
    # The model's own preprocessing can give values beyond black or white, and clipping those would be a change.
    valid = clean.x.clamp(0, 255) if any(source.overshoots for source in clean.sources) else clean.x
    seen = written(valid, r.clone(), per_image(cap), on_grid)
    seen = seen if valid is clean.x else seen.add_(clean.x - valid)
    change = (seen - clean.x).flatten(1)
    l2, linf = change.norm(dim=1), change.abs().amax(1)

    files: dict[int, Rendering] = {}
    if canvases := {row: source.canvas for row, source in enumerate(clean.sources) if source.canvas and writable}:
        cpu_r, cpu_cap, rows = r.cpu(), cap.cpu(), list(canvases)
        rendered = spread(lambda row: canvases[row].render(cpu_r[row], cpu_cap[row], in_own_pixels), rows)
        files = dict(zip(rows, rendered, strict=True))
        seen[rows] = stacked([file.seen for file in files.values()], seen.device).permute(0, 3, 1, 2)
        l2[rows] = l2.new_tensor([file.l2 for file in files.values()])
        linf[rows] = linf.new_tensor([file.linf for file in files.values()])
    renderings = [files.get(row) for row in range(len(r))]
    return Point(r, cap, seen, renderings, l2, linf, torch.full_like(cap, writable).bool())

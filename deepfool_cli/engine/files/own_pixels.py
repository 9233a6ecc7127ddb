"""A perturbation of the pixels that a radius is measured in: the model's input, or a file that has fewer.

A small file's values lie at the start of a tensor with the shape of the model's input, so files of any size share a
batch.
"""

import torch
from torch import Tensor

from ..batch import Clean, Point
from .canvas import Canvas

Room = tuple[Tensor, Tensor]  # the least and the greatest change that each value can take


def room(clean: Clean) -> Room:
    lowest = -clean.x.clamp(0, 255)
    highest = 255 + lowest
    for row, canvas in _small_files(clean):
        source = canvas.source()
        lowest[row], highest[row] = _packed(-source, clean.x[row]), _packed(255 - source, clean.x[row])
    return lowest, highest


def change(clean: Clean, point: Point) -> Tensor:
    """Of a point from any stage."""
    r = point.seen - clean.x
    for row, canvas in _small_files(clean):
        if rendering := point.renderings[row]:
            r[row] = _packed(torch.from_numpy(rendering.pixels).permute(2, 0, 1) - canvas.source(), r[row])
    return r


def gradient(clean: Clean, w: Tensor) -> Tensor:
    """From the one at the model's input, up to a factor."""
    if files := _small_files(clean):
        on_cpu, w = w.cpu(), w.clone()
        for row, canvas in files:
            w[row] = _packed(canvas.carried(on_cpu[row]), w[row])
    return w


def _small_files(clean: Clean) -> list[tuple[int, Canvas]]:
    return [(row, source.canvas) for row, source in enumerate(clean.sources) if source.canvas]


def _packed(values: Tensor, like: Tensor) -> Tensor:
    flat = like.new_zeros(like.numel())
    flat[: values.numel()] = values.flatten().to(like.device)
    return flat.view(like.shape)

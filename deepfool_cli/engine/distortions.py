"""Random changes to what the model sees. A perturbation that follows the gradients through them outlasts them.

Each image meets the same evenly spread series of draws, so nothing depends on its batch.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torch.quasirandom import SobolEngine

from ..data import uploads
from ..data.decode import LUMA
from ..network.probe import Probe
from ..settings import Service
from .batch import Batch
from .spaces.canvas import Canvas
from .spaces.space import Map

Distortion = Callable[[Tensor], Tensor]

SERIES, NUMBERS = 256, 8
# What is left of a small change after an upload is about a Gaussian blur of it, with this width in the upload's pixels.
JPEG_BLUR, RESIZE_BLUR = (1.0, 2.0), 0.4  # JPEG's is of brightness, and of colour
LEAST_BLUR = 0.3  # in the model's pixels
TURN, ZOOM, SHIFT = 0.25, 0.3, 0.15  # the most: in radians, as a logarithm, and in half sides


def _draws(batch: Batch, probe: Probe) -> Tensor:
    """[N, NUMBERS], each from 0 to 1. Each gradient that an image takes has its own."""
    return _series()[(batch.cost.gradients + probe.gradients_taken).cpu() % SERIES]


@cache
def _series() -> Tensor:
    with torch.device("cpu"):
        return SobolEngine(NUMBERS, scramble=True, seed=0).draw(SERIES, dtype=torch.float32)


def warp(batch: Batch, probe: Probe) -> Distortion:
    """Turns, zooms and shifts the picture. What fools one model in all such views is not a quirk of that model."""
    drawn = _draws(batch, probe)

    def distort(levels: Tensor) -> Tensor:
        turn, zoom, right, down, *_ = (2 * drawn - 1).to(levels.device).T
        cos, sin = (ZOOM * zoom).exp() * torch.stack([(TURN * turn).cos(), (TURN * turn).sin()])
        matrices = torch.stack([cos, -sin, SHIFT * right, sin, cos, SHIFT * down], 1).view(-1, 2, 3)
        return grid_sample(levels, affine_grid(matrices, list(levels.shape), False), align_corners=False)

    return distort


def upload(batch: Batch, probe: Probe, service: Service, harshest: bool, run_each: Map) -> Distortion:
    """Forward, each file goes through the real resize and codec. Backward, the gradient goes through their blur."""
    canvases = [source.canvas for source in batch.clean.sources if source.canvas]
    files = [file or canvas.picture for file, canvas in zip(batch.point.renderings, canvases, strict=True)]
    drawn = _draws(batch, probe)[:, -uploads.RANDOM_NUMBERS :] * (not harshest)
    sent = [uploads.drawn(service, numbers) for numbers in drawn.tolist()]
    real = torch.stack(list(run_each(Canvas.uploaded_view, canvases, [file.pixels for file in files], sent)))

    def distort(levels: Tensor) -> Tensor:
        blurred = torch.stack(list(map(_blurred, levels, canvases, sent, strict=True)))
        return real.to(levels.device) + (blurred - blurred.detach())

    return distort


def _blurred(levels: Tensor, canvas: Canvas, sent: uploads.Upload) -> Tensor:
    brightness = levels
    if len(levels) == len(LUMA):
        brightness = (levels * levels.new_tensor(LUMA)[:, None, None]).sum(0, keepdim=True)
    parts = zip((brightness, levels - brightness), JPEG_BLUR, strict=True)
    blurred = torch.zeros_like(levels)
    for part, jpeg_blur in parts:
        sigma = (RESIZE_BLUR**2 * (sent.factor < 1) + jpeg_blur**2 * bool(sent.quality)) ** 0.5
        rows, columns = (matrix.to(levels.device) for matrix in _blurs(canvas, sent, sigma))
        blurred = blurred + rows @ part @ columns.T
    return blurred


def _blurs(canvas: Canvas, sent: uploads.Upload, sigma: float) -> list[Tensor]:
    """For each axis, from the file's crop to the upload's, which lies a little apart since sizes are rounded."""
    size, steps, matrices = sent.size(*canvas.picture.pixels.shape[:2]), canvas.preprocessing, []
    axes = zip(size, steps.resized(*size), steps.window(*size), canvas.resized, canvas.window, strict=True)
    for length, resized, window, own_resized, own_window in axes:
        centres = (torch.arange(window.start, window.stop, device="cpu") + 0.5) * own_resized / resized
        apart = centres[:, None] - (torch.arange(own_window.start, own_window.stop, device="cpu") + 0.5)
        width = max(sigma * own_resized / length, LEAST_BLUR)
        matrices.append((-0.5 * (apart / width).square()).clamp_min(-30).softmax(1))
    return matrices

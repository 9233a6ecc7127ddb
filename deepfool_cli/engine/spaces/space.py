"""What is left of a perturbation r in a file: it is carried through the resize, rounded, capped and clipped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...settings import Settings
from ..batch import Clean, Point
from ..records import per_image
from .canvas import Canvas, Rendering
from .subset import stacked

Map = Callable[..., Iterable[Any]]  # `map`, or a thread pool's
Bounds = tuple[Tensor, Tensor]  # the least and the greatest change that each value can take


@dataclass(frozen=True)
class Space:
    """In floats, with r in the shape of the model's input."""

    order: float  # of the norm
    on_grid: ClassVar[bool] = False

    def rounded(self, r: Tensor) -> Tensor:
        """Overwrites `r`."""
        return r

    def usable(self, cap: Tensor) -> Tensor:
        return cap

    def bounds(self, source: Tensor, cap: Tensor) -> Bounds:
        cap = self.usable(cap)
        return -source.minimum(cap), (255 - source).minimum(cap)

    def room(self, clean: Clean) -> Bounds:
        """For r."""
        valid = clean.x.clamp(0, 255)
        return -valid * clean.region, (255 - valid) * clean.region

    def change(self, clean: Clean, point: Point) -> Tensor:
        """The r that gives this point."""
        return point.r

    def gradient(self, clean: Clean, w: Tensor) -> Tensor:
        """For r, from the one at the model's input, up to a factor."""
        return w

    def progress(self, point: Point) -> Tensor:
        """A size that falls with every improvement."""
        return point.size

    def distance(self, clean: Clean, point: Point) -> Tensor:
        """What is reported: with pixels in [0, 1], on whichever of the file and the model's input has fewer."""
        at_model = (point.seen - clean.x).flatten(1).double()
        at_model = at_model.norm(dim=1) if self.order == 2 else at_model.abs().amax(1)
        enlargement = at_model.new_tensor([source.enlargement for source in clean.sources])
        # Where only the enlarged crop was perturbed, take the same change a pixel.
        per_pixel = at_model / enlargement ** (1 / self.order)
        return torch.where(clean.resized & (enlargement > 1), point.size, per_pixel) / 255

    def render(self, clean: Clean, r: Tensor, cap: Tensor, writable: bool, run_each: Map) -> Point:
        """Only a point that is `writable`, in the run's format, goes through its file."""
        # The model's own preprocessing can give values beyond black or white, and clipping those would be a change.
        valid = clean.x.clamp(0, 255) if any(source.overshoots for source in clean.sources) else clean.x
        seen = self._written(valid, r * clean.region, per_image(cap))
        seen = seen if valid is clean.x else seen.add_(clean.x - valid)
        change = (seen - clean.x).flatten(1)
        l2, linf = change.norm(dim=1), change.abs().amax(1)

        files: dict[int, Rendering] = {}
        if canvases := _canvases(clean) if writable else {}:
            cpu_r, cpu_cap, rows = r.cpu(), cap.cpu(), list(canvases)
            rendered = run_each(lambda row: self._file(canvases[row], cpu_r[row], cpu_cap[row]), rows)
            files = dict(zip(rows, rendered, strict=True))
            seen[rows] = stacked([file.seen for file in files.values()], seen.device).permute(0, 3, 1, 2)
            l2[rows] = l2.new_tensor([file.l2 for file in files.values()])
            linf[rows] = linf.new_tensor([file.linf for file in files.values()])
        renderings, size = list(map(files.get, range(len(r)))), l2 if self.order == 2 else linf
        return Point(r, cap, seen, renderings, l2, linf, size, torch.full_like(cap, writable).bool())

    def _written(self, source: Tensor, r: Tensor, cap: Tensor) -> Tensor:
        """Without the `bounds` of each value, which a large photo has no time for. Overwrites `r`."""
        cap = self.usable(cap)
        # Two passes, since torch does not vectorise a clamp between broadcast bounds.
        return self.rounded(r).clamp_min_(-cap).clamp_max_(cap).add_(source).clamp_(0, 255)

    def _file(self, canvas: Canvas, r: Tensor, cap: Tensor) -> Rendering:
        """In floats, only a small file is more than the model's input."""
        source = canvas.source()
        file = self._written(source, canvas.confined(self._in_file(canvas, r)), cap)
        pixels, change = file.permute(1, 2, 0).contiguous().numpy(), file - source
        seen = canvas.preprocessing.view(pixels)
        return Rendering(pixels, None, seen, float(change.norm()), float(change.abs().max()))

    def _in_file(self, canvas: Canvas, r: Tensor) -> Tensor:
        return canvas.carried(r)


class Grid(Space):
    """In 8-bit pixels."""

    on_grid = True

    def rounded(self, r: Tensor) -> Tensor:
        return r.round_()

    def usable(self, cap: Tensor) -> Tensor:
        return cap.ceil()

    def progress(self, point: Point) -> Tensor:
        """L∞ moves in whole levels. Changing fewer values is the progress in between."""
        return point.size if self.order == 2 else point.size + point.l2 / point.r[0].numel() ** 0.5

    def _file(self, canvas: Canvas, r: Tensor, cap: Tensor) -> Rendering:
        return canvas.render(r, lambda source, change: self._written(source, change, cap))


class OwnPixels(Space):
    """In floats, with r in the pixels that a radius is measured in: the model's input, or a file that has fewer.

    A small file's values lie at the start of a tensor with the shape of the model's input, so any sizes share a batch.
    """

    def room(self, clean: Clean) -> Bounds:
        lowest, highest = super().room(clean)
        for row, canvas in _canvases(clean).items():
            source = canvas.source()
            lowest[row] = _packed(canvas.confined(-source), clean.x[row])
            highest[row] = _packed(canvas.confined(255 - source), clean.x[row])
        return lowest, highest

    def change(self, clean: Clean, point: Point) -> Tensor:
        """Of a point from any space."""
        r = point.seen - clean.x
        for row, canvas in _canvases(clean).items():
            if rendering := point.renderings[row]:
                r[row] = _packed(torch.from_numpy(rendering.pixels).permute(2, 0, 1) - canvas.source(), r[row])
        return r

    def gradient(self, clean: Clean, w: Tensor) -> Tensor:
        if canvases := _canvases(clean):
            on_cpu, w = w.cpu(), w.clone()
            for row, canvas in canvases.items():
                w[row] = _packed(canvas.carried(on_cpu[row]), w[row])
        return w

    def _in_file(self, canvas: Canvas, r: Tensor) -> Tensor:
        height, width, channels = canvas.picture.pixels.shape
        return r.flatten()[: channels * height * width].view(channels, height, width).clone()


def space_for(settings: Settings) -> Space:
    """That of the run's files."""
    return (Grid if settings.on_grid else Space)(float(settings.norm))


def _canvases(clean: Clean) -> dict[int, Canvas]:
    return {row: source.canvas for row, source in enumerate(clean.sources) if source.canvas}


def _packed(values: Tensor, like: Tensor) -> Tensor:
    flat = like.new_zeros(like.numel())
    flat[: values.numel()] = values.flatten().to(like.device)
    return flat.view(like.shape)

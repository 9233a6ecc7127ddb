"""A file that differs from what the model sees of it, because of resizing, cropping or JPEG coding.

The attack keeps its perturbation r in the shape of the model's input. The resize is linear and separable,
so its transpose carries r into the file: rows @ r @ columnsᵀ. The file then goes through the real
preprocessing, so each verdict is on the pixels that a user will load.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, pad

from ...data import encode
from ...data.decode import Picture, Pixels, read, to_pillow, to_pixels
from ...data.masks import EVERYWHERE, Region
from ...data.preprocessing import Preprocessing
from ...data.uploads import Upload
from ...errors import ImageError
from .subset import Band, PixelSubset

STRIP_VALUES = 1 << 17  # large pictures are handled in strips that stay in the cache


@dataclass(frozen=True)
class Rendering:
    pixels: NDArray[Any]  # the file, decoded, in grey levels
    data: bytes | None  # the file itself, where encoding it is lossy
    seen: NDArray[Any]
    l2: float
    linf: float


@dataclass(frozen=True)
class Axis:
    span: slice  # the file's rows, or columns, that reach the crop
    resize_transpose: Tensor  # [span, crop], scaled so that grey levels stay grey levels
    band: Band  # the same
    subset: NDArray[np.intp]
    subset_band: Band  # the subset's part of it, padded with zeros to the crop's length
    subset_weight: float


@lru_cache(maxsize=32)
def axis(length: int, resized: int, start: int, crop: int, interpolation: str, antialias: bool) -> Axis:
    scale = length / resized
    stretch = max(scale, 1) if antialias else 1  # antialiasing widens the kernel
    radius = stretch * (1 if interpolation == "bilinear" else 2)
    centres = (torch.arange(start, start + crop, dtype=torch.float64, device="cpu") + 0.5) * scale
    span = slice(max(0, math.floor(centres[0] - radius)), min(length, math.ceil(centres[-1] + radius)))
    t = ((torch.arange(span.start, span.stop, device="cpu")[:, None] + 0.5 - centres) / stretch).abs().float()
    if interpolation == "bilinear":
        kernel = (1 - t).clamp_min(0)
    else:  # Keys' cubic with a = −0.5, as in Pillow
        kernel = torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2) * (t < 2)
    in_picture = (centres > 0) & (centres < length)  # a crop can be larger than the resize
    resize_transpose = torch.where(in_picture, kernel * (min(scale, stretch) / kernel.sum(0)), 0)

    count = min(crop, len(resize_transpose))
    # One from each stretch, at a random place in it: a regular pattern could lock onto the kernel's.
    edges = np.arange(count + 1) * len(resize_transpose) // count
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    band = Band.of(resize_transpose)
    return Axis(
        span,
        resize_transpose,
        band,
        np.pad(chosen, (0, crop - count)) + span.start,
        Band._make(np.pad(part[chosen], ((0, crop - count), (0, 0))) for part in band),
        len(resize_transpose) / count / min(scale, stretch),
    )


class Canvas:
    def __init__(
        self, picture: Picture, preprocessing: Preprocessing, quality: int | None = None, region: Region = EVERYWHERE
    ) -> None:
        """With a `quality`, the file is a JPEG."""
        self.picture, self.preprocessing, self.quality, self.region = picture, preprocessing, quality, region
        size = picture.pixels.shape[:2]
        if self.quality and max(size) > encode.MAX_JPEG_SIDE:
            raise ImageError(f"JPEG cannot hold a side longer than {encode.MAX_JPEG_SIDE}")
        self.resized, self.window = preprocessing.resized(*size), preprocessing.window(*size)
        self.resizes = self.resized != size or preprocessing.own_view is not None
        kernel = (preprocessing.interpolation, preprocessing.antialias)
        self.rows, self.columns = (
            axis(length, resized, window.start, window.stop - window.start, *kernel)
            for length, resized, window in zip(size, self.resized, self.window, strict=True)
        )
        self.strip_height = max(8, STRIP_VALUES // picture.pixels[0].size)

    def pixel_subset(self) -> PixelSubset:
        rows, columns = self.rows, self.columns
        pixels = self.picture.pixels[rows.subset][:, columns.subset].transpose(1, 2, 0)
        region = self.region.take(rows.subset, 0, mode="clip").take(columns.subset, 1, mode="clip").transpose(1, 2, 0)
        weight = rows.subset_weight * columns.subset_weight
        return PixelSubset(pixels, region, rows.subset_band, columns.subset_band, weight)

    def source(self) -> Tensor:
        """C x H x W. This and the next two are only for small files."""
        return torch.from_numpy(self.picture.pixels).permute(2, 0, 1).float()

    def confined(self, change: Tensor) -> Tensor:
        return change * torch.from_numpy(self.region).permute(2, 0, 1)

    def carried(self, r: Tensor) -> Tensor:
        """From the shape of the model's input into the file's."""
        change = torch.zeros_like(self.source())
        change[:, self.rows.span, self.columns.span] = self.rows.resize_transpose @ r @ self.columns.resize_transpose.T
        return change

    def render(self, r: Tensor, written: Callable[[Tensor, Tensor], Tensor]) -> Rendering:
        """In 8 bits. `written` gives a strip's new pixels, from its old ones and their change."""
        pixels = self.picture.pixels.copy()
        reached = torch.from_numpy(pixels)[self.rows.span, self.columns.span].flatten(1)
        wide = self.columns.band.times(r.flatten(0, 1).T.contiguous())  # [span width, C * crop height]
        wide = wide.view(-1, r.shape[1]).T.contiguous()  # [crop height, span width * C]
        for top in range(0, len(reached), self.strip_height):
            strip = slice(top, top + self.strip_height)
            reached[strip] = written(reached[strip], self.rows.band.times(wide, strip))
        if not self.region.all():
            np.copyto(pixels, self.picture.pixels, where=~self.region)
        data = None
        if self.quality:
            data = encode.jpeg(Picture(pixels, self.picture.icc_profile), self.quality)
            pixels = read(data, pixels.shape[2]).pixels
        changed = np.s_[:, :] if self.quality else np.s_[self.rows.span, self.columns.span]
        l2, linf = self._norms(pixels[changed], self.picture.pixels[changed])
        return Rendering(pixels, data, self.preprocessing.view(pixels), l2, linf)

    def uploaded_view(self, pixels: Pixels, upload: Upload) -> Tensor:
        seen = self.preprocessing.view(to_pixels(upload(to_pillow(pixels))))
        return torch.from_numpy(seen).permute(2, 0, 1).float()

    def tensor_view(self, pixels: Pixels) -> Tensor:
        """What the model sees when torchvision resizes a tensor, which rounds differently from Pillow."""

        def resize(image: Tensor, height: int, width: int) -> Tensor:
            return interpolate(image, (height, width), mode=self.preprocessing.interpolation, antialias=True)

        (rows, columns), (height, width) = self.window, self.resized
        down = (-rows.start, rows.stop - height)
        across = (-columns.start, columns.stop - width)
        # torch resizes across and then down. Doing the first by strips needs no float copy of the file.
        narrow = torch.zeros(1, pixels.shape[2], len(pixels), self.preprocessing.crop[1], device="cpu")
        for top in range(self.rows.span.start, self.rows.span.stop, self.strip_height):
            strip = torch.from_numpy(pixels[top : top + self.strip_height]).permute(2, 0, 1)[None].float()
            narrow[:, :, top : top + strip.shape[2]] = pad(resize(strip, strip.shape[2], width), across)
        return pad(resize(narrow, height, narrow.shape[3])[0], (0, 0, *down)).clamp(0, 255).round()

    def _norms(self, pixels: Pixels, source: Pixels) -> tuple[float, float]:
        squares = largest = 0.0
        for top in range(0, len(pixels), self.strip_height):
            strip = slice(top, top + self.strip_height)
            change = torch.from_numpy(pixels[strip]).float().sub_(torch.from_numpy(source[strip])).flatten()
            squares += float(change @ change)
            largest = max(largest, float(change.abs_().max()))
        return math.sqrt(squares), largest

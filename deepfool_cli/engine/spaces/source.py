"""An image made ready for the attack."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.decode import Picture
from ...data.preprocessing import Preprocessing
from ...settings import Settings
from .canvas import Canvas
from .subset import PixelSubset


@dataclass(frozen=True)
class Source:
    picture: Picture  # of which the output is a changed copy
    seen: NDArray[Any]  # H x W x C grey levels: the model's input before normalisation
    canvas: Canvas | None  # absent where the file will hold exactly what the model sees
    label: int | None
    target: int | None = None  # its own, in place of the run's
    enlargement: float = 1  # the pixels that the model sees for each of the file's, if the file has fewer
    ticket: int = 0  # tells which outcome is whose

    @cached_property
    def overshoots(self) -> bool:
        return self.seen.dtype != np.uint8 and bool(self.seen.min() < 0 or self.seen.max() > 255)

    @cached_property
    def pixel_subset(self) -> PixelSubset:
        return self.canvas.pixel_subset() if self.canvas else PixelSubset.whole(self.seen)

    @classmethod
    def of(cls, picture: Picture, preprocessing: Preprocessing, settings: Settings, label: int | None) -> Source:
        size = picture.pixels.shape[:2]
        enlargement = prod(preprocessing.resized(*size)) / prod(size) if prod(size) < prod(preprocessing.crop) else 1
        # Robustness is published for the data set's own pixels, so `evaluate` perturbs a small file, not its crop.
        as_crop = settings.size == "model" and not (settings.evaluates and enlargement > 1)
        # Its examples are enlarged without rounding, and so it is too.
        seen = preprocessing.view(picture.pixels if as_crop or settings.on_grid else picture.pixels.astype(np.float32))
        if as_crop or (size == preprocessing.resized(*size) == preprocessing.crop and not preprocessing.own_view):
            if settings.on_grid and seen.dtype != np.uint8:
                seen = np.rint(seen).clip(0, 255).astype(np.uint8)
            return replace(cls.of_input(replace(picture, pixels=seen), settings, label), enlargement=enlargement)
        return cls(picture, seen, Canvas(picture, preprocessing, settings.jpeg_quality), label, None, enlargement)

    @classmethod
    def of_input(cls, picture: Picture, settings: Settings, label: int | None) -> Source:
        """From a picture that already is the model's input."""
        size, canvas = picture.pixels.shape[:2], None
        if settings.jpeg_quality:
            canvas = Canvas(picture, Preprocessing(size, size, "bilinear", (), ()), settings.jpeg_quality)
        return cls(picture, picture.pixels, canvas, label)

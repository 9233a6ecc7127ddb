"""An image made ready for the attack."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.decode import Picture
from ...data.preprocessing import Preprocessing
from ...settings import Settings
from .canvas import Canvas
from .subset import Band, PixelSubset


@dataclass(frozen=True)
class Source:
    seen: NDArray[Any]  # H x W x C grey levels: the model's input before normalisation
    canvas: Canvas | None  # absent where the file will hold exactly what the model sees
    pixel_subset: PixelSubset
    icc_profile: bytes | None
    label: int | None
    tag: Any  # the caller's, to tell which outcome is whose
    target: int | None = None  # its own, in place of the run's
    enlargement: float = 1  # the pixels that the model sees for each of the file's, if the file has fewer

    @property
    def pixel_count(self) -> int:
        pixels = self.canvas.picture.pixels if self.canvas else self.seen
        return pixels.shape[0] * pixels.shape[1]

    @cached_property
    def overshoots(self) -> bool:
        return self.seen.dtype != np.uint8 and bool(self.seen.min() < 0 or self.seen.max() > 255)

    @classmethod
    def of(
        cls, picture: Picture, preprocessing: Preprocessing, settings: Settings, label: int | None, tag: Any
    ) -> "Source":
        size = picture.pixels.shape[:2]
        enlargement = prod(preprocessing.resized(*size)) / prod(size) if prod(size) < prod(preprocessing.crop) else 1
        # Robustness is published for the data set's own pixels, so `evaluate` perturbs a small file, not its crop.
        as_crop = settings.size == "model" and not (settings.evaluates and enlargement > 1)
        # Its examples are enlarged without rounding, and so it is too.
        seen = preprocessing.view(picture.pixels if as_crop or settings.on_grid else picture.pixels.astype(np.float32))
        if as_crop or (size == preprocessing.resized(*size) == preprocessing.crop and not preprocessing.own_view):
            if settings.on_grid and seen.dtype != np.uint8:
                seen = np.rint(seen).clip(0, 255).astype(np.uint8)
            source = cls.of_input(Picture(seen, picture.icc_profile), settings, label, tag)
            return replace(source, enlargement=enlargement)
        canvas = Canvas(picture, preprocessing, settings)
        return cls(seen, canvas, canvas.pixel_subset(), picture.icc_profile, label, tag, enlargement=enlargement)

    @classmethod
    def of_input(cls, picture: Picture, settings: Settings, label: int | None, tag: Any) -> "Source":
        """From a picture that already is the model's input."""
        seen = picture.pixels
        height, width = size = seen.shape[:2]
        canvas = None
        if settings.format == "jpeg":
            canvas = Canvas(picture, Preprocessing(size, size, "bilinear", (), ()), settings)
        subset = PixelSubset(seen.transpose(1, 2, 0), _identity(height), _identity(width), 1.0)
        return cls(seen, canvas, subset, picture.icc_profile, label, tag)


@cache
def _identity(size: int) -> Band:
    return Band(np.arange(size)[:, None], np.ones((size, 1), np.float32))

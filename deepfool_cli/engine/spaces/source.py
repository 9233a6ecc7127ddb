"""An image made ready for the attack."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data import masks
from ...data.decode import Picture
from ...data.masks import Region
from ...data.preprocessing import Preprocessing
from ...errors import UnseenMaskError
from ...settings import Settings
from .canvas import Canvas
from .subset import PixelSubset


@dataclass(frozen=True)
class Source:
    picture: Picture  # of which the output is a changed copy
    seen: NDArray[Any]  # H x W x C grey levels: the model's input before normalisation
    canvas: Canvas | None  # absent where the file will hold exactly what the model sees
    region: Region  # of `seen`, where a change can show
    label: int | None
    target: int | None = None  # its own, in place of the run's
    enlargement: float = 1  # the pixels that the model sees for each of the file's, if the file has fewer
    ticket: int = 0  # tells which outcome is whose

    def __post_init__(self) -> None:
        if not self.region.any():
            raise UnseenMaskError(
                "the mask leaves nothing that the model sees: it is outside the crop, or too thin for the resize"
            )

    @cached_property
    def overshoots(self) -> bool:
        return self.seen.dtype != np.uint8 and bool(self.seen.min() < 0 or self.seen.max() > 255)

    @cached_property
    def pixel_subset(self) -> PixelSubset:
        return self.canvas.pixel_subset() if self.canvas else PixelSubset.whole(self.seen, self.region)

    @classmethod
    def of(cls, picture: Picture, preprocessing: Preprocessing, settings: Settings, label: int | None) -> Source:
        size = picture.pixels.shape[:2]
        enlargement = prod(preprocessing.resized(*size)) / prod(size) if prod(size) < prod(preprocessing.crop) else 1
        # Robustness is published for the data set's own pixels, so `evaluate` perturbs a small file, not its crop.
        as_crop = settings.size == "model" and not (settings.evaluates and enlargement > 1)
        # Its examples are enlarged without rounding, and so it is too.
        seen = preprocessing.view(picture.pixels if as_crop or settings.on_grid else picture.pixels.astype(np.float32))
        region = masks.region(settings.mask, *size)
        covered = masks.covered(region, preprocessing) if settings.mask else region
        if as_crop:
            if settings.on_grid and seen.dtype != np.uint8:
                seen = np.rint(seen).clip(0, 255).astype(np.uint8)
            crop, inside = replace(picture, pixels=seen), covered >= masks.least_cover(settings)
            return replace(cls.of_input(crop, preprocessing, settings, label, inside), enlargement=enlargement)
        is_input = size == preprocessing.resized(*size) == preprocessing.crop and not preprocessing.own_view
        is_plain = is_input and not settings.jpeg_quality and not settings.survive
        canvas = None if is_plain else Canvas(picture, preprocessing, settings.jpeg_quality, region)
        return cls(picture, seen, canvas, covered > 0, label, None, enlargement)

    @classmethod
    def of_input(
        cls, picture: Picture, steps: Preprocessing, settings: Settings, label: int | None, region: Region | None = None
    ) -> Source:
        """From a picture that already is the model's input. If an upload shrinks it, it is stretched back."""
        size, canvas = picture.pixels.shape[:2], None
        region = masks.region(settings.mask, *size) if region is None else region
        if settings.jpeg_quality or settings.survive:
            canvas = Canvas(
                picture, Preprocessing(size, size, steps.interpolation, (), ()), settings.jpeg_quality, region
            )
        return cls(picture, picture.pixels, canvas, region, label)

"""A model's resize, crop and normalisation, as plain data. Follows torchvision to the pixel."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from .decode import Pixels, to_pillow, to_pixels

INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Preprocessing:
    resize: int | tuple[int, int]  # the short side, or height and width
    crop: tuple[int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Preprocessing":
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize
        long_side = int(self.resize * max(height, width) / min(height, width))
        return (long_side, self.resize) if width <= height else (self.resize, long_side)

    def window(self, height: int, width: int) -> tuple[slice, slice]:
        """The crop's rows and columns in the resized picture."""
        top, left = (
            round((side - crop) / 2) for side, crop in zip(self.resized(height, width), self.crop, strict=True)
        )
        return slice(top, top + self.crop[0]), slice(left, left + self.crop[1])

    def view(self, pixels: Pixels) -> Pixels:
        """What the model sees of a picture that Pillow opened."""
        height, width = pixels.shape[:2]
        size = self.resized(height, width)
        if size != (height, width):
            pixels = to_pixels(to_pillow(pixels).resize(size[::-1], INTERPOLATIONS[self.interpolation]))
        return pixels[self.window(height, width)].copy()

    def __str__(self) -> str:
        resize = self.resize if isinstance(self.resize, int) else "{} x {}".format(*self.resize)
        return (
            f"resize {resize} ({self.interpolation}), crop {self.crop[0]} x {self.crop[1]}, "
            f"mean {list(self.mean)}, std {list(self.std)}"
        )

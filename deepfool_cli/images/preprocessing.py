"""A model's resize, crop and normalisation, as plain data. Follows torchvision to the pixel."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from ..errors import UsageError
from .decode import Pixels, to_pillow, to_pixels

INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
MOST_STD = 4  # a larger one can only be meant for pixels from 0 to 255


@dataclass(frozen=True)
class Preprocessing:
    resize: int | tuple[int, int]  # the short side, or height and width
    crop: tuple[int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not all(abs(mean) <= 1 for mean in self.mean) or not all(0 < std <= MOST_STD for std in self.std):
            raise UsageError(
                f"mean {list(self.mean)} and std {list(self.std)} do not fit pixels in [0, 1]. For a model that takes "
                "0 to 255, divide both by 255 (no std becomes 0.003921569); for BGR, reverse them and begin its "
                "forward with x.flip(1)"
            )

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
        """The crop's rows and columns in the resized picture. Where they reach outside it, the crop is black."""
        top, left = (
            round((side - crop) / 2) if side >= crop else -((crop - side) // 2)
            for side, crop in zip(self.resized(height, width), self.crop, strict=True)
        )
        return slice(top, top + self.crop[0]), slice(left, left + self.crop[1])

    def view(self, pixels: Pixels) -> Pixels:
        """What the model sees of a picture that Pillow opened."""
        height, width = pixels.shape[:2]
        rows, columns = self.window(height, width)
        resized = to_pillow(pixels).resize(self.resized(height, width)[::-1], INTERPOLATIONS[self.interpolation])
        return to_pixels(resized.crop((columns.start, rows.start, columns.stop, rows.stop)))

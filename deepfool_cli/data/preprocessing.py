"""A model's resize, crop and normalisation, as plain data. By default it follows torchvision to the pixel."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import ImageError, UsageError
from .decode import Pixels, to_pillow, to_pixels

# Where a crop starts in a side that is longer, as torchvision, transformers and hand-written code have it.
CENTRINGS: dict[str, Callable[[int, int], int]] = {
    "round": lambda side, crop: round((side - crop) / 2),
    "floor": lambda side, crop: (side - crop) // 2,
    "halves": lambda side, crop: side // 2 - crop // 2,
}
INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
MOST_STD = 4  # a larger one can only be meant for pixels from 0 to 255


class OwnView(Protocol):
    """Someone else's function."""

    @property
    def reverses_channels(self) -> bool: ...
    def model_input(self, image: Image.Image) -> Any: ...
    def __call__(self, pixels: Pixels) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Preprocessing:
    resize: int | tuple[int, int]  # the short side, or height and width
    crop: tuple[int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Someone else's function, which then decides what the model sees. The rest only says roughly what it does.
    preprocess: str | None = None
    own_view: OwnView | None = field(default=None, compare=False)
    fits_long_side: bool = False
    rounds_sides: bool = False
    centring: str = "round"
    antialias: bool = True

    def __post_init__(self) -> None:
        fits = all(abs(mean) <= 1 for mean in self.mean) and all(0 < std <= MOST_STD for std in self.std)
        if not fits and not self.preprocess:
            raise UsageError(
                f"mean {list(self.mean)} and std {list(self.std)} do not fit pixels in [0, 1]. For a model that takes "
                "0 to 255, divide both by 255 (no std becomes 0.003921569); for BGR, reverse them and begin its "
                "forward with x.flip(1)"
            )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Preprocessing:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(replace(self, own_view=None))
        given = {name: value for name, value in fields.items() if value != getattr(Preprocessing, name, ())}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize
        fitted = max(height, width) if self.fits_long_side else min(height, width)
        whole: Callable[[float], int] = round if self.rounds_sides else int
        return max(1, whole(self.resize * height / fitted)), max(1, whole(self.resize * width / fitted))

    def window(self, height: int, width: int) -> tuple[slice, slice]:
        """The crop's rows and columns in the resized picture. Where they reach outside it, the crop is black."""
        top, left = (
            CENTRINGS[self.centring](side, crop) if side >= crop else -((crop - side) // 2)
            for side, crop in zip(self.resized(height, width), self.crop, strict=True)
        )
        return slice(top, top + self.crop[0]), slice(left, left + self.crop[1])

    def view(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """What the model sees of a picture, in grey levels. Floats are resized without rounding."""
        if pixels.dtype != np.uint8:
            if not self.own_view:
                return self._resized_floats(pixels).clip(0, 255)
            whole = np.rint(pixels)  # the function takes only these, so what they leave over goes round it
            return self.view(whole.astype(np.uint8)) + self._resized_floats(pixels - whole)
        if self.own_view:
            if (seen := self.own_view(pixels)).shape[:2] != self.crop:
                raise ImageError(
                    f"preprocess gives it {seen.shape[0]} x {seen.shape[1]} pixels, and others another size"
                )
            return seen
        return self._resized(pixels)

    def _resized_floats(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([self._resized(plane) for plane in np.split(pixels, pixels.shape[2], 2)], 2)

    def _resized(self, pixels: Pixels) -> NDArray[Any]:
        height, width = pixels.shape[:2]
        rows, columns = self.window(height, width)
        resized = to_pillow(pixels).resize(self.resized(height, width)[::-1], INTERPOLATIONS[self.interpolation])
        return to_pixels(resized.crop((columns.start, rows.start, columns.stop, rows.stop)))

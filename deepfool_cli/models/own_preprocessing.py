"""Someone else's preprocessing function as the judge: the user's own, or a transformers image processor.

The function decides what the model sees. To carry gradients back into the file, the attack also needs to know
roughly what it does, and finds that out by showing it test pictures.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from ..data.decode import Pixels, to_pillow
from ..data.preprocessing import CENTRINGS, INTERPOLATIONS, Preprocessing
from ..errors import ImageError, UsageError, failing_as

# Multiples of the crop, chosen so that the ways of rounding a side or an offset come apart.
TEST_SHAPES = ((1.52, 2.03), (1.87, 1.41), (1.33, 1.76), (2.11, 1.63), (1.45, 1.59), (1.71, 2.29))
LEAST_LIKENESS = 0.5  # a correlation
LEVEL_TOLERANCE = 6  # a resize to very few pixels blurs the surround into the middle


@dataclass(frozen=True)
class FunctionView:
    """The function's result, turned back into grey levels."""

    function: Callable[[Image.Image], Any]
    mode: str  # of the pictures that it takes
    mean: NDArray[np.float32] | float = 0
    std: NDArray[np.float32] | float = 1
    reverses_channels: bool = False

    def model_input(self, image: Image.Image) -> Tensor:
        """C x H x W, as the function gives it."""
        with failing_as(ImageError, "preprocess fails"):
            tensor = torch.as_tensor(self.function(image if image.mode == self.mode else image.convert(self.mode)))
        tensor = tensor[None] if tensor.ndim == 2 else tensor[0] if tensor.ndim == 4 else tensor
        if tensor.ndim != 3 or len(tensor) not in (1, 3):
            raise ImageError(f"preprocess must give C x H x W with 1 or 3 channels, not {list(tensor.shape)}")
        return tensor.detach().to("cpu", torch.float32)

    def __call__(self, pixels: Pixels) -> NDArray[np.float32]:
        values = self.model_input(to_pillow(pixels)).permute(1, 2, 0).numpy()
        return (values[..., :: -1 if self.reverses_channels else 1] * self.std + self.mean) * np.float32(255)


def study(function: Callable[[Image.Image], Any], name: str, given: dict[str, Any]) -> Preprocessing:
    """`given` are the card's keys. A `resize` among them is one more guess to try."""
    try:
        view, crop = _with_levels(FunctionView(function, "L" if given.get("channels") == 1 else "RGB"))
        mean, std = (tuple(round(float(value), 6) for value in np.ravel(values)) for values in (view.mean, view.std))
        view = replace(view, mean=np.float32(mean), std=np.float32(std))
        return _with_geometry(Preprocessing(crop, crop, "bilinear", mean, std, preprocess=name, own_view=view), given)
    except ImageError as error:
        raise UsageError(f"{name}: {error}") from error


def fingerprint_of(preprocessing: Preprocessing) -> list[float] | None:
    """Some of what the function makes of a fixed picture. They are means, so that a level of rounding is lost."""
    if not preprocessing.own_view:
        return None
    pixels = np.random.default_rng(0).integers(0, 256, (301, 403, preprocessing.channels), dtype=np.uint8)
    seen = preprocessing.view(pixels).ravel()
    return [float(part.mean()) for part in np.array_split(seen, min(64, len(seen)))] + [float(seen.std())]


def keeps_levels(preprocessing: Preprocessing) -> bool:
    """Whether a grey comes through as that grey, whatever surrounds it."""
    side = 2 * max(preprocessing.crop) + 16
    height, width = preprocessing.crop
    for grey, surround in ((64, 160), (176, 112)) if preprocessing.own_view else ():
        pixels = np.full((side, side, preprocessing.channels), surround, np.uint8)
        pixels[side // 5 : -side // 5, side // 5 : -side // 5] = grey
        if not np.allclose(preprocessing.view(pixels)[height // 2, width // 2], grey, atol=LEVEL_TOLERANCE):
            return False
    return True


def _with_levels(view: FunctionView) -> tuple[FunctionView, tuple[int, int]]:
    """The scale and offset of each channel, and their order, from plain colours."""
    black, white, red = (view.model_input(Image.new("RGB", (300, 300), colour)) for colour in ("black", "white", "red"))
    crop = (black.shape[1], black.shape[2])
    low, high, reddish = (image[:, crop[0] // 2, crop[1] // 2].numpy() for image in (black, white, red))
    if not (high > low).all():  # it standardises each picture by itself
        return replace(view, mean=np.full_like(low, 0.5), std=np.full_like(low, 0.25)), crop
    is_bgr = len(low) == 3 and ((reddish - low) / (high - low)).argmax() == 2
    low, high = (low[::-1], high[::-1]) if is_bgr else (low, high)
    return replace(view, mean=-low / (high - low), std=1 / (high - low), reverses_channels=bool(is_bgr)), crop


def _with_geometry(guess: Preprocessing, given: dict[str, Any]) -> Preprocessing:
    side, rng = max(guess.crop), np.random.default_rng(0)
    tests = []
    for shape in TEST_SHAPES:
        size = [round(side * factor) + 16 for factor in shape]
        coarse = Image.fromarray(rng.integers(0, 200, (size[0] // 6, size[1] // 6), dtype=np.uint8))
        pixels = np.asarray(coarse.resize((size[1], size[0]))) + rng.integers(0, 56, size, dtype=np.uint8)
        tests.append((torch.from_numpy(pixels).float()[None, None], guess.view(pixels[..., None])[..., 0]))
    if not np.array_equal(guess.view(pixels[..., None])[..., 0], tests[-1][1]):
        raise ImageError("preprocess gives the same picture another result each time; leave out its augmentation")

    def likeness(steps: Preprocessing, count: int = len(tests)) -> float:
        return float(np.mean([_correlation(steps, *test) for test in tests[:count]]))

    def best(guesses: Iterable[Preprocessing], count: int = len(tests)) -> Preprocessing:
        return max(guesses, key=lambda steps: likeness(steps, count))

    hint = given.get("resize", side)
    resizes: list[Any] = [*range(min(guess.crop), side * 3 // 2), hint if isinstance(hint, int) else tuple(hint)]
    resizes += [(guess.crop[0] + more, guess.crop[1] + more) for more in range(side // 2)]
    letterboxed = replace(guess, resize=side, fits_long_side=True)
    guess = best([letterboxed, *(replace(guess, resize=size) for size in resizes)], count=1)
    if isinstance(found := guess.resize, int):  # a pixel more or less can pass for another way of rounding
        ways = product((found, found - 1, found + 1), (False, True), CENTRINGS)
        guess = best(replace(guess, resize=size, rounds_sides=rounds, centring=name) for size, rounds, name in ways)
    else:
        guess = best(replace(guess, centring=name) for name in CENTRINGS)
    kernels = product(INTERPOLATIONS, (True, False))
    guess = best(replace(guess, interpolation=name, antialias=smooth) for name, smooth in kernels)
    if likeness(guess) < LEAST_LIKENESS:
        raise ImageError("preprocess must be a resize and a central crop or padding, with no flip, turn or shift")
    return guess


def _correlation(steps: Preprocessing, picture: Tensor, seen: NDArray[Any]) -> float:
    size = steps.resized(*picture.shape[2:])
    rows, columns = steps.window(*picture.shape[2:])
    resized = interpolate(picture, size, mode=steps.interpolation, antialias=steps.antialias)[0, 0]
    ours = pad(resized, (-columns.start, columns.stop - size[1], -rows.start, rows.stop - size[0]))
    return float(torch.corrcoef(torch.stack([ours.flatten(), torch.tensor(seen).flatten()]))[0, 1].nan_to_num())

"""What the API returns."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.layout import channel_axis
from ..engine.outcome import Outcome
from ..engine.spaces.source import Source
from ..results.rows import COLUMNS, Status
from ..settings import Settings


@dataclass(frozen=True)
class Result:
    """One entry an image, in input order, on the CPU. A figure that does not exist is NaN, or -1 for a class."""

    # In [0, 1], or uint8 unless given floats. A tuple if sizes differ, and an array in its own layout if given one.
    images: Tensor | tuple[Tensor, ...] | NDArray[Any]
    success: Tensor
    l2: Tensor
    linf: Tensor
    l2_model: Tensor
    linf_model: Tensor
    distance: Tensor
    searched: Tensor
    rho: Tensor
    iterations: Tensor
    gradients: Tensor
    clean_class: Tensor
    adv_class: Tensor
    label: Tensor
    clean_prob: Tensor
    adv_prob: Tensor
    clean_name: tuple[str | None, ...]
    adv_name: tuple[str | None, ...]
    gradient_check: tuple[str | None, ...]
    status: tuple[Status, ...]
    messages: tuple[str | None, ...]
    jpeg_files: tuple[bytes | None, ...]  # with format "jpeg", since encoding the images again would differ

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status.replace('_', ' ')}" for status, count in Counter(self.status).items())
        size = f"; mean l2 {self.l2[self.success].mean():.4g}" if self.success.any() else ""
        return f"Result({counts}{size})"


def pixels_of(source: Source, outcome: Outcome, settings: Settings) -> NDArray[Any]:
    """H x W x C: the example, or else the clean image."""
    if outcome.example:
        return outcome.example.pixels
    return source.picture.pixels if settings.on_grid else source.picture.pixels / np.float32(255)


def as_images(arrays: list[NDArray[Any]], array_shape: tuple[int, ...] | None, scaled: bool = False) -> Any:
    """In the form that they were given in. `array_shape` is that of a NumPy array."""

    def as_tensor(array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array).movedim(-1, -3).contiguous()
        return tensor / 255 if scaled else tensor

    if len({array.shape for array in arrays}) > 1:
        return tuple(map(as_tensor, arrays))
    images = as_tensor(np.stack(arrays))
    if not array_shape:
        return images
    axis = channel_axis(array_shape, "the array")
    return (images[:, 0] if axis is None else images.movedim(1, axis)).contiguous().numpy()


def gather(
    found: list[tuple[Source, Outcome]], settings: Settings, as_floats: bool, array_shape: tuple[int, ...] | None
) -> Result:
    def column(name: str) -> Any:
        values = tuple(getattr(outcome.row, name) for _, outcome in found)
        if COLUMNS[name] is str:
            return values
        absent = np.nan if COLUMNS[name] is float else 0 if name in ("iterations", "gradients") else -1
        return torch.from_numpy(np.array([absent if value is None else value for value in values], COLUMNS[name]))

    return Result(
        images=as_images([pixels_of(*pair, settings) for pair in found], array_shape, as_floats and settings.on_grid),
        success=torch.tensor([outcome.row.status == "fooled" for _, outcome in found], device="cpu"),
        messages=column("message"),
        jpeg_files=tuple(outcome.jpeg for _, outcome in found),
        **{field.name: column(field.name) for field in fields(Result) if field.name in COLUMNS},
    )

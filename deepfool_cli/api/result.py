"""What the API returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.layout import channel_axis
from ..engine.outcome import Outcome
from ..settings import Settings, Status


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


def pixels_of(outcome: Outcome, settings: Settings) -> NDArray[Any]:
    """H x W x C: the example, or else the clean image."""
    if outcome.image is not None:
        return outcome.image
    source = outcome.source.canvas.picture.pixels if outcome.source.canvas else outcome.source.seen
    return source if settings.on_grid else source / np.float32(255)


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
    found: list[Outcome],
    settings: Settings,
    names: tuple[str, ...],
    as_floats: bool,
    array_shape: tuple[int, ...] | None,
) -> Result:
    def column(name: str, absent: float) -> Tensor:
        return torch.from_numpy(np.array([outcome.metrics.get(name, absent) for outcome in found]))

    arrays = [pixels_of(outcome, settings) for outcome in found]
    images = as_images(arrays, array_shape, scaled=as_floats and settings.on_grid)
    absent = dict.fromkeys(("l2", "linf", "l2_model", "linf_model", "distance", "searched", "rho"), np.nan)
    absent |= {
        "clean_prob": np.nan,
        "adv_prob": np.nan,
        "iterations": 0,
        "gradients": 0,
        "clean_class": -1,
        "adv_class": -1,
    }
    columns = {name: column(name, value) for name, value in absent.items()}
    clean_name, adv_name = (
        tuple(None if index < 0 else names[index] for index in columns[name].tolist())
        for name in ("clean_class", "adv_class")
    )
    return Result(
        images=images,
        success=torch.tensor([outcome.status == "fooled" for outcome in found], device="cpu"),
        label=torch.tensor([-1 if each.source.label is None else each.source.label for each in found], device="cpu"),
        clean_name=clean_name,
        adv_name=adv_name,
        gradient_check=tuple(outcome.metrics.get("gradient_check") for outcome in found),
        status=tuple(outcome.status for outcome in found),
        messages=tuple(outcome.message for outcome in found),
        jpeg_files=tuple(outcome.jpeg for outcome in found),
        **columns,
    )

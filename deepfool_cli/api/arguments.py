"""Checking the caller's images, model and labels, and turning them into what the engine takes."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, fx, nn

from ..data import masks
from ..data.decode import Picture, check_limits, decode
from ..data.layout import channel_axis, channels_last, check_values, whole_if_possible
from ..data.preprocessing import Preprocessing
from ..errors import UsageError
from ..models.classifier import Classifier
from ..models.logits import Logits
from ..models.wrappers import Exported, unwrapped
from ..settings import Mask

Images = Tensor | NDArray[Any] | Image.Image | Sequence[Image.Image]
Classes = Sequence[int | str] | Tensor | NDArray[Any]
MaskLike = str | os.PathLike[str] | Sequence[float] | Image.Image | Tensor | NDArray[Any]


def as_batch(images: Images) -> Tensor | Sequence[Image.Image]:
    if isinstance(images, Image.Image):
        return [images]
    if not hasattr(images, "__len__") or not len(images):
        raise UsageError("there are no images")
    if not isinstance(images, np.ndarray):
        return images
    check_values(images, "the array")
    return torch.from_numpy(channels_last(images, channel_axis(images.shape, "the array")).copy()).permute(0, 3, 1, 2)


def as_pictures(
    images: Tensor | Sequence[Image.Image], channels: int | None, rounded: bool, white_level: int | None = None
) -> list[Picture]:
    if not isinstance(images, Tensor):
        if not isinstance(images, Sequence) or not all(isinstance(image, Image.Image) for image in images):
            raise UsageError("images must be one [N, C, H, W] tensor, one NumPy array, or Pillow images")
        for image in images:
            check_limits(*image.size)
        channels = channels or (1 if all(Image.getmodebase(image.mode) == "L" for image in images) else 3)
        return [decode(image, channels, white_level) for image in images]
    if images.ndim != 4 or images.shape[1] != (channels or images.shape[1]):
        raise UsageError(f"images must have the shape [N, {channels or 'C'}, H, W], not {list(images.shape)}")
    levels = images.detach().permute(0, 2, 3, 1)
    if levels.is_floating_point():
        low, high = float(levels.min()), float(levels.max())
        if not (low >= 0 and high <= 1):
            raise UsageError(
                f"images must lie in [0, 1], but these run from {low:.3g} to {high:.3g}. "
                "If they are normalised, pass them without that, and give mean= and std= instead"
            )
        levels = levels.float() * 255
        levels = levels.round_().to(torch.uint8) if rounded else levels
    elif levels.dtype != torch.uint8:
        raise UsageError(f"images must be uint8 or floating point, not {levels.dtype}")
    return [Picture(whole_if_possible(pixels)) for pixels in levels.contiguous().cpu().numpy()]


def as_mask(mask: MaskLike | None) -> Mask | None:
    if mask is None:
        return None
    if isinstance(mask, str | os.PathLike):
        return masks.named(os.fspath(mask))
    if isinstance(mask, Image.Image):
        return masks.of_image(mask)
    values = np.asarray(mask.tolist() if isinstance(mask, Tensor) else mask)
    if values.shape == (4,):
        return masks.named(",".join(map(str, values.tolist())))
    if (picture := values if values.ndim == 2 else values.squeeze()).ndim != 2:
        raise UsageError(f"a mask is one [H, W] picture for all the images, or a box, not {list(values.shape)}")
    return masks.of_array(picture)


def as_module(model: Any) -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, fx.GraphModule) and "eval" in vars(model):  # an exported graph has its eval() disabled
        return Exported(model)
    if isinstance(model, nn.Module):
        return unwrapped(model)
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"the model must be a module, a function or from load_model, not {type(model).__name__}")
    return _Function(model)


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError("what a function uses cannot be seen, so it cannot be copied or tuned")

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


def plain_classifier(
    module: nn.Module,
    pictures: list[Picture],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    device: torch.device | None = None,
) -> Classifier:
    if len({picture.pixels.shape for picture in pictures}) > 1:
        raise UsageError("a plain module has no resize, so the images must all be the same size")
    height, width, channels = pictures[0].pixels.shape
    means = (0.0,) * channels if mean is None else tuple(map(float, mean))
    deviations = (1.0,) * channels if std is None else tuple(map(float, std))
    if not len(means) == len(deviations) == channels:
        raise UsageError(f"mean and std need one value for each of the {channels} channels")
    preprocessing = Preprocessing((height, width), (height, width), "bilinear", means, deviations)
    logits = Logits(module, preprocessing, device=device)
    return Classifier(type(module).__name__, logits, preprocessing, tuple(map(str, range(logits.class_count))))


def one_each(classes: Any, count: int, what: str) -> Classes | None:
    """`classes` if it has one entry for each image, and None if it is a single value."""
    if not isinstance(classes, list | tuple | range) and not getattr(classes, "ndim", 0):
        return None
    if len(classes) != count:
        raise UsageError(f"there are {len(classes)} {what} for {count} images")
    return classes

"""Which axis of an array of images is which, and whether its values are pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError

CHANNELS = (1, 3)
WHOLE_LEVEL = 5e-5  # dividing by 255 in float32 moves a level by less than this


def channel_axis(shape: tuple[int, ...], subject: str) -> int | None:
    """1 or 3, or None for N x H x W."""
    shown = " x ".join(map(str, shape))
    if len(shape) == 3:
        if shape[2] in CHANNELS:
            raise UsageError(f"{subject} is {shown}, which may be one image or many; make it N x H x W x C")
        return None
    axes = [axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in CHANNELS]
    if len(axes) > 1:
        raise UsageError(f"{subject} is {shown}, so its channels may come first or last")
    if not axes:
        raise UsageError(
            f"{subject} is {shown}, but images are N x H x W, or have 1 or 3 channels after N or at the end"
        )
    return axes[0]


def channels_last(images: NDArray[Any], axis: int | None) -> NDArray[Any]:
    return images[..., None] if axis is None else np.moveaxis(images, axis, 3)


def whole_if_possible(levels: NDArray[Any]) -> NDArray[Any]:
    """One image's grey levels, as uint8 if that loses nothing."""
    if levels.dtype == np.uint8 or np.abs(levels - (whole := np.rint(levels))).max() > WHOLE_LEVEL:
        return levels
    return whole.astype(np.uint8)


def check_values(values: NDArray[Any], subject: str) -> None:
    if values.dtype.kind != "f" and values.dtype != np.uint8:
        raise UsageError(f"{subject} holds {values.dtype}, whose range is unknown; use uint8, or floats in [0, 1]")
    if values.dtype.kind == "f" and values.size and not (values.min() >= 0 and values.max() <= 1):
        raise UsageError(
            f"{subject} has floats from {values.min():.3g} to {values.max():.3g}, but they must lie in [0, 1]. "
            "Divide levels by 255, and leave any normalisation to mean and std"
        )

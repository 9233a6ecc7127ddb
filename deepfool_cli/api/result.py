"""What the API returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.outcome import Outcome
from ..settings import Settings, Status


@dataclass(frozen=True)
class Result:
    """One entry an image, in input order, on the CPU. A figure that does not exist is NaN, or -1 for a class."""

    images: Tensor | tuple[Tensor, ...]  # in [0, 1], or uint8 unless given floats; a tuple if sizes differ
    success: Tensor
    l2: Tensor
    linf: Tensor
    l2_model: Tensor
    rho: Tensor
    iterations: Tensor
    gradients: Tensor
    clean_class: Tensor
    adv_class: Tensor
    status: tuple[Status, ...]
    messages: tuple[str | None, ...]
    jpeg_files: tuple[bytes | None, ...]  # with format "jpeg", since encoding the images again would differ


def gather(found: list[Outcome], settings: Settings, as_floats: bool) -> Result:
    def pixels(outcome: Outcome) -> Any:
        if outcome.image is not None:
            return outcome.image
        source = outcome.source.canvas.picture.pixels if outcome.source.canvas else outcome.source.seen
        return source if settings.on_grid else source / np.float32(255)

    def as_tensor(array: Any) -> Tensor:
        tensor = torch.from_numpy(array).movedim(-1, -3).contiguous()
        return tensor / 255 if as_floats and settings.on_grid else tensor

    def column(name: str, absent: float) -> Tensor:
        return torch.from_numpy(np.array([outcome.metrics.get(name, absent) for outcome in found]))

    arrays = [pixels(outcome) for outcome in found]
    same_size = len({array.shape for array in arrays}) == 1
    return Result(
        images=as_tensor(np.stack(arrays)) if same_size else tuple(map(as_tensor, arrays)),
        success=torch.tensor([outcome.status == "fooled" for outcome in found], device="cpu"),
        l2=column("l2", np.nan),
        linf=column("linf", np.nan),
        l2_model=column("l2_model", np.nan),
        rho=column("rho", np.nan),
        iterations=column("iterations", 0),
        gradients=column("gradients", 0),
        clean_class=column("clean_class", -1),
        adv_class=column("adv_class", -1),
        status=tuple(outcome.status for outcome in found),
        messages=tuple(outcome.message for outcome in found),
        jpeg_files=tuple(outcome.jpeg for outcome in found),
    )

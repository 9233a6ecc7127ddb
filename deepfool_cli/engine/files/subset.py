"""A stand-in for each file that is no larger than the model's input, so that steps are sized for a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rows import Rows
from .canvas import PixelSubset


@dataclass(frozen=True)
class PixelSubsets(Rows):
    """A `PixelSubset` for each image."""

    pixels: Tensor  # [N, C, H, W]
    rows: Tensor  # [N, H, H]
    columns: Tensor  # [N, W, W]
    weight: Tensor

    @classmethod
    def of(cls, subsets: Sequence[PixelSubset], device: torch.device) -> "PixelSubsets":
        return cls(*(stacked(parts, device) for parts in zip(*subsets, strict=True)))

    def carry(self, r: Tensor) -> Tensor:
        """From the model's input into these pixels of the file."""
        wide = torch.bmm(r.flatten(1, 2), self.columns.mT).view_as(r)  # the channels in one product
        return self.rows[:, None] @ wide


def stacked(arrays: Sequence[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(arrays)).to(device).float()

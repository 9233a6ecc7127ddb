"""A stand-in for each file that is no larger than the model's input, so that steps are sized for a whole batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag


class Band(NamedTuple):
    """A matrix with a few entries in each row, as a resize has. Both fields are [rows, entries]."""

    columns: NDArray[np.intp]
    weights: NDArray[np.float32]

    @classmethod
    def of(cls, matrix: Tensor) -> Band:
        columns = matrix.abs().topk(max(1, int(matrix.count_nonzero(1).max()))).indices
        return cls(columns.numpy(), matrix.gather(1, columns).numpy())

    def times(self, matrix: Tensor, rows: slice = slice(None)) -> Tensor:
        columns, weights = (torch.from_numpy(part[rows]) for part in self)
        return embedding_bag(columns, matrix, mode="sum", per_sample_weights=weights)


class PixelSubset(NamedTuple):
    """As many of one file's pixels as the model's input has."""

    pixels: NDArray[Any]  # W x C x H, the order in which `Subsets.carried` leaves them
    region: NDArray[np.bool]  # W x 1 x H
    rows: Band  # from the model's input to these pixels
    columns: Band
    weight: float = 1  # turns a sum over the subset into a change in logits

    @classmethod
    def whole(cls, pixels: NDArray[Any], region: NDArray[np.bool]) -> PixelSubset:
        bands = (Band(np.arange(side)[:, None], np.ones((side, 1), np.float32)) for side in pixels.shape[:2])
        region = np.broadcast_to(region, (*pixels.shape[:2], 1))
        return cls(pixels.transpose(1, 2, 0), region.transpose(1, 2, 0), next(bands), next(bands))


class Subsets:
    """Those of a batch."""

    def __init__(self, subsets: Sequence[PixelSubset], device: torch.device) -> None:
        self.pixels = stacked([subset.pixels for subset in subsets], device)
        self.weight = self.pixels.new_tensor([subset.weight for subset in subsets])
        self._region = stacked([subset.region for subset in subsets], device)
        self._rows = _diagonal([subset.rows for subset in subsets], device)
        self._columns = _diagonal([subset.columns for subset in subsets], device)

    def carried(self, r: Tensor) -> Tensor:
        """From the model's input, [N, C, H, W], to [N, W, C, H]."""
        r = r.transpose(1, 2)
        for columns, weights in (self._rows, self._columns):
            flat = r.contiguous().view(len(columns), -1)
            carried = embedding_bag(columns, flat, mode="sum", per_sample_weights=weights).view(r.shape)
            r = carried.transpose(1, 3)
        return carried.mul_(self._region)


def _diagonal(bands: Sequence[Band], device: torch.device) -> tuple[Tensor, Tensor]:
    """One band for the whole batch, with each image's along its diagonal."""
    count = len(bands)
    size = len(bands[0].columns)
    entries = max(band.columns.shape[1] for band in bands)
    columns = np.zeros((count, size, entries), np.intp)
    weights = np.zeros((count, size, entries), np.float32)
    for row, band in enumerate(bands):
        columns[row, :, : band.columns.shape[1]], weights[row, :, : band.columns.shape[1]] = band
        columns[row] += row * size
    return torch.from_numpy(columns).flatten(0, 1).to(device), torch.from_numpy(weights).flatten(0, 1).to(device)


def stacked(arrays: Sequence[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(arrays)).to(device).contiguous().float()

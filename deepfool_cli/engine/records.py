"""Records that hold one row for each image, and can be split and joined as images come and go."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Record:
    """Each field is a tensor or a list with one entry an image, another `Record`, or None."""

    def __getitem__(self, rows: list[int]) -> Self:
        """The images at the ascending indices `rows`."""
        index = cache(lambda device: torch.tensor(rows, device=device))
        span = slice(rows[0], rows[-1] + 1) if rows and rows[-1] - rows[0] < len(rows) else None  # needs no copy

        def taken(value: Any) -> Any:
            if isinstance(value, Record):
                return type(value)(*map(taken, vars(value).values()))
            if value is None or span:
                return value if value is None else value[span]
            if isinstance(value, list):
                return [value[row] for row in rows]
            return value.index_select(0, index(value.device))

        return self if len(rows) == self._count() else taken(self)

    def _count(self) -> int | None:
        first = next(iter(vars(self).values()), None)
        return first._count() if isinstance(first, Record) else None if first is None else len(first)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        def joined(*values: Any) -> Any:
            if isinstance(values[0], list):
                return [item for value in values for item in value]
            if isinstance(values[0], Record):
                return values[0].join(values)
            return None if values[0] is None else torch.cat(values)

        if len(parts) == 1:
            return parts[0]
        return type(parts[0])(*map(joined, *(vars(part).values() for part in parts), strict=True))

    def where(self, mask: Tensor, other: Self) -> Self:
        """Our rows where `mask` is true, and `other`'s elsewhere."""

        def chosen(ours: Any, theirs: Any) -> Any:
            if isinstance(ours, list):
                return [a if keep else b for keep, a, b in zip(mask.tolist(), ours, theirs, strict=True)]
            if isinstance(ours, Record):
                return ours.where(mask, theirs)
            return torch.where(mask.view(-1, *[1] * (ours.ndim - 1)), ours, theirs)

        return type(self)(*map(chosen, vars(self).values(), vars(other).values(), strict=True))


def per_image(values: Tensor) -> Tensor:
    """[N] -> [N, 1, 1, 1]"""
    return values.view(-1, 1, 1, 1)


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """values[n, columns[n]] for each n"""
    return values.gather(1, columns[:, None])[:, 0]


def where_true(mask: Tensor) -> list[int]:
    """This waits for the device, so rows are kept as lists from then on."""
    return [row for row, is_true in enumerate(mask.tolist()) if is_true]

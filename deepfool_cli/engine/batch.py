"""The state of the images in flight, one row each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..settings import Settings
from .files.canvas import Rendering
from .files.source import Source


class Fault(IntEnum):
    NONE = 0
    WRONG_LABEL = 1
    ALREADY_TARGET = 2
    BAD_LOGITS = 3
    BAD_GRADIENT = 4


@dataclass
class Batch:
    sources: list[Source]
    renderings: list[Rendering | None]  # the current file, for images that have a canvas
    best_renderings: list[Rendering | None]

    # [N, C, H, W], the shape of the model's input.
    x: Tensor  # what the model sees of the source
    r: Tensor  # the sum of the steps so far, before rounding and clipping
    seen: Tensor  # what the model sees of the current point
    best_seen: Tensor  # and of the smallest point that has fooled it

    # Only with size "original": a sample of each file's pixels, and how r reaches them (see canvas.Axis).
    sample: Tensor | None
    sample_rows: Tensor | None
    sample_columns: Tensor | None
    sample_weight: Tensor | None

    # [N, K], for the K rival classes.
    rivals: Tensor
    clean_gaps: Tensor
    gaps: Tensor  # the logits that each rival lacks at the current point
    slopes: Tensor  # the norm of each gap's gradient, as last measured or estimated
    tried: Tensor  # refinement has been there

    # [N]
    label: Tensor  # or -1
    resized: Tensor  # the model sees the file through a resize
    stage: Tensor
    stage_steps: Tensor
    iterations: Tensor
    gradients: Tensor
    fault: Tensor
    clean_class: Tensor  # -1 until the first pass
    leader: Tensor  # the class that the rivals must beat
    rival: Tensor  # the one being pursued, as a column of `rivals`
    best_class: Tensor  # -1 until fooled
    fooled: Tensor  # at the current point
    clean_prob: Tensor
    best_prob: Tensor
    margin: Tensor
    lag: Tensor  # how far the tensor route was behind the Pillow route when last checked
    cap: Tensor  # the most that one value may change
    l2: Tensor  # of the current file against the source
    linf: Tensor
    best_l2: Tensor
    best_linf: Tensor

    # [N], what stages remember between steps.
    last_gap: Tensor
    push: Tensor
    descent_steps: Tensor
    fade: Tensor
    gain: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def start(cls, sources: list[Source], settings: Settings, rival_count: int, device: torch.device) -> "Batch":
        count = len(sources)

        def stacked(arrays: Sequence[Any]) -> Tensor:
            return torch.from_numpy(np.stack(arrays)).to(device).float()

        def zeros(names: str, dtype: torch.dtype, *shape: int) -> dict[str, Any]:
            return {name: torch.zeros(count, *shape, dtype=dtype, device=device) for name in names.split()}

        def full(value: float) -> Tensor:
            return torch.full((count,), value, device=device)

        x = stacked([source.seen for source in sources]).permute(0, 3, 1, 2).contiguous()
        samples: Sequence[Tensor | None] = [None] * 4
        if settings.size == "original":
            samples = [stacked(parts) for parts in zip(*(source.sample for source in sources), strict=True)]
        return cls(
            sources=sources,
            renderings=[None] * count,
            best_renderings=[None] * count,
            x=x,
            r=torch.zeros_like(x),
            seen=x,
            best_seen=x,
            sample=samples[0],
            sample_rows=samples[1],
            sample_columns=samples[2],
            sample_weight=samples[3],
            label=torch.tensor([-1 if s.label is None else s.label for s in sources], device=device),
            resized=torch.tensor([bool(s.canvas and s.canvas.resizes) for s in sources], device=device),
            clean_class=full(-1),
            best_class=full(-1),
            cap=full(255.0),
            best_l2=full(torch.inf),
            best_linf=full(torch.inf),
            **zeros("rivals", torch.long, rival_count),
            **zeros("clean_gaps gaps slopes", torch.float32, rival_count),
            **zeros("tried", torch.bool, rival_count),
            **zeros("stage stage_steps iterations gradients fault leader rival", torch.long),
            **zeros("descent_steps", torch.long),
            **zeros("fooled", torch.bool),
            **zeros("clean_prob best_prob margin lag l2 linf last_gap push fade gain low high", torch.float32),
        )

    @classmethod
    def join(cls, parts: list["Batch"]) -> "Batch":
        def joined(values: list[Any]) -> Any:
            if isinstance(values[0], list):
                return [item for value in values for item in value]
            return None if values[0] is None else torch.cat(values)

        if len(parts) == 1:
            return parts[0]
        return cls(*(joined([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: Tensor) -> "Batch":
        """The images at the ascending indices `rows`."""
        if len(rows) == len(self):
            return self
        indices = rows.tolist()

        def taken(value: Any) -> Any:
            if isinstance(value, list):
                return [value[index] for index in indices]
            return None if value is None else value.index_select(0, rows)

        return Batch(*(taken(getattr(self, field.name)) for field in fields(self)))

    def fail(self, rows: Tensor, fault: Fault) -> None:
        self.fault = torch.where(rows & (self.fault == Fault.NONE), int(fault), self.fault)


def per_image(values: Tensor) -> Tensor:
    """[N] -> [N, 1, 1, 1]"""
    return values.view(-1, 1, 1, 1)


def pick(values: Tensor, columns: Tensor) -> Tensor:
    """values[n, columns[n]] for each n"""
    return values.gather(1, columns[:, None])[:, 0]


def where_true(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]

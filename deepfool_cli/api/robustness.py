"""deepfool_cli.evaluate"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import evaluation
from ..engine.outcome import Outcome
from ..engine.spaces.source import Source
from ..errors import UsageError
from ..report import evidence, words
from ..report.figures import Figures
from ..settings import Radius, norm_named
from .arguments import Classes, MaskLike, as_mask
from .batches import Data, batches
from .preparation import Model, prepared
from .result import as_images, pixels_of


@dataclass(frozen=True)
class Evaluation:
    """Shares run from 0 to 1. `robust` and `images` have one entry an image, in input order, on the CPU."""

    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]  # Wilson's, at 95%
    robust: Tensor = field(repr=False)
    # Floats in [0, 1]: an example within the radius, or else the clean image. A tuple if sizes differ.
    images: Tensor | tuple[Tensor, ...] | NDArray[Any] | None = field(repr=False)
    _answer: str = field(repr=False)

    def __str__(self) -> str:
        return self._answer


def evaluate(
    model: Model,
    data: Data,
    labels: Classes | None = None,
    *,
    norm: str | float,
    radius: float,
    refine: int = 0,
    mask: MaskLike | None = None,
    keep_images: bool = True,
    white_level: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Evaluation:
    """Measure robust accuracy within `radius`, in the norm "l2" or "linf", for pixels in [0, 1].

    `data` is what `attack` takes, with `labels`. Or it is a Dataset or DataLoader of images and labels, which is read
    as the work goes on. The images must not be normalised: give `mean` and `std` instead. Where the command would give
    no figure, this raises ValueError with the reason.
    """
    (settings,) = evaluation.plan(
        [Radius(norm_named(norm), float(radius))], refine, white_level, as_mask(mask)
    ).values()
    remaining, image_count = batches(data, labels)
    if (first := next(remaining, None)) is None:
        raise UsageError("there are no images")
    kept: dict[int, NDArray[Any]] = {}

    def keep(source: Source, outcome: Outcome) -> None:
        kept[outcome.ticket] = pixels_of(source, outcome, settings)

    with prepared(model, first.images, settings, mean, std, device, batch_size) as ready:
        every_batch = chain([first], ready.turn.lent_while_reading(remaining))
        sources = (source for batch in every_batch for source in ready.sources(*batch))
        run = evaluation.of_sources(ready.workers(image_count), sources, keep if keep_images else None)
    figures = Figures(run, settings.radii)
    (at,) = figures.robust_accuracy
    errors = [str(item["message"]) for item in figures.errors]
    if at.accuracy is None or at.interval is None or figures.clean_accuracy is None:
        raise UsageError(f"no robust accuracy can be given: {'; '.join([str(at.reason), *errors[:1]])}")
    doubts = figures.warnings + [f"{words.images(len(errors))} counted as not robust: {why}" for why in errors[:1]]
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    arrays = [kept.pop(ticket) for ticket in range(len(kept))]
    return Evaluation(
        figures.clean_accuracy,
        at.accuracy,
        at.interval,
        torch.tensor(evidence.are_robust(run, at.radius), device="cpu"),
        as_images(arrays, data.shape if isinstance(data, np.ndarray) else None) if keep_images else None,
        words.answer([figures], [])[0],
    )

"""deepfool_cli.evaluate"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import evaluation
from ..engine.files.source import Source
from ..engine.outcome import Outcome
from ..errors import UsageError
from ..report import evidence, words
from ..report.metrics import metrics
from ..settings import Radius, norm_named
from .arguments import Classes
from .batches import Data, Labelled, batches
from .preparation import Model, Prepared, prepared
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
    (settings,) = evaluation.plan([Radius(norm_named(norm), float(radius))], refine, white_level).values()
    remaining, image_count = batches(data, labels)
    if (first := next(remaining, None)) is None:
        raise UsageError("there are no images")
    kept: dict[int, NDArray[Any]] = {}

    def keep(outcome: Outcome) -> None:
        if keep_images:
            kept[outcome.source.tag] = pixels_of(outcome, settings).copy()  # or it would hold its whole batch

    with prepared(model, first.images, settings, mean, std, device, batch_size) as ready:
        sources, tuned = _sources(ready, chain([first], remaining)), ready.is_worth_tuning(image_count)
        run = evaluation.of_sources(
            ready.classifier, settings, sources, image_count, ready.device, batch_size, tuned, keep
        )
    figures = metrics(run, settings.radii)
    (at,) = figures["robust_accuracy"]
    errors = [item["message"] for item in figures["errors"]]
    if at["reason"]:
        raise UsageError(f"no robust accuracy can be given: {'; '.join([at['reason'], *errors[:1]])}")
    doubts = figures["warnings"] + [f"{words.images(len(errors))} counted as not robust: {why}" for why in errors[:1]]
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    arrays = [kept.pop(place) for place in range(len(kept))]
    return Evaluation(
        figures["clean_accuracy"],
        at["accuracy"],
        at["interval"],
        torch.tensor(evidence.standing(run, at["radius"]), device="cpu"),
        as_images(arrays, data.shape if isinstance(data, np.ndarray) else None) if keep_images else None,
        words.answer([figures], [])[0],
    )


def _sources(ready: Prepared, parts: Iterable[Labelled]) -> Iterator[Source]:
    places = count()
    for images, labels in parts:
        for picture, label in zip(ready.pictures(images), map(ready.classifier.classes.find, labels), strict=True):
            yield ready.source(picture, label, next(places))

"""The Python API: the command's engine, for notebooks and training code."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..engine.outcome import Outcome
from ..engine.spaces.source import Source
from ..errors import UsageError
from ..models.card import card_for, model_options
from ..models.classifier import Classifier
from ..models.load import load
from ..settings import Format, Method, Radius, Settings, Size
from .arguments import Classes, Images, MaskLike, as_batch, as_mask, one_each
from .borrowing import Turn
from .preparation import Model, prepared
from .result import Result, gather
from .robustness import Evaluation, evaluate

__all__ = ["Classifier", "Evaluation", "Result", "attack", "evaluate", "load_model"]

Path = str | os.PathLike[str]


def load_model(
    name: Path = "resnet18",
    *,
    weights: Path | None = None,
    classes: Path | None = None,
    resize: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Classifier:
    """Load whatever the command's `--model` accepts, with its options of the same names."""
    model, checkpoint, names = (os.fspath(path) if path else None for path in (name, weights, classes))
    options = model_options(str(model), checkpoint, names, resize=resize, crop=crop, mean=mean, std=std)
    with Turn(), torch.inference_mode(False):
        return load(card_for(options))


def attack(
    model: Model,
    images: Images,
    *,
    labels: Classes | None = None,
    method: Method = "fast",
    candidates: int | Literal["all"] = 10,
    overshoot: float | None = None,
    max_iter: int = 50,
    refine: int = 0,
    norm: float | str | None = None,
    target: int | str | Classes | None = None,
    margin: float = 0,
    survive: str | Sequence[str] = (),
    radius: float | str | None = None,
    mask: MaskLike | None = None,
    size: Size | None = None,
    format: Format = "png",
    quality: int | None = None,
    white_level: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Result:
    """Find a small change to each image that alters the model's answer.

    `images` is an [N, C, H, W] tensor or a NumPy array, uint8 or floats in [0, 1], or Pillow images.
    A model from `load_model` brings its preprocessing. Any other module gets the images as they are, normalised by
    `mean` and `std` if those are given. The other options are the command's.
    """
    given, images = images, as_batch(images)
    targets = one_each(target, len(images), "targets")
    true_classes = one_each(labels, len(images), "labels")
    if labels is not None and true_classes is None:
        raise UsageError("labels must be a list, an array or a tensor, with one class for each image")
    settings = Settings.from_options(
        method=method,
        candidates=candidates,
        overshoot=overshoot,
        max_iter=max_iter,
        refine=refine,
        norm=norm,
        target=target if targets is None else targets[0],
        margin=margin,
        survive=survive if isinstance(survive, list | tuple | None) else [survive],
        radius=None if radius is None else Radius.named(radius if isinstance(radius, str) else str(float(radius))),
        mask=as_mask(mask),
        size=size,
        format=format,
        quality=quality,
        white_level=white_level,
    )
    found: dict[int, tuple[Source, Outcome]] = {}
    with prepared(model, images, settings, mean, std, device, batch_size, keeps_size=size == "original") as ready:
        pairs = zip(ready.sources(images, true_classes), ready.class_indices(targets, len(images)), strict=True)
        sources = (replace(source, target=own_target) for source, own_target in pairs)
        ready.workers(len(images)).run_in_memory(sources, lambda *pair: found.update({pair[1].ticket: pair}))
    as_floats = isinstance(images, Tensor) and images.is_floating_point()
    array_shape = given.shape if isinstance(given, np.ndarray) else None
    return gather([found[ticket] for ticket in sorted(found)], settings, as_floats, array_shape)

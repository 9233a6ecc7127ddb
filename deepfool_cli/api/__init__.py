"""The Python API: the command's engine, for notebooks and training code."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..classifier.card import describe
from ..classifier.device import choose_device
from ..classifier.load import load
from ..classifier.model import Classifier
from ..engine.attack import Attack
from ..engine.files.source import Source
from ..engine.lanes import SMALL_INPUT_VALUES
from ..engine.outcome import Outcome
from ..errors import UsageError
from ..settings import Format, Method, Settings, Size
from .arguments import (
    Classes,
    Images,
    as_batch,
    as_module,
    as_pictures,
    borrowed,
    class_indices,
    one_each,
    plain_classifier,
)
from .result import Result, gather

__all__ = ["Classifier", "Result", "attack", "load_model"]

Path = str | os.PathLike[str]
UNTUNED_VALUES = 256 * 3 * 32 * 32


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
    with torch.inference_mode(False):
        return load(
            describe(os.fspath(name), weights, classes, {"resize": resize, "crop": crop, "mean": mean, "std": std})
        )


def attack(
    model: nn.Module | Classifier | Callable[[Tensor], Any],
    images: Images,
    *,
    labels: Classes | None = None,
    method: Method = "fast",
    candidates: int | Literal["all"] = 10,
    overshoot: float | None = None,
    max_iter: int = 50,
    refine: int = 0,
    norm: float | Literal["2", "inf"] = 2,
    target: int | str | Classes | None = None,
    margin: float = 0,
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
    A model from `load_model`
    brings its preprocessing. Any other module gets the images as they are, normalised by `mean` and `std` if
    those are given. The other options are the command's. An image that is not fooled comes back unchanged.
    """
    given, images = images, as_batch(images)
    targets, true_classes = one_each(target, len(images), "targets"), one_each(labels, len(images), "labels")
    if labels is not None and true_classes is None:
        raise UsageError("labels must be a list, an array or a tensor, with one class for each image")
    settings = Settings.from_options(
        method=method,
        candidates=candidates,
        overshoot=overshoot,
        max_iter=max_iter,
        refine=refine,
        norm=str(norm).removesuffix(".0"),
        target=target if targets is None else targets[0],
        margin=margin,
        size=size,
        format=format,
        quality=quality,
        white_level=white_level,
    )
    model = model if isinstance(model, Classifier) else as_module(model)
    if batch_size is not None and batch_size < 1:
        raise UsageError("batch_size must be 1 or more")
    if isinstance(model, Classifier) and (mean is not None or std is not None):
        raise UsageError("a model from load_model normalises its own input, so it takes no mean or std")

    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if isinstance(model, Classifier):
            crop = model.preprocessing.crop
            are_inputs = isinstance(images, Tensor) and images.shape[2:] == crop and size != "original"
            pictures = as_pictures(
                images, model.preprocessing.channels, settings.on_grid or not are_inputs, white_level
            )
            chosen = choose_device(device)
        else:
            are_inputs, pictures = True, as_pictures(images, None, settings.on_grid, white_level)
            chosen = choose_device(device or next((weight.device for weight in model.parameters()), "cpu"))
        settings = replace(settings, size="model") if are_inputs else settings
        with borrowed(model.module if isinstance(model, Classifier) else model, chosen) as module:
            if isinstance(model, Classifier):
                classifier = replace(model, module=module)
            else:
                classifier = plain_classifier(module, pictures, mean, std)
            classes = class_indices(classifier, true_classes, len(pictures))
            aims = class_indices(classifier, targets, len(pictures))
            sources = (
                Source.of_input(picture, settings, label, index)
                if are_inputs
                else Source.of(picture, classifier.preprocessing, settings, label, index)
                for index, (picture, label) in enumerate(zip(pictures, classes, strict=True))
            )
            # A training loop brings new weights with each small batch, and tuning them would cost more than it saves.
            values = pictures[0].pixels.size
            tuned = (
                isinstance(model, Classifier) or values > SMALL_INPUT_VALUES or len(pictures) * values > UNTUNED_VALUES
            )
            job = Attack(classifier, settings, chosen, batch_size, len(pictures), tuned)
            found = _run(job, (replace(source, target=aim) for source, aim in zip(sources, aims, strict=True)))
    as_floats = isinstance(images, Tensor) and images.is_floating_point()
    return gather(
        found, settings, classifier.class_names, as_floats, given.shape if isinstance(given, np.ndarray) else None
    )


def _run(job: Attack, sources: Iterator[Source]) -> list[Outcome]:
    found: list[Outcome] = []
    lock = threading.Lock()

    def take(idle: bool) -> Source | None:
        with lock:
            return next(sources, None)

    job.run(take, found.append)
    return sorted(found, key=lambda outcome: outcome.source.tag)

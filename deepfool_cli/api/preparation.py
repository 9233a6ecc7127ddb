"""What `attack` and `evaluate` both do first: borrow the caller's model, and make the images ready for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..engine.spaces.source import Source
from ..errors import UsageError
from ..models.classifier import Classifier
from ..models.logits import device_of
from ..network.devices import choose_device
from ..run.workers import SMALL_INPUT_VALUES, Workers
from ..settings import Settings
from .arguments import Classes, as_module, as_pictures, plain_classifier
from .borrowing import Turn, borrowed

Model = nn.Module | Classifier | Callable[[Tensor], Any]
UNTUNED_VALUES = 256 * 3 * 32 * 32


@dataclass(frozen=True)
class Prepared:
    classifier: Classifier
    settings: Settings
    device: torch.device
    batch_size: int | None
    is_plain: bool  # a module with no preprocessing of its own
    are_inputs: bool  # the images are used as they are
    turn: Turn

    def sources(self, images: Tensor | Sequence[Image.Image], labels: Classes | None) -> Iterator[Source]:
        steps, settings = self.classifier.preprocessing, self.settings
        rounded = settings.on_grid or not (self.are_inputs or settings.evaluates)
        pictures = as_pictures(images, steps.channels, rounded, settings.white_level)
        if self.are_inputs and any(picture.pixels.shape[:2] != steps.crop for picture in pictures):
            raise UsageError("these images are used with no resize, so they must all be the same size")
        pairs = zip(pictures, self.class_indices(labels, len(pictures)), strict=True)
        if self.are_inputs:
            return (Source.of_input(picture, steps, settings, label) for picture, label in pairs)
        return (Source.of(picture, steps, settings, label) for picture, label in pairs)

    def class_indices(self, classes: Classes | None, count: int) -> Sequence[int | None]:
        return [None] * count if classes is None else [self.classifier.classes.find(each) for each in classes]

    def workers(self, count: int | None) -> Workers:
        steps = self.classifier.preprocessing
        values = steps.channels * steps.crop[0] * steps.crop[1]
        # A training loop brings new weights with each small batch, and tuning them would cost more than it saves.
        tuned = not self.is_plain or values > SMALL_INPUT_VALUES or count is None or count * values > UNTUNED_VALUES
        return Workers(self.classifier, self.settings, self.device, self.batch_size, count, tuned)


@contextmanager
def prepared(
    model: Model,
    images: Tensor | Sequence[Image.Image],
    settings: Settings,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    device: str | torch.device | None,
    batch_size: int | None,
    keeps_size: bool = False,
) -> Iterator[Prepared]:
    """`images` may be only the first of many. With `keeps_size`, a tensor is never taken for the model's input."""
    model = model if isinstance(model, Classifier) else as_module(model)
    if batch_size is not None and batch_size < 1:
        raise UsageError("batch_size must be 1 or more")
    if isinstance(model, Classifier) and (mean is not None or std is not None):
        raise UsageError("a model from load_model normalises its own input, so it takes no mean or std")

    with (
        Turn() as turn,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        if isinstance(model, Classifier):
            are_inputs = isinstance(images, Tensor) and images.shape[2:] == model.preprocessing.crop and not keeps_size
            chosen = choose_device(device)
        else:
            are_inputs = True
            chosen = choose_device(device or device_of(model) or getattr(images, "device", "cpu"))
        with borrowed(model.module if isinstance(model, Classifier) else model, chosen) as module:
            if isinstance(model, Classifier):
                classifier = replace(model, module=module)
            else:
                examples = images[:1] if isinstance(images, Tensor) else images
                pictures = as_pictures(examples, None, rounded=True, white_level=settings.white_level)
                classifier = plain_classifier(module, pictures, mean, std, chosen)
            settings = replace(settings, size="model") if are_inputs else settings
            yield Prepared(
                classifier, settings, chosen, batch_size, not isinstance(model, Classifier), are_inputs, turn
            )

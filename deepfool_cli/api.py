"""The Python API: the command's engine, for notebooks and training code."""

import copy
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .classifier.card import describe
from .classifier.device import choose_device
from .classifier.load import load
from .classifier.model import Classifier
from .classifier.outputs import Logits
from .engine.lanes import Attack
from .engine.outcome import Outcome
from .engine.source import Source
from .errors import UsageError
from .images.decode import Picture, check_limits, decode
from .images.preprocessing import Preprocessing
from .settings import Format, Method, Settings, Size, Status

__all__ = ["Classifier", "Result", "attack", "load_model"]

Images = Tensor | Image.Image | Sequence[Image.Image]
Path = str | os.PathLike[str]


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


def load_model(name: Path = "resnet18", *, weights: Path | None = None, classes: Path | None = None) -> Classifier:
    """Load whatever the command's `--model`, `--weights` and `--classes` accept."""
    with torch.inference_mode(False):
        return load(describe(os.fspath(name), weights, classes))


def attack(
    model: nn.Module | Classifier,
    images: Images,
    *,
    labels: Sequence[int | str] | Tensor | None = None,
    method: Method = "fast",
    candidates: int | Literal["all"] = 10,
    overshoot: float | None = None,
    max_iter: int = 50,
    refine: int = 0,
    norm: float | Literal["2", "inf"] = 2,
    target: int | str | None = None,
    size: Size | None = None,
    format: Format = "png",
    quality: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Result:
    """Find a small change to each image that alters the model's answer.

    `images` is an [N, C, H, W] batch, uint8 or floats in [0, 1], or Pillow images. A model from `load_model`
    brings its preprocessing. Any other module gets the images as they are, normalised by `mean` and `std` if
    those are given. The other options are the command's. An image that is not fooled comes back unchanged.
    """
    settings = Settings.from_options(
        method=method,
        candidates=candidates,
        overshoot=overshoot,
        max_iter=max_iter,
        refine=refine,
        norm=str(norm).removesuffix(".0"),
        target=target,
        size=size,
        format=format,
        quality=quality,
    )
    images = [images] if isinstance(images, Image.Image) else images
    if not len(images):
        raise UsageError("there are no images")
    if batch_size is not None and batch_size < 1:
        raise UsageError("batch_size must be 1 or more")
    if isinstance(model, Classifier) and (mean is not None or std is not None):
        raise UsageError("a model from load_model normalises its own input, so it takes no mean or std")

    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if isinstance(model, Classifier):
            crop = model.preprocessing.crop
            are_inputs = isinstance(images, Tensor) and images.shape[2:] == crop and size != "original"
            pictures = _pictures(images, model.preprocessing.channels, settings.on_grid or not are_inputs)
            chosen = choose_device(device)
        else:
            are_inputs, pictures = True, _pictures(images, None, settings.on_grid)
            chosen = choose_device(device or next((weight.device for weight in model.parameters()), "cpu"))
        settings = replace(settings, size="model") if are_inputs else settings
        with _borrowed(model.module if isinstance(model, Classifier) else model, chosen) as module:
            if isinstance(model, Classifier):
                classifier = replace(model, module=module)
            else:
                classifier = _plain_classifier(module, pictures, mean, std)
            classes = _label_classes(classifier, labels, len(pictures))
            sources = (
                Source.of_input(picture, settings, label, index)
                if are_inputs
                else Source.of(picture, classifier.preprocessing, settings, label, index)
                for index, (picture, label) in enumerate(zip(pictures, classes, strict=True))
            )
            found = _run(Attack(classifier, settings, chosen, batch_size, len(pictures)), sources)
    return _result(found, settings, as_floats=isinstance(images, Tensor) and images.is_floating_point())


def _pictures(images: Images, channels: int | None, rounded: bool) -> list[Picture]:
    if not isinstance(images, Tensor):
        if not isinstance(images, Sequence) or not all(isinstance(image, Image.Image) for image in images):
            raise UsageError("images must be one [N, C, H, W] tensor, or Pillow images")
        for image in images:
            check_limits(*image.size)
        channels = channels or (1 if all(Image.getmodebase(image.mode) == "L" for image in images) else 3)
        return [decode(image, channels) for image in images]
    if images.ndim != 4 or images.shape[1] != (channels or images.shape[1]):
        raise UsageError(f"images must have the shape [N, {channels or 'C'}, H, W], not {list(images.shape)}")
    levels = images.detach().permute(0, 2, 3, 1)
    if levels.is_floating_point():
        low, high = float(levels.min()), float(levels.max())
        if not (low >= 0 and high <= 1):
            raise UsageError(
                f"images must lie in [0, 1], but these run from {low:.3g} to {high:.3g}. "
                "If they are normalised, pass them without that, and give mean= and std= instead"
            )
        levels = levels.float() * 255
        levels = levels.round_().to(torch.uint8) if rounded else levels
    elif levels.dtype != torch.uint8:
        raise UsageError(f"images must be uint8 or floating point, not {levels.dtype}")
    return [Picture(pixels) for pixels in levels.contiguous().cpu().numpy()]


@contextmanager
def _borrowed(module: Any, device: torch.device) -> Iterator[Any]:
    """The module in eval mode, float32 and on `device`, with the caller's left as it was."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(t.device != device or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
        module = copy.deepcopy(module).to(device, torch.float32)
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        yield module.eval()
    finally:
        for layer, training in modes:
            layer.training = training


def _plain_classifier(
    module: nn.Module, pictures: list[Picture], mean: Sequence[float] | None, std: Sequence[float] | None
) -> Classifier:
    if len({picture.pixels.shape for picture in pictures}) > 1:
        raise UsageError("a plain module has no resize, so the images must all be the same size")
    height, width, channels = pictures[0].pixels.shape
    means = (0.0,) * channels if mean is None else tuple(map(float, mean))
    deviations = (1.0,) * channels if std is None else tuple(map(float, std))
    if not len(means) == len(deviations) == channels:
        raise UsageError(f"mean and std need one value for each of the {channels} channels")
    preprocessing = Preprocessing((height, width), (height, width), "bilinear", means, deviations)
    logits = Logits(module, preprocessing)
    return Classifier(type(module).__name__, logits, preprocessing, tuple(map(str, range(logits.class_count))))


def _label_classes(classifier: Classifier, labels: Sequence[int | str] | Tensor | None, count: int) -> list[Any]:
    if labels is None:
        return [None] * count
    if len(labels) != count:
        raise UsageError(f"there are {len(labels)} labels for {count} images")
    return [classifier.classes.find(label) for label in labels]


def _run(job: Attack, sources: Iterator[Source]) -> list[Outcome]:
    found: list[Outcome] = []
    lock = threading.Lock()

    def take(idle: bool) -> Source | None:
        with lock:
            return next(sources, None)

    job.run(take, found.append)
    return sorted(found, key=lambda outcome: outcome.source.tag)


def _result(found: list[Outcome], settings: Settings, as_floats: bool) -> Result:
    def pixels(outcome: Outcome) -> Any:
        if outcome.image is not None:
            return outcome.image
        source = outcome.source.canvas.picture.pixels if outcome.source.canvas else outcome.source.seen
        return source if settings.on_grid else source / np.float32(255)

    def as_tensor(array: Any) -> Tensor:
        tensor = torch.from_numpy(array).movedim(-1, -3).contiguous()
        return tensor / 255 if as_floats and settings.on_grid else tensor

    def column(name: str, absent: float) -> Tensor:
        return torch.from_numpy(np.array([outcome.figures.get(name, absent) for outcome in found]))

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

"""Checking a run's files as a stranger would: the plain float32 model on the CPU, one image at a time, through
torchvision's transforms or the model's own function. Nothing here touches the tuned model or the attack's resize."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms

from .. import datasets
from ..classifier.card import PREPROCESSING_OPTIONS, describe, located, runs_code
from ..classifier.load import load
from ..classifier.model import Classifier
from ..errors import ImageError, UsageError, reason
from ..images.decode import open_image, read, to_pillow, to_pixels
from ..images.preprocessing import Preprocessing
from ..results import Row, StoredRun, inside
from .manifest import describe_model, model_differences

Loaded = Image.Image | Tensor


@dataclass(frozen=True)
class Verifier:
    run: StoredRun
    classifier: Classifier
    own_model: bool  # the run's own, rather than one to measure transfer to

    @classmethod
    def open(cls, run: StoredRun, model: str | None, weights: str | None) -> "Verifier":
        stored = run.manifest["settings"]
        if model is None and runs_code(stored["model"]):  # a folder is only data
            raise UsageError(f"this run's model can run code; if you trust it, add --model {stored['model']}")
        # A card of the run's name, wherever it now lies, is meant as a check of the run. A transfer figure with
        # exit code 0 would mislead.
        same_card = runs_code(model or "") and os.path.basename(model or "") == os.path.basename(stored["model"])
        means_own = model is None or (same_card and not weights)
        options = (
            {name: stored.get(name) for name in PREPROCESSING_OPTIONS}
            if means_own or located(model or "") == stored["model"]
            else {}
        )
        classifier = load(
            describe(model or stored["model"], weights or (stored["weights"] if means_own else None), None, options)
        )
        classifier.module.cpu()  # a card may have moved it
        names = {"class_names": run.manifest["model"].get("class_names")}  # no verdict depends on them
        different = model_differences(run.manifest["model"], describe_model(classifier) | names)
        if different and means_own:
            raise UsageError(
                f"the model has changed, and differs from the run's: {run.folder} was made with "
                f"{'; '.join(different)}. To measure transfer to it, give both --model and --weights"
            )
        return cls(run, classifier, own_model=not different)

    def check(self, row: Row) -> None:
        """Raises ImageError, with the reason, if a `fooled` row no longer holds."""
        image = self._output(row)
        if (answer := self._answer(image)) != row["adv_class"] or answer == row["clean_class"]:
            raise ImageError(
                f"the model now answers class {answer}; the row has {row['clean_class']} -> {row['adv_class']}"
            )
        if isinstance(image, Image.Image) and self.run.settings.size == "original":
            view, in_half = self.classifier.preprocessing.own_view, self.classifier.in_half
            if not view and self._answer(transforms.pil_to_tensor(image)) == row["clean_class"]:
                raise ImageError("it does not fool the model when it is loaded as a tensor")
            if view and in_half and in_half(view.model_input(image)).argmax() == row["clean_class"]:
                raise ImageError("it does not fool the model in the half precision that the model was saved in")
        try:
            source = self._source(row)
        except ImageError:  # the promise is about the output, which holds
            return
        if not math.isclose(l2 := _distance(_levels(image), _levels(source)), row["l2"], rel_tol=1e-3, abs_tol=1e-5):
            raise ImageError(f"it lies {l2:.4g} from its source, not {row['l2']:.4g}, so one of the two has changed")

    def transfers(self, row: Row) -> bool:
        """Whether the file changes this model's own answer on the source."""
        image = self._output(row)
        try:
            return self._answer(image) != self._answer(self._source(row))
        except ImageError as error:
            raise ImageError(f"its source {row['input']}: {error}") from error

    @property
    def _run_preprocessing(self) -> Preprocessing:
        return Preprocessing.from_json(self.run.manifest["model"]["preprocessing"])

    def _output(self, row: Row) -> Loaded:
        if not (path := inside(self.run.folder, row["output"])):
            raise ImageError("it lies outside the output folder")
        if not os.path.isfile(path):
            raise ImageError("it is missing")
        preprocessing = self._run_preprocessing
        try:
            if self.run.settings.format == "npy":
                image: Loaded = torch.from_numpy(np.load(path)).permute(2, 0, 1).float()
            else:
                with open_image(path) as file:
                    image = file.convert("L" if preprocessing.channels == 1 else "RGB")
        except Exception as error:  # decoders report damaged data with a dozen exception types
            raise ImageError(f"it is damaged: {reason(error)}") from error
        shape = (preprocessing.channels, *preprocessing.crop)
        if self.run.settings.size == "model" and tuple(transforms.get_dimensions(image)) != shape:
            raise ImageError("it does not have the shape of the model's input")
        return image

    def _source(self, row: Row) -> Loaded:
        """The picture that the output was made from: upright, and cropped if the output is."""
        image = to_pillow(
            read(datasets.content(row["input"]), self._run_preprocessing.channels, self.run.settings.white_level).pixels
        )
        if self.run.settings.size == "original":
            return image
        if self.own_model and (view := self.classifier.preprocessing.own_view):
            levels = view(to_pixels(image))
            if self.run.settings.on_grid:
                return to_pillow(np.rint(levels).clip(0, 255).astype(np.uint8))
            return torch.from_numpy(levels / 255).permute(2, 0, 1)
        return _resize_and_crop(image, self._run_preprocessing)

    def _answer(self, image: Loaded) -> int:
        preprocessing = self.classifier.preprocessing
        if self.run.settings.size == "original" and preprocessing.own_view and isinstance(image, Image.Image):
            with torch.no_grad():
                return self.classifier.module.answer(preprocessing.own_view.model_input(image))
        if self.run.settings.size == "original":
            image = _resize_and_crop(image, preprocessing)
        else:  # already a crop, so it is not zoomed again; only another model's size can differ
            image = transforms.resize(image, list(preprocessing.crop), InterpolationMode(preprocessing.interpolation))
        pixels = transforms.convert_image_dtype(image if isinstance(image, Tensor) else transforms.pil_to_tensor(image))
        if preprocessing.channels == 1:
            pixels = transforms.rgb_to_grayscale(pixels)
        with torch.no_grad():
            return int(self.classifier.module(pixels.expand(preprocessing.channels, -1, -1)[None]).argmax())


def _resize_and_crop(image: Loaded, preprocessing: Preprocessing) -> Any:
    size = [preprocessing.resize] if isinstance(preprocessing.resize, int) else list(preprocessing.resize)
    resized = transforms.resize(image, size, InterpolationMode(preprocessing.interpolation))
    return transforms.center_crop(resized, list(preprocessing.crop))


def _levels(image: Loaded) -> NDArray[Any]:
    return image.permute(1, 2, 0).numpy() * 255 if isinstance(image, Tensor) else np.atleast_3d(np.asarray(image))


def _distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    if first.shape != second.shape:
        return math.inf
    return math.hypot(*(np.linalg.norm(a.astype(np.float32) - b) for a, b in zip(first, second, strict=True))) / 255

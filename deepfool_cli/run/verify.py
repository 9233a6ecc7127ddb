"""Checking a run's files as a stranger would: the plain float32 model on the CPU, one image at a time, through
torchvision's transforms or the model's own function. Nothing here touches the tuned model or the attack's resize."""

import math
import os
import random
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms

from ..data import masks, uploads
from ..data.decode import open_image, read, to_pillow
from ..data.find import Finder
from ..data.preprocessing import Preprocessing
from ..disk import file_sha256, inside
from ..errors import ImageError, UsageError, failing_as
from ..models.card import card_for, model_options, runs_code
from ..models.classifier import Classifier
from ..models.load import load
from ..results.rows import Row
from ..results.stored_run import StoredRun
from ..settings import SAME_RADIUS, Service

Loaded = Image.Image | Tensor
UPLOADS = 20  # of each file, to measure how many survive


@dataclass
class Finding:
    """For one file. The fields are the keys that `--json` prints."""

    input: str
    output: str | None
    fault: str | None = None  # why its row does not hold, or why it could not be tried
    answer: int | None = None
    source_answer: int | None = None
    fools: bool = False
    survived: float | None = None  # the share of uploads


@dataclass(frozen=True)
class Verifier:
    run: StoredRun
    classifier: Classifier
    own_model: bool  # the run's own, rather than one to measure transfer to
    finder: Finder = field(default_factory=Finder)

    @classmethod
    def open(cls, run: StoredRun, model: str | None, weights: str | None) -> Verifier:
        own = run.manifest.request.options
        if model is None and runs_code(own.model):  # a folder is only data
            raise UsageError(f"this run's model can run code; if you trust it, add --model {own.model}")
        stored = run.manifest.model
        if stored.weights_key and weights and os.path.isfile(weights):  # the run's checkpoint may only have moved
            weights += f":{stored.weights_key}" * (file_sha256(weights) == stored.weights_file_sha256)
        given = model_options(model or own.model, weights)
        # A card of the run's name, wherever it now lies, is meant as a check of the run. A transfer figure with
        # exit code 0 would mislead.
        same_card = runs_code(given.model) and os.path.basename(given.model) == os.path.basename(own.model)
        means_own = model is None or (same_card and not weights)
        if means_own or given.model == own.model:
            given = own._replace(model=given.model, weights=given.weights or (own.weights if means_own else None))
        classifier = load(card_for(given._replace(classes=None)))
        classifier.module.cpu()  # a card may have moved it
        identity = replace(classifier.identity(), class_names=run.manifest.model.class_names)  # no verdict needs them
        different = run.manifest.model.differences(identity)
        if different and means_own:
            raise UsageError(
                f"the model has changed, and differs from the run's: {run.folder} was made with "
                f"{'; '.join(different)}. To measure transfer to it, give both --model and --weights"
            )
        return cls(run, classifier, own_model=not different)

    def finding(self, row: Row, service: Service) -> Finding:
        """For a `fooled` row. With a service, the file is also sent through it."""
        found = Finding(row.input, row.output)
        try:
            image = self._output(row)
            found.answer = self._answer(image)
            found.source_answer = row.clean_class if self.own_model else self._answer_on_source(row, image)
            found.fools = found.answer != found.source_answer
            if service.names:
                found.survived = self._share_surviving(row, image, service, found.source_answer)
            if self.own_model:
                self._check_answers(row, image, found.answer)
                self._check_change(row, image)
        except ImageError as fault:
            found.fault = str(fault)
        return found

    def _check_answers(self, row: Row, image: Loaded, answer: int) -> None:
        if answer != row.adv_class or answer == row.clean_class:
            raise ImageError(f"the model now answers class {answer}; the row has {row.clean_class} -> {row.adv_class}")
        if isinstance(image, Image.Image) and self.run.settings.size == "original":
            view, in_half = self.classifier.preprocessing.own_view, self.classifier.in_half
            if not view and self._answer(transforms.pil_to_tensor(image)) == row.clean_class:
                raise ImageError("it does not fool the model when it is loaded as a tensor")
            if view and in_half and in_half(view.model_input(image)).argmax() == row.clean_class:
                raise ImageError("it does not fool the model in the half precision that the model was saved in")
        for upload in uploads.promised(self.run.settings.service):
            if not self._survives(row, image, upload, row.clean_class):
                raise ImageError(f"it does not fool the model once it is {upload}")

    def _check_change(self, row: Row, image: Loaded) -> None:
        try:
            picture = self._picture(row)
        except ImageError:  # the promise is about the output, which holds
            return
        settings, source = self.run.settings, self._source(picture, image)
        found = {"l2": _norm(image, source, "2"), "distance": self._distance(picture, source, image)}
        for column, size in found.items():
            recorded = getattr(row, column)
            if size is None or recorded is None or math.isclose(size, recorded, rel_tol=1e-3, abs_tol=1e-5):
                continue
            sizes = f"{size:.4g}, not {recorded:.4g}"
            raise ImageError(f"its {column} from its source is {sizes}, so one of the two has changed")
        if settings.budget and _norm(image, source, settings.norm) > settings.budget * (1 + SAME_RADIUS):
            raise ImageError("it is farther from its source than the radius")
        if settings.mask and settings.format != "jpeg":
            inside = masks.region(settings.mask, *transforms.get_dimensions(picture)[1:])
            white = _loaded((inside * np.uint8(255)).repeat(self._run_preprocessing.channels, 2))
            outside = _levels(self._source(white, image)) < 255 * masks.least_cover(settings) - 0.5
            if not np.allclose(_levels(image)[outside], _levels(source)[outside], rtol=0, atol=0.01):
                raise ImageError("it differs from its source outside the mask")

    def _answer_on_source(self, row: Row, image: Loaded) -> int:
        try:
            return self._answer(self._source(self._picture(row), image))
        except ImageError as error:
            raise ImageError(f"its source {row.input}: {error}") from error

    def _share_surviving(self, row: Row, image: Loaded, service: Service, source_answer: int | None) -> float:
        rng = random.Random(os.fsencode(row.output or ""))
        numbers = ([rng.random() for _ in range(uploads.RANDOM_NUMBERS)] for _ in range(UPLOADS))
        return fmean(self._survives(row, image, uploads.drawn(service, each), source_answer) for each in numbers)

    def _survives(self, row: Row, image: Loaded, upload: uploads.Upload, source_answer: int | None) -> bool:
        picture = image if isinstance(image, Image.Image) else _rounded(image)
        answer = self._answer(upload(picture), self._is_whole_picture(image))
        is_targeted = self.own_model and self.run.settings.target is not None
        return answer == row.adv_class if is_targeted else answer != source_answer

    @property
    def _run_preprocessing(self) -> Preprocessing:
        return Preprocessing.from_json(self.run.manifest.model.preprocessing)

    def _is_whole_picture(self, image: Loaded) -> bool:
        """Rather than the model's input. An evaluation stores a small file's example in that file's own pixels."""
        is_small = math.prod(transforms.get_dimensions(image)[1:]) < math.prod(self._run_preprocessing.crop)
        return self.run.settings.size == "original" or (self.run.settings.evaluates and is_small)

    def _output(self, row: Row) -> Loaded:
        if not (path := inside(self.run.folder, row.output or "")):
            raise ImageError("it lies outside the output folder")
        if not os.path.isfile(path):
            raise ImageError("it is missing")
        preprocessing = self._run_preprocessing
        with failing_as(ImageError, "it is damaged"):
            if self.run.settings.format == "npy":
                image: Loaded = torch.from_numpy(np.load(path)).permute(2, 0, 1).float()
            else:
                with open_image(path) as file:
                    image = file.convert("L" if preprocessing.channels == 1 else "RGB")
        shape = (preprocessing.channels, *preprocessing.crop)
        if not self._is_whole_picture(image) and tuple(transforms.get_dimensions(image)) != shape:
            raise ImageError("it does not have the shape of the model's input")
        return image

    def _picture(self, row: Row) -> Loaded:
        """The input, upright."""
        data = self.finder.at(row.input).read(self.run.rounds_inputs)
        return _loaded(read(data, self._run_preprocessing.channels, self.run.settings.white_level).pixels)

    def _source(self, picture: Loaded, output: Loaded) -> Loaded:
        """What the output was made from: the picture, cropped if the output is."""
        if self._is_whole_picture(output):
            return picture
        seen = self._seen(picture)
        return _rounded(seen) if self.run.settings.on_grid else seen

    def _seen(self, picture: Loaded) -> Loaded:
        if self.own_model and self.classifier.preprocessing.own_view:
            return _loaded(self.classifier.preprocessing.view(_levels(picture)))
        return _resize_and_crop(picture, self._run_preprocessing)

    def _distance(self, picture: Loaded, source: Loaded, output: Loaded) -> float | None:
        """On whichever of the file and the model's input has fewer pixels."""
        size = transforms.get_dimensions(picture)[1:]
        steps = self._run_preprocessing
        norm = self.run.settings.norm
        is_small = math.prod(size) < math.prod(steps.crop)
        enlargement = math.prod(steps.resized(*size)) / math.prod(size) if is_small else 1
        if self._is_whole_picture(output):
            if enlargement <= 1:
                output, source = self._seen(output), self._seen(source)
            return _norm(output, source, norm)
        if self.run.settings.evaluates and enlargement > 1:  # the first search stored only the enlarged example
            return None
        return _norm(output, source, norm) / enlargement ** (1 / float(norm))

    def _answer(self, image: Loaded, is_whole: bool | None = None) -> int:
        preprocessing = self.classifier.preprocessing
        is_whole = self._is_whole_picture(image) if is_whole is None else is_whole
        if is_whole and preprocessing.own_view and isinstance(image, Image.Image):
            with torch.no_grad():
                return self.classifier.module.answer(preprocessing.own_view.model_input(image))
        if is_whole and preprocessing.own_view:
            image = _loaded(preprocessing.view(_levels(image)))
        elif is_whole:
            image = _resize_and_crop(image, preprocessing)
        else:  # already a crop, so it is not zoomed again; only an upload's size, or another model's, can differ
            image = transforms.resize(image, list(preprocessing.crop), InterpolationMode(preprocessing.interpolation))
        pixels = transforms.convert_image_dtype(image if isinstance(image, Tensor) else transforms.pil_to_tensor(image))
        if preprocessing.channels == 1:
            pixels = transforms.rgb_to_grayscale(pixels)
        with torch.no_grad():
            return int(self.classifier.module(pixels.expand(preprocessing.channels, -1, -1)[None]).argmax())


def _resize_and_crop(image: Loaded, preprocessing: Preprocessing) -> Any:
    size = [preprocessing.resize] if isinstance(preprocessing.resize, int) else list(preprocessing.resize)
    resized = transforms.resize(image, size, InterpolationMode(preprocessing.interpolation))
    resized = resized.clamp(0, 1) if isinstance(resized, Tensor) and resized.is_floating_point() else resized
    return transforms.center_crop(resized, list(preprocessing.crop))


def _loaded(levels: NDArray[Any]) -> Loaded:
    return to_pillow(levels) if levels.dtype == np.uint8 else torch.from_numpy(levels / 255).permute(2, 0, 1)


def _rounded(image: Loaded) -> Image.Image:
    return to_pillow(np.rint(_levels(image)).clip(0, 255).astype(np.uint8))


def _levels(image: Loaded) -> NDArray[Any]:
    return image.permute(1, 2, 0).numpy() * 255 if isinstance(image, Tensor) else np.atleast_3d(np.asarray(image))


def _norm(one: Loaded, other: Loaded, norm: str) -> float:
    """Of their difference, a row at a time, since a large photo has no room in floats."""
    first, second = _levels(one), _levels(other)
    if first.shape != second.shape:
        return math.inf
    rows = [np.linalg.norm((a.astype(np.float32) - b).ravel(), float(norm)) for a, b in zip(first, second, strict=True)]
    return float(np.linalg.norm(rows, float(norm))) / 255

"""Image classifiers from transformers, by name or from a `save_pretrained` folder. No remote code is run."""

import os
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import nn

from ..errors import UsageError, failing_as, some_of
from .card import PREPROCESSING_OPTIONS, Card
from .class_files import ClassNames, names_in
from .logits import ONE_ANSWER
from .zoo import Built, imagenet_aliases, imagenet_names

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


def build_transformers(card: Card) -> Built:
    try:
        from transformers import AutoImageProcessor, AutoModelForImageClassification
        from transformers.utils import cached_file
    except ImportError as error:
        raise UsageError(f"{card.architecture} needs transformers: pip install transformers") from error
    if card.weights:
        raise UsageError(
            "a transformers model brings its own weights; save yours with save_pretrained, and name that folder"
        )
    if card.preprocessing.keys() & PREPROCESSING_OPTIONS and not card.preprocess:
        raise UsageError("a transformers model's own image processor is used, so it takes no resize, crop, mean or std")
    source, in_half = card.architecture.removeprefix("hf:"), None
    load = partial(AutoModelForImageClassification.from_pretrained, source, trust_remote_code=False)
    with failing_as(UsageError, f"cannot load {card.architecture}"):
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        module, loading = load(dtype="auto", output_loading_info=True)  # as `pipeline` does
        if module.dtype != torch.float32:
            module, in_half = load(dtype=torch.float32), _AsSaved(module.eval())
    if missing := loading["missing_keys"]:
        raise UsageError(f"{card.architecture} is not a trained classifier: it has no {some_of(sorted(missing))}")

    if (problem := module.config.problem_type) in ("multi_label_classification", "regression"):
        raise UsageError(f"{card.architecture} is for {problem.replace('_', ' ')}, but {ONE_ANSWER}")

    def preprocess(image: Image.Image) -> torch.Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"][0]

    folder = os.path.dirname(cached_file(source, "config.json", local_files_only=True))
    files = tuple(sorted(entry.path for entry in os.scandir(folder) if entry.is_file()))
    weights = next((path for path in files if os.path.basename(path) in WEIGHTS_FILES), None)
    with failing_as(UsageError, f"cannot read the id2label of {card.architecture}"):
        classes = _classes(module.config.id2label)
    return Built(f"hf:{source}", module.eval(), {}, classes, weights, None, preprocess, files, in_half)


class _AsSaved(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    @torch.no_grad()
    def forward(self, model_input: torch.Tensor) -> torch.Tensor:
        """One image's logits."""
        logits = self.module(model_input[None].to(self.module.dtype)).logits[0].float()
        return nn.functional.pad(logits, (1, 0)) if len(logits) == 1 else logits


def _classes(by_number: dict[int, str]) -> ClassNames:
    if 0 not in by_number:  # as a class file that counts from 1
        return names_in(by_number)
    names = tuple(by_number[index] for index in range(len(by_number)))
    return ClassNames(() if names[0] == "LABEL_0" else names, _aliases(names))


def _aliases(names: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """ImageNet's classes are spelled "tench, Tinca tinca" here."""
    usual = imagenet_names()
    if len(names) == len(usual) and sum(map(str.startswith, names, usual, strict=True)) > 0.9 * len(usual):
        return tuple((name, *ids) for name, ids in zip(usual, imagenet_aliases(), strict=True))
    return ()

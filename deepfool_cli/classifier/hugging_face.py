"""Image classifiers from transformers, by name or from a `save_pretrained` folder. No remote code is run."""

import os

import huggingface_hub
import torch
from PIL import Image

from ..errors import UsageError, reason, some_of
from .card import PREPROCESSING_OPTIONS, Card
from .names import ClassNames
from .zoo import Built, imagenet_aliases, imagenet_names


def build_transformers(card: Card) -> Built:
    try:
        from transformers import AutoImageProcessor, AutoModelForImageClassification
    except ImportError as error:
        raise UsageError(f"{card.architecture} needs transformers: pip install transformers") from error
    if card.weights:
        raise UsageError(
            "a transformers model brings its own weights; save yours with save_pretrained, and name that folder"
        )
    if card.preprocessing.keys() & PREPROCESSING_OPTIONS and not card.preprocess:
        raise UsageError("a transformers model's own image processor is used, so it takes no resize, crop, mean or std")
    source = card.architecture.removeprefix("hf:")
    try:
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        module, loading = AutoModelForImageClassification.from_pretrained(
            source, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # the hub's client and each model's code raise their own kinds
        raise UsageError(f"cannot load {card.architecture}: {reason(error)}") from error
    if missing := loading["missing_keys"]:
        raise UsageError(f"{card.architecture} is not a trained classifier: it has no {some_of(sorted(missing))}")

    def preprocess(image: Image.Image) -> torch.Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"][0]

    config = huggingface_hub.try_to_load_from_cache(source, "config.json") if not os.path.isdir(source) else None
    folder = os.path.dirname(config) if isinstance(config, str) else source
    files = tuple(sorted(entry.path for entry in os.scandir(folder) if entry.is_file()))
    weights = next(
        (path for path in files if os.path.basename(path) in ("model.safetensors", "pytorch_model.bin")), None
    )
    names = tuple(module.config.id2label[index] for index in range(module.config.num_labels))
    classes = ClassNames(() if names[0] == "LABEL_0" else names, _aliases(names))
    return Built(f"hf:{source}", module.eval(), {}, classes, weights, preprocess=preprocess, other_files=files)


def _aliases(names: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """ImageNet's classes are spelled "tench, Tinca tinca" here."""
    usual = imagenet_names()
    if len(names) == len(usual) and sum(map(str.startswith, names, usual)) > 0.9 * len(usual):
        return tuple((name, *ids) for name, ids in zip(usual, imagenet_aliases(), strict=True))
    return ()

"""From a card to a classifier."""

import os
import re
from typing import Any

from ..data.preprocessing import INTERPOLATIONS, Preprocessing
from ..errors import UsageError
from ..settings import FOLDERS, INDICES
from .card import IMAGENET, PREPROCESSING_OPTIONS, Card, is_model_file
from .class_files import ClassNames, read_names
from .classifier import Classifier
from .hugging_face import build_transformers
from .logits import Logits
from .own_models import ONLY_WEIGHTS, build_custom, imported
from .own_preprocessing import study
from .zoo import Built, build_timm, build_torchvision, imagenet_aliases, imagenet_names

IMAGENET_CLASSES = 1000
WEIGHTS_ENTRY = re.compile(r"DEFAULT|IMAGENET1K_\w+|", re.IGNORECASE)  # as in resnet18:DEFAULT, which names no code
_KERAS = (
    "is a Keras model. With KERAS_BACKEND=torch, keras.saving.load_model gives a PyTorch module: write a card whose "
    "function returns it, behind a permute to channels-last"
)
OTHER_FILES = {
    ".onnx": "is an ONNX file, which has no gradients. Use the PyTorch model that it was exported from, or write a "
    "card whose function returns onnx2torch.convert(FILE)",
    **dict.fromkeys((".h5", ".hdf5", ".keras"), _KERAS),
    **dict.fromkeys((".ckpt", ".safetensors", ".bin"), ONLY_WEIGHTS),
}


def load(card: Card, progress: bool = False) -> Classifier:
    given = ClassNames(card.classes) if isinstance(card.classes, tuple) else None
    if card.classes_file:
        given = read_names(card.classes_file)
    elif card.classes == IMAGENET:
        given = ClassNames(imagenet_names())
    built = _build(card, progress)
    if card.preprocess:
        preprocessing = study(imported(card.preprocess, card), card.preprocess, card.preprocessing)
    elif built.preprocess:
        preprocessing = study(built.preprocess, "its image processor", card.preprocessing)
    else:
        preprocessing = _merge(built.preset, card.preprocessing)
    names, aliases = given or built.classes
    logits = Logits(built.module, preprocessing, card.output, len(names) or None)
    if given and len(names) != logits.class_count:
        raise UsageError(
            f"{card.classes_file or card.path} names {len(names)} classes, but the model has {logits.class_count}: "
            "give one name a line, in class order, with no heading"
        )
    if len(names) != logits.class_count or card.classes in (FOLDERS, INDICES):
        names, aliases = (), ()
    if len(names) == IMAGENET_CLASSES and names == imagenet_names():
        aliases = imagenet_aliases()
    return Classifier(
        built.name,
        logits,
        preprocessing,
        class_names=names or tuple(map(str, range(logits.class_count))),
        class_aliases=aliases,
        names_known=bool(names),
        weights_file=built.weights_file,
        code_file=built.code_file,
        other_files=built.other_files,
        in_half=built.in_half,
        weights_key=built.weights_key,
        assumptions=built.assumptions + (() if preprocessing.preprocess else _assumed_preprocessing(card, built)),
    )


def _assumed_preprocessing(card: Card, built: Built) -> tuple[str, ...]:
    """Only published weights come with theirs."""
    unknown = ("mean", "std") if built.code_file else PREPROCESSING_OPTIONS if card.weights else ()
    if not (assumed := [key for key in unknown if key not in card.preprocessing]):
        return ()
    options = ", ".join(f"--{key}" for key in assumed)
    return (
        f"assumed, since the weights do not say: {', '.join(assumed)}; if it was trained with others, give {options}",
    )


def _build(card: Card, progress: bool) -> Built:
    family, colon, rest = card.architecture.partition(":")
    if family == "timm":
        return build_timm(card)
    if family == "hf" or (os.path.isabs(card.architecture) and os.path.isdir(card.architecture)):
        return build_transformers(card)
    if card.path and (is_model_file(card.architecture) or (colon and not WEIGHTS_ENTRY.fullmatch(rest))):
        return build_custom(card)
    if advice := OTHER_FILES.get(os.path.splitext(card.architecture)[1].lower()):
        raise UsageError(f"{card.architecture} {advice}")
    return build_torchvision(card, progress)


def _merge(preset: dict[str, Any], given: dict[str, Any]) -> Preprocessing:
    """The card's keys, then the architecture's, then no normalisation at all."""
    keys: dict[str, Any] = {"interpolation": "bilinear", "mean": 0, "std": 1} | preset | given
    if "resize" not in keys and "crop" not in keys:
        raise UsageError("give the model's input size, with --resize or --crop, or as `resize` or `crop` in its card")
    resize = keys.get("resize") or keys["crop"]
    crop = _pair(keys.get("crop") or resize)
    # A preset whose own crop is the larger pads its input with black.
    if given.keys() & {"resize", "crop"} and any(side > room for side, room in zip(crop, _pair(resize), strict=True)):
        if "crop" in given and "resize" in given:
            raise UsageError(f"the crop {given['crop']} is larger than its resize {resize}")
        # One of the two is only the preset's, and gives way.
        resize, crop = (given["crop"], crop) if "crop" in given else (resize, _pair(resize))
    if keys["interpolation"] not in INTERPOLATIONS:
        raise UsageError(f"{keys['interpolation']} interpolation is not supported")

    channels = keys.get("channels") or (len(preset["mean"]) if "mean" in preset else 3)
    statistics = []
    for key in ("mean", "std"):
        values = keys[key] if isinstance(keys[key], list) else [keys[key]]
        if len(values) not in (1, channels):
            raise UsageError(f"with channels = {channels}, the card needs a {key} of that length, not {values}")
        statistics.append(tuple(map(float, values)) * (channels // len(values)))
    resize = resize if isinstance(resize, int) else _pair(resize)
    return Preprocessing(resize, crop, keys["interpolation"], statistics[0], statistics[1])


def _pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])

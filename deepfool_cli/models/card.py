"""Model cards: everything a user can say about a model. A bare name is a card with one key."""

import math
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..disk import read_text
from ..errors import UsageError, did_you_mean
from ..settings import FOLDERS, INDICES, ModelOptions

MODEL_FILES = (".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript")
PREPROCESSING_OPTIONS = ("resize", "crop", "mean", "std")
IMAGENET = "imagenet"  # as `classes`: ImageNet-1k's names


def _is_side(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_size(value: Any) -> bool:
    return _is_side(value) or (isinstance(value, list) and len(value) == 2 and all(map(_is_side, value)))


def _are_numbers(value: Any, above: float = -math.inf) -> bool:
    numbers = value if isinstance(value, list) else [value]
    return all(type(number) in (int, float) and above < number < math.inf for number in numbers)


KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "architecture": ("a string", lambda value: isinstance(value, str)),
    "weights": ("a path", lambda value: isinstance(value, str)),
    "classes": ("a path or a list of names", lambda value: isinstance(value, str | list)),
    "arguments": ("a table such as { width = 16 }", lambda value: isinstance(value, dict)),
    "preprocess": ('"file.py:function"', lambda value: isinstance(value, str) and ":" in value),
    "output": ("a position or a name", lambda value: type(value) in (int, str)),
    "channels": ("1 or 3", lambda value: type(value) is int and value in (1, 3)),
    "resize": ("a short side or [height, width]", _is_size),
    "crop": ("a side or [height, width]", _is_size),
    "interpolation": ('"bilinear" or "bicubic"', lambda value: value in ("bilinear", "bicubic")),
    "mean": ("a list of numbers", _are_numbers),
    "std": ("a list of positive numbers", lambda value: _are_numbers(value, above=0)),
}


@dataclass(frozen=True)
class Card:
    architecture: str
    weights: str | None = None
    classes: str | tuple[str, ...] | None = None  # a file, IMAGENET, FOLDERS, INDICES, or the names
    arguments: dict[str, Any] = field(default_factory=dict)  # for the class or function
    preprocess: str | None = None
    output: int | str | None = None  # the part of the model's output that holds the class scores
    preprocessing: dict[str, Any] = field(default_factory=dict)  # the keys that the card gives
    path: str | None = None  # only a card that is a file, or stands for a model file, may name code

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path or "")

    @property
    def classes_file(self) -> str | None:
        is_word = self.classes in (IMAGENET, FOLDERS, INDICES)
        return self.classes if isinstance(self.classes, str) and not is_word else None


def is_card(model: str) -> bool:
    return model.lower().endswith(".toml")


def is_model_file(model: str) -> bool:
    return model.lower().endswith(MODEL_FILES)


def runs_code(model: str) -> bool:
    """Such a model is accepted only from the command line."""
    return is_card(model) or is_model_file(model)


def model_options(
    model: str, weights: str | None = None, classes: str | None = None, **preprocessing: Any
) -> ModelOptions:
    """From `--model` and the options that go with it, as they were typed."""
    if runs_code(model) or os.path.isfile(os.path.join(model, "config.json")):
        model = os.path.abspath(model)
    if classes and classes not in (FOLDERS, INDICES):
        classes = os.path.abspath(classes)
    keys = {key: list(value) if isinstance(value, tuple) else value for key, value in preprocessing.items()}
    return ModelOptions(model, weights and os.path.abspath(weights), classes, **keys)


def card_for(options: ModelOptions) -> Card:
    """The model's card, with the other options laid over it."""
    model = options.model
    card = _read_card(model) if is_card(model) else Card(model, path=model if is_model_file(model) else None)
    given = {key: getattr(options, key) for key in PREPROCESSING_OPTIONS if getattr(options, key) is not None}
    _check(given, "")
    return replace(
        card,
        weights=options.weights or card.weights,
        classes=options.classes or card.classes,
        preprocessing=card.preprocessing | given,
    )


def _check(keys: dict[str, Any], where: str) -> None:
    for key, value in keys.items():
        if key not in KEYS:
            raise UsageError(f"{where}unknown key {key!r}{did_you_mean(key.lower(), KEYS)}")
        expected, is_valid = KEYS[key]
        if not is_valid(value):
            raise UsageError(f"{where}{key} must be {expected}, not {value!r}")


def _read_card(path: str) -> Card:
    try:
        keys = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    _check(keys, f"{path}: ")
    if "architecture" not in keys:
        raise UsageError(f"{path}: the key 'architecture' is missing")

    def beside_card(name: str) -> str:
        return os.path.join(os.path.dirname(path), os.path.expanduser(name))

    architecture, weights, classes = (keys.pop(key, None) for key in ("architecture", "weights", "classes"))
    if isinstance(classes, list):
        classes = tuple(map(str, classes))
    elif classes not in (None, IMAGENET):
        classes = beside_card(classes)
    if os.path.isfile(beside_card(os.path.join(architecture, "config.json"))):
        architecture = beside_card(architecture)
    return Card(
        architecture,
        weights=weights and beside_card(weights),
        classes=classes,
        arguments=keys.pop("arguments", {}),
        preprocess=keys.pop("preprocess", None),
        output=keys.pop("output", None),
        preprocessing=keys,
        path=path,
    )

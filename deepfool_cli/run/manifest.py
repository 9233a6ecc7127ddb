"""What run.json says, and whether two runs are the same."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..classifier.card import Card, describe, is_card
from ..errors import UsageError
from ..results import FORMAT_VERSION
from ..settings import Settings
from .ledger import file_stamp

if TYPE_CHECKING:
    from ..classifier.model import Classifier

# These say where to find the model. Two runs may spell them differently and still mean the same one.
MODEL_OPTIONS = ("model", "weights", "classes")
MODEL_IDENTITY = {
    "name": "model",
    "weights_sha256": "weights",
    "code_sha256": "model code",
    "preprocessing": "preprocessing",
    "class_names": "class names",
}


@dataclass(frozen=True)
class Request:
    """All that the user asked for that can change a row."""

    settings: Settings
    model: str
    weights: str | None = None
    classes: str | None = None
    labels: str | None = None

    def card(self) -> Card:
        return describe(self.model, self.weights, self.classes)

    def as_json(self) -> dict[str, Any]:
        def absolute(path: str | None) -> str | None:
            return path and os.path.abspath(path)

        return {
            "model": absolute(self.model) if is_card(self.model) else self.model,
            "weights": absolute(self.weights),
            "classes": absolute(self.classes),
            "labels": self.labels if self.labels == "folders" else absolute(self.labels),
            **asdict(self.settings),
        }

    def is_surely_the_model_of(self, manifest: dict[str, Any]) -> bool:
        """Whether the model can be vouched for without loading it, which would import torch."""
        asked, files = self.as_json(), manifest.get("model_files", {})
        return all(asked[option] == manifest["settings"].get(option) for option in MODEL_OPTIONS) and all(
            file_stamp(path) == stamp for path, stamp in files.items()
        )


def describe_model(classifier: "Classifier") -> dict[str, Any]:
    from ..classifier.model import weights_sha256
    from ..classifier.pretrained import file_sha256

    model = {
        "name": classifier.name,
        "weights_sha256": weights_sha256(classifier.module.module),
        "weights_file": classifier.weights_file,
        "weights_file_sha256": classifier.weights_file and file_sha256(classifier.weights_file),
        "code_sha256": classifier.code_file and file_sha256(classifier.code_file),
        "preprocessing": asdict(classifier.preprocessing),
        "class_names": classifier.class_names,
    }
    return json.loads(json.dumps(model))  # as it will read back, with lists for tuples


def make_manifest(request: Request, card: Card, classifier: "Classifier") -> dict[str, Any]:
    import numpy
    import PIL
    import torch
    import torchvision

    files = (card.path, card.classes_file, classifier.weights_file, classifier.code_file)
    libraries = {library.__name__: library.__version__ for library in (torch, torchvision, PIL, numpy)}
    return {
        "format_version": FORMAT_VERSION,
        "settings": request.as_json(),
        "versions": {"deepfool": __version__, "python": platform.python_version(), **libraries},
        "model_files": {path: file_stamp(path) for path in files if path},
        "model": describe_model(classifier),
    }


def model_differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    if stored["name"] != wanted["name"]:
        return [f"model {stored['name']}, not {wanted['name']}"]
    return [f"other {words}" for key, words in MODEL_IDENTITY.items() if stored.get(key) != wanted[key]]


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    found = [
        f"--{option.replace('_', '-')} {_shown(stored['settings'].get(option))}, not {_shown(value)}"
        for option, value in wanted["settings"].items()
        if option not in MODEL_OPTIONS and stored["settings"].get(option) != value
    ]
    return found + (model_differences(stored["model"], wanted["model"]) if "model" in wanted else [])


def refuse_differences(folder: str, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    if found := differences(stored, wanted):
        raise UsageError(f"{folder} was made with {'; '.join(found)}. Use another folder, or --overwrite")


def _shown(value: object) -> object:
    return "unset" if value is None else value

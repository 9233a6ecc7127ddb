"""What run.json says, and whether two runs are the same."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..disk import file_sha256, file_stamp
from ..errors import UsageError
from ..models.card import PREPROCESSING_OPTIONS, Card, classes_option, describe, located
from ..results import FORMAT_VERSION, SEARCH_VERSION, settings_of
from ..settings import Settings

if TYPE_CHECKING:
    from ..models.classifier import Classifier

# These say where to find the model. Two runs may spell them differently and still mean the same one.
MODEL_OPTIONS = ("model", "weights", "classes", *PREPROCESSING_OPTIONS)
MODEL_IDENTITY = {
    "weights_sha256": "weights",
    "code_sha256": "model code",
    "preprocessing": "preprocessing",
    "class_names": "class names",
}
FINGERPRINTS = {
    "fingerprint": "a model that gives other logits, so code or data that it uses has changed",
    "preprocess_fingerprint": "a preprocess function that gives other pixels",
}
FINGERPRINT_TOLERANCE = 1e-3  # of the largest value; machines differ by a hundredth of this


@dataclass(frozen=True)
class Request:
    """All that the user asked for that can change a row."""

    settings: Settings
    model: str
    weights: str | None = None
    classes: str | None = None
    labels: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)  # a card's keys, from options

    def card(self) -> Card:
        return describe(self.model, self.weights, self.classes, self.preprocessing)

    def as_json(self) -> dict[str, Any]:
        def absolute(path: str | None) -> str | None:
            return path and os.path.abspath(path)

        return {
            "model": located(self.model),
            "weights": absolute(self.weights),
            "classes": classes_option(self.classes),
            "labels": self.labels if self.labels == "folders" else absolute(self.labels),
            **{option: self.preprocessing.get(option) for option in PREPROCESSING_OPTIONS},
            **asdict(self.settings),
        }

    def is_surely_the_model_of(self, manifest: dict[str, Any]) -> bool:
        """Whether the model can be vouched for without loading it, which would import torch."""
        asked, files = self.as_json(), manifest.get("model_files", {})
        model = manifest["model"]
        own_preprocess = ":" in model["preprocessing"].get("preprocess", "")
        if own_preprocess or model.get("code_sha256") not in (None, model.get("weights_file_sha256")):
            return False  # the user's code can read any file
        return all(asked[option] == manifest["settings"].get(option) for option in MODEL_OPTIONS) and all(
            file_stamp(path) == stamp for path, stamp in files.items()
        )


def describe_model(classifier: "Classifier") -> dict[str, Any]:
    from ..models.classifier import weights_sha256
    from ..models.own_preprocessing import fingerprint_of

    model = {
        "name": classifier.name,
        "weights_sha256": weights_sha256(classifier.module.module),
        "weights_file": classifier.weights_file,
        "weights_file_sha256": classifier.weights_file and file_sha256(classifier.weights_file),
        "code_sha256": classifier.code_file and file_sha256(classifier.code_file),
        "fingerprint": classifier.module.fingerprint,
        "preprocess_fingerprint": fingerprint_of(classifier.preprocessing),
        "preprocessing": classifier.preprocessing.as_json(),
        "class_names": classifier.class_names,
    }
    return json.loads(json.dumps(model))  # as it will read back, with lists for tuples


def make_manifest(request: Request, card: Card, classifier: "Classifier", device: str) -> dict[str, Any]:
    import numpy
    import PIL
    import torch
    import torchvision

    files = (card.path, card.classes_file, classifier.weights_file, classifier.code_file, *classifier.other_files)
    libraries = {library.__name__: library.__version__ for library in (torch, torchvision, PIL, numpy)}
    return {
        "format_version": FORMAT_VERSION,
        "search_version": SEARCH_VERSION,
        "doubts": [],
        "settings": request.as_json(),
        "versions": {"deepfool": __version__, "python": platform.python_version(), **libraries},
        "device": device,
        "model_files": {path: file_stamp(path) for path in files if path},
        "model": describe_model(classifier),
    }


def model_differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """By content, whatever the model is called and wherever its files lie."""
    found = [f"other {words}" for key, words in MODEL_IDENTITY.items() if stored.get(key) != wanted[key]]
    if found and stored["name"] != wanted["name"]:
        return [f"model {stored['name']}, not {wanted['name']}"]
    for key, words in FINGERPRINTS.items():
        if not found and (values := stored.get(key)):
            change = max(abs(old - new) for old, new in zip(values, wanted[key], strict=False))
            found = [words] if change > FINGERPRINT_TOLERANCE * max(map(abs, values)) else []
    return found


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    before, now = (
        asdict(settings_of(run)) | {"labels": _kind(run["settings"].get("labels"))} for run in (stored, wanted)
    )
    found = [
        f"--{option.replace('_', '-').replace('radii', 'radius')} {_shown(before[option])}, not {_shown(value)}"
        for option, value in now.items()
        if before[option] != value
    ]
    return found + (model_differences(stored["model"], wanted["model"]) if "model" in wanted else [])


def _kind(labels: str | None) -> str | None:
    """A table may move, since each input's label is checked by itself."""
    return labels if labels in (None, "folders") else "FILE"


def refuse_differences(folder: str, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    if found := differences(stored, wanted):
        raise UsageError(f"{folder} was made with {'; '.join(found)}. Use another folder, or --overwrite")


def _shown(value: object) -> object:
    return "unset" if value in (None, ()) else ", ".join(map("{:g}".format, value)) if type(value) is tuple else value

"""run.json: what was asked for, and of which model."""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..disk import Stamp
from ..errors import UsageError, reason
from ..settings import FOLDERS, Mask, ModelOptions, Request, Settings

MANIFEST = "run.json"
FORMAT_VERSION = 2
SEARCH_VERSION = 2  # raised when the search or its checks change enough to move a figure
FINGERPRINT_TOLERANCE = 1e-3  # of the largest value; machines differ by a hundredth of this


@dataclass(frozen=True)
class ModelIdentity:
    """A model is known by its content, whatever it is called and wherever its files lie."""

    name: str
    weights_sha256: str | None = None  # of the tensors
    weights_file: str | None = None
    weights_key: str | None = None  # if that file holds several sets
    weights_file_sha256: str | None = None
    code_sha256: str | None = None
    fingerprint: list[float] | None = None  # its logits on a made-up image
    preprocess_fingerprint: list[float] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)

    def differences(self, other: ModelIdentity) -> list[str]:
        """What this one has in place of the other's, in words. With none, they are the same model."""
        differs = {
            "other weights": self.weights_sha256 != other.weights_sha256,
            "other model code": self.code_sha256 != other.code_sha256,
            "other preprocessing": self.preprocessing != other.preprocessing,
            "other class names": self.class_names != other.class_names,
        }
        if found := [words for words, is_so in differs.items() if is_so]:
            return found if self.name == other.name else [f"model {self.name}, not {other.name}"]
        if _are_apart(self.fingerprint, other.fingerprint):
            return ["a model that gives other logits, so code or data that it uses has changed"]
        if _are_apart(self.preprocess_fingerprint, other.preprocess_fingerprint):
            return ["a preprocess function that gives other pixels"]
        return []


@dataclass(frozen=True)
class Manifest:
    request: Request
    model: ModelIdentity
    search_version: int = SEARCH_VERSION
    doubts: list[str] = field(default_factory=list)  # why the model can have no robust accuracy
    assumptions: list[str] = field(default_factory=list)  # what was guessed about the model, in words
    versions: dict[str, str] = field(default_factory=dict)
    device: str | None = None
    model_files: dict[str, Stamp] = field(default_factory=dict)  # spare an idle rerun the loading
    inputs: int = 0  # that the run set out to do ...
    listed: bool = True  # ... and whether that is all of them
    migrated_from: int | None = None

    @property
    def model_title(self) -> str:
        """Published weights go by their name, and the user's own by their file and hash."""
        model, options = self.model, self.request.options
        if not model.weights_sha256 or not (options.weights or os.path.isabs(options.model)):
            return model.name
        architecture = re.sub(r":[A-Z0-9_]+_V\d\w*$", "", model.name)
        digest = (model.weights_file_sha256 or model.weights_sha256)[:8]
        key = f":{model.weights_key}" if model.weights_key else ""
        return f"{architecture} with {os.path.basename(model.weights_file or 'its own weights')}{key} ({digest})"

    @property
    def preprocessing_title(self) -> str:
        steps = self.model.preprocessing
        sizes = (steps["resize"], steps["crop"])
        resize, crop = (size if isinstance(size, int) else "{} x {}".format(*size) for size in sizes)
        if "preprocess" in steps:
            return f"preprocessed by {steps['preprocess']}, to {crop}"
        return f"resize {resize} ({steps['interpolation']}), crop {crop}, mean {steps['mean']}, std {steps['std']}"

    def differences(self, request: Request, model: ModelIdentity | None = None) -> list[str]:
        """Why this run's rows cannot stand for that request's, in words."""
        ours, theirs = _as_typed(self.request), _as_typed(request)
        found = [f"--{name} {ours[name]}, not {theirs[name]}" for name in ours if ours[name] != theirs[name]]
        return found + (self.model.differences(model) if model else [])

    def as_bytes(self) -> bytes:
        settings, options, labels = self.request
        content = {
            "format_version": FORMAT_VERSION,
            "settings": options._asdict() | {"labels": labels} | asdict(settings),
            **{name: value for name, value in vars(self).items() if name != "request" and value is not None},
        }
        content["progress"] = {name: content.pop(name) for name in ("inputs", "listed")}
        return json.dumps(content, indent=2, default=asdict).encode() + b"\n"

    @classmethod
    def read(cls, folder: str) -> Manifest:
        """What is newer than the run takes its default."""
        path = os.path.join(folder, MANIFEST)
        try:
            content = {"search_version": 1} | json.loads(Path(path).read_bytes())
            if (version := content["format_version"]) <= FORMAT_VERSION:
                given = content["settings"]
                given["mask"] = given.get("mask") and Mask(**given["mask"])
                options = ModelOptions(given["model"], *map(given.get, ModelOptions._fields[1:]))
                content["request"] = Request(_record(Settings, given), options, given.get("labels"))
                content["model"] = _record(ModelIdentity, content["model"])
                content |= {"migrated_from": 1} if version == 1 else content.get("progress", {})
                return _record(cls, content)
        except OSError as error:
            raise UsageError(f"{folder} is not an output folder: {MANIFEST}: {reason(error)}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(f"{path} is damaged, or was not written by deepfool") from error
        raise UsageError(f"{folder} has format version {version}, which needs a newer deepfool")


def is_run_folder(folder: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        path = Path(folder, MANIFEST)
        return path.is_file() and "deepfool" in json.loads(path.read_bytes())["versions"]
    return False


def _record(kind: Any, content: dict[str, Any]) -> Any:
    return kind(**{each.name: content[each.name] for each in fields(kind) if each.name in content})


def _are_apart(ours: list[float] | None, theirs: list[float] | None) -> bool:
    if not ours or not theirs:  # format 1 has no fingerprints
        return False
    change = max(abs(our - their) for our, their in zip(ours, theirs, strict=False))
    return change > FINGERPRINT_TOLERANCE * max(map(abs, ours))


def _as_typed(request: Request) -> dict[str, object]:
    options = asdict(request.settings)
    radii = [radius for radius in (*options.pop("radii"), options.pop("budget")) if radius is not None]
    options["radius"] = ", ".join(f"{radius:.9g}" for radius in radii) or None
    options["survive"] = " and ".join(options["survive"]) or None
    options["mask"] = request.settings.mask and request.settings.mask.name
    # A table may move, since each input's label is checked by itself.
    options["labels"] = request.labels if request.labels in (None, FOLDERS) else "FILE"
    return {name.replace("_", "-"): "unset" if value is None else value for name, value in options.items()}

"""Deciding what the labels mean for this model, before any work is done."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .. import datasets
from ..data.dataset import Label
from ..errors import UsageError, some_of
from ..models.card import FOLDERS, INDICES
from ..models.classifier import Classifier
from ..results import is_run_folder
from .labels import Labels, OwnLabels
from .manifest import Request

log = logging.getLogger(__name__)


def with_classes_named(
    classifier: Classifier,
    request: Request,
    stored: dict[str, Any] | None,
    labels: Labels,
    inputs: dict[str, Label | None],
    streaming: bool,
) -> Classifier:
    """`inputs` are those met so far, with their labels."""
    count = len(classifier.class_names)
    earlier = tuple(stored["model"]["class_names"]) if stored else ()
    same_option = stored and stored["settings"].get("classes") == request.as_json()["classes"]
    # A run keeps the reading that it began with. Format 1 read class files and checkpoints more literally.
    if stored and same_option and len(earlier) == count and (not classifier.names_known or "migrated_from" in stored):
        classifier = replace(classifier, class_names=earlier)
    elif request.classes == FOLDERS:
        classifier = _named_by(classifier, _class_folders(inputs, count, look_around=True))
    elif request.labels == "folders" and request.classes != INDICES and not classifier.names_known:
        classifier = _without_names(classifier, _class_folders(inputs, count, look_around=streaming))
    if isinstance(labels, OwnLabels):
        classifier = _with_names_of_data_sets(classifier, inputs)
    _check(classifier, {*labels.listed(), *(label for label in inputs.values() if label is not None)})
    return classifier


def _with_names_of_data_sets(classifier: Classifier, inputs: dict[str, Label | None]) -> Classifier:
    """A data set's classes go by name. If it has as many as the model, and none is known by another place, by order."""
    files = {member[0] for member in map(datasets.split, inputs) if member}
    names = next(filter(None, (datasets.open_dataset(file).class_names for file in sorted(files))), ())
    if len(names) != len(classifier.class_names):
        return classifier
    if not classifier.names_known:
        return replace(classifier, class_names=names, names_known=True)
    for index, name in enumerate(names):
        with suppress(UsageError):
            if classifier.classes.find(name) != index:
                return classifier
    known = classifier.class_aliases or [()] * len(names)
    return replace(classifier, class_aliases=tuple((*others, name) for others, name in zip(known, names, strict=True)))


def _class_folders(inputs: dict[str, Label | None], count: int, look_around: bool) -> list[str]:
    """In the order of torchvision's ImageFolder. The inputs may cover only some, whose neighbours are the rest."""
    folders = {os.path.dirname(datasets.as_file_path(path)) for path in inputs}
    if look_around and folders and len(set(map(os.path.basename, folders))) < count and os.path.isdir(min(folders)):
        with os.scandir(os.path.dirname(min(folders))) as entries:
            folders |= {e.path for e in entries if e.is_dir() and e.name[0] != "." and not is_run_folder(e.path)}
    return sorted(set(map(os.path.basename, folders)))


def _named_by(classifier: Classifier, folders: list[str]) -> Classifier:
    if len(folders) != (count := len(classifier.class_names)):
        raise UsageError(
            f"the model has {count} classes, but the inputs lie in {len(folders)} folders ({some_of(folders)}); "
            "list the classes in order in a file, and give it with --classes"
        )
    log.info("taking the classes from the folders, in ImageFolder's order: %s", some_of(folders))
    return replace(classifier, class_names=tuple(folders), class_aliases=(), names_known=True)


def _without_names(classifier: Classifier, folders: list[str]) -> Classifier:
    if not all(name.isdecimal() for name in folders):
        return _named_by(classifier, folders)
    indices = classifier.class_names
    padded = any(name != str(int(name)) for name in folders)
    as_trained = folders if len(folders) == len(indices) else [] if padded else sorted(indices)
    if moved := [(name, index) for index, name in enumerate(as_trained) if int(name) != index and name in folders]:
        raise UsageError(
            f"the folder {moved[0][0]} is class {moved[0][1]} in ImageFolder's order. If the model was trained that "
            "way, add --classes folders; if a folder's number is its class, add --classes indices"
        )
    return classifier


def _check(classifier: Classifier, texts: set[Label]) -> None:
    faults = []
    for text in sorted(texts, key=str):
        try:
            classifier.classes.find(text)
        except UsageError as error:
            faults.append(f"label {error}")
        if len(faults) > 3:  # each suggestion searches every class name
            faults[3] = "and more"
            break
    if faults and not classifier.names_known:
        faults.append("name the model's classes with --classes")
    if faults:
        raise UsageError("; ".join(faults))

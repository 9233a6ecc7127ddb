"""Deciding what the labels mean for this model, before any work is done."""

import logging
import os
from dataclasses import replace

from ..data.inputs import Input, Label, NamedClass
from ..data.listing import Listing
from ..errors import UsageError, some_of
from ..models.classifier import Classifier
from ..results.manifest import Manifest, is_run_folder
from ..settings import FOLDERS, INDICES, Request

log = logging.getLogger(__name__)


def with_classes_named(
    classifier: Classifier, request: Request, stored: Manifest | None, listing: Listing
) -> Classifier:
    count, option = len(classifier.class_names), request.options.classes
    inputs = list((listing.offered or listing.met).values())
    # A run keeps the reading that it began with. Format 1 read class files and checkpoints more literally.
    is_open = not classifier.names_known or (stored and stored.migrated_from)
    if stored and is_open and (stored.request.options.classes, len(stored.model.class_names)) == (option, count):
        classifier = replace(classifier, class_names=tuple(stored.model.class_names))
    elif option == FOLDERS:
        classifier = _named_by(classifier, _class_folders(inputs, count, look_around=True))
    elif request.labels == FOLDERS and option != INDICES and not classifier.names_known:
        classifier = _without_names(classifier, _class_folders(inputs, count, look_around=listing.streaming))
    if request.labels is None and not classifier.names_known:
        classifier = _with_names_of_data_sets(classifier, inputs)
    in_table = [line.label for line in listing.table.lines] if listing.table else []
    _check(classifier, {*in_table, *(item.label for item in inputs if item.label is not None)})
    return classifier


def _with_names_of_data_sets(classifier: Classifier, inputs: list[Input]) -> Classifier:
    datasets = {item.member.dataset: item.member.open for item in inputs if item.member}
    names = next(filter(None, (datasets[path]().labels.class_names for path in sorted(datasets))), ())
    if len(names) != len(classifier.class_names):
        return classifier
    log.info("taking the classes from the data set, in its order: %s", some_of(names))
    return replace(classifier, class_names=names, names_known=True)


def _class_folders(inputs: list[Input], count: int, look_around: bool) -> list[str]:
    """In the order of torchvision's ImageFolder. The inputs may cover only some, whose neighbours are the rest."""
    folders = {os.path.dirname(item.as_file) for item in inputs}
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
    elif faults and len(classifier.class_names) in {len(text.among) for text in texts if isinstance(text, NamedClass)}:
        faults.append("if the data set's classes are in the model's order, add --classes indices")
    if faults:
        raise UsageError("; ".join(faults))

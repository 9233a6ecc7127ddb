"""The labels that a data set brings: which of its arrays or columns holds them, and what their values mean."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..errors import UsageError, some_of
from .inputs import Label, NamedClass

log = logging.getLogger(__name__)

LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "category"}
NEUTRAL_WORDS = {"id", "ids", "idx", "index", "fine"}  # label_id and CIFAR-100's fine_label are plain labels
PREDICTIONS = re.compile(r"pred.*|logits?|prob.*|scores?|outputs?|hat|adv")
BOOKKEEPING = {"id", "ids", "idx", "index", "indices", "fold", "folds", "split", "group", "groups", "order"}
SPLITS = {"train", "val", "valid", "validation", "test"}
HIDDEN = -1  # as a published test set has it


def choose(names: Iterable[str], fitting: Collection[str], of_classes: Collection[str], images: str, file: str) -> str:
    """The name of the labels, or "". Only the `fitting` have an entry for each image, and `of_classes` may hold
    classes whatever they are called."""
    own = _words(images)
    usable = [name for name in names if _may_be_labels(_words(name), own)]
    worded = [name for name in usable if _words(name) & LABEL_WORDS]
    plain = [name for name in worded if _words(name) <= LABEL_WORDS | NEUTRAL_WORDS | own]  # y_test for x_test
    likeliest_first = (
        [name for name in plain if name in fitting and name.lower() in ("label", "labels")],
        [name for name in plain if name in fitting],
        plain,  # so that the caller says what is wrong with it
        [name for name in worded if name in fitting],
        [name for name in usable if name in of_classes and not _words(name) & BOOKKEEPING],
    )
    found = next(filter(None, likeliest_first), [""])
    if len(found) > 1:
        raise UsageError(f"{file}: any of {some_of(found)} may be the labels; call that one `labels`, or give --labels")
    if of_classes and not found[0]:
        log.warning("%s has no labels, unless they are in %s; if so, call that `labels`", file, some_of(of_classes))
    return found[0]


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word}


def _may_be_labels(words: set[str], of_images: set[str]) -> bool:
    is_another_split = words & SPLITS and of_images & SPLITS and not words & of_images & SPLITS
    return not is_another_split and not any(map(PREDICTIONS.fullmatch, words))


def as_labels(values: Sequence[Any], subject: str, class_names: tuple[str, ...] = ()) -> list[Label | None]:
    """From names or indices, which may be stored as floats."""
    labels = [_as_label(value, subject) for value in values]
    numbers = {label for label in labels if isinstance(label, int)}
    # Without class names, a negative number among others may be a class, as in -1 and +1.
    if min(numbers - {HIDDEN} if class_names or numbers == {HIDDEN} else numbers, default=0) < 0:
        raise UsageError(
            f"{subject} has the label {min(numbers)}, but classes count from 0. Renumber them, or give --labels"
        )
    if class_names and max(numbers, default=0) >= len(class_names):
        raise UsageError(f"{subject} has the label {max(numbers)}, but names only {len(class_names)} classes")
    meanings: dict[Label | None, Label | None] = {HIDDEN: None}
    counts = Counter(class_names)
    for place, name in enumerate(class_names):
        meanings[place] = NamedClass(name if counts[name] == 1 else f"{name} ({place})", place, class_names)
    return [meanings.get(label, label) for label in labels]


def _as_label(value: Any, subject: str) -> Label | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float) and float(value).is_integer():
        return int(value)
    raise not_one_each(subject, f"it has {value!r:.40}")


def not_one_each(subject: str, fault: str) -> UsageError:
    return UsageError(
        f"{subject} must hold one class for each image, as an index, a name or a one-hot row, but {fault}. "
        "Mend it, or give --labels"
    )

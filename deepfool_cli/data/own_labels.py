"""The labels that a data set brings: which of its arrays or columns holds them, and what their values mean."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import UsageError, some_of
from .inputs import Label, NamedClass

log = logging.getLogger(__name__)

LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "category", "true", "truth", "gt"}
IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "input", "inputs"}
SPLITS = {"train", "val", "valid", "validation", "test"}
SECONDARY = {"name", "names", "text", "coarse", "ids"}  # label_name gives way to label_id, and coarse_label to any
PREDICTIONS = re.compile(r"pred.*|logits?|prob.*|scores?|outputs?|hat|adv")
BOOKKEEPING = {"id", "ids", "idx", "index", "indices", "fold", "folds", "split", "group", "groups", "order"}
HIDDEN = -1  # as a published test set has it


class Column(NamedTuple):
    """Or an array, beside the images."""

    name: str
    fits: bool  # it has an entry for each image
    has_integers: bool
    has_class_names: bool = False

    @property
    def words(self) -> set[str]:
        return _words(self.name)


def choose(columns: Sequence[Column], images: str | None, file: str) -> str | None:
    """The name of the labels. `images` is the name of their array; a table's y is a coordinate, and its lone
    integer column may be anything."""
    own = _words(images or "") - IMAGE_WORDS
    label_words = LABEL_WORDS if images else LABEL_WORDS - {"y"}
    usable = [column for column in columns if _may_be_labels(column.words, own)]
    unnamed = [column for column in usable if not column.words & BOOKKEEPING]
    named = [each for each in usable if each.words & label_words or (each.has_class_names and each in unnamed)]
    main = [column for column in named if not column.words & (SECONDARY | SPLITS) - own]
    likeliest_first = (
        [column for column in main if column.words & own],  # y_test for x_test
        [column for column in named if column.fits and column.name.lower() in ("label", "labels")],
        [column for column in main if column.fits],
        [column for column in named if column.fits],
        main,  # so that the caller says what is wrong with it
        [column for column in unnamed if column.fits and column.has_integers and images],
    )
    found = [column.name for column in next(filter(None, likeliest_first), [])]
    if len(found) > 1:
        raise UsageError(f"{file}: any of {some_of(found)} may be the labels; keep one as `labels`, or give --labels")
    if not found and (unused := [column.name for column in columns if column.fits and column.has_integers]):
        log.warning("%s has no labels, unless they are in %s; if so, call that `labels`", file, some_of(unused))
    return found[0] if found else None


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word}


def _may_be_labels(words: set[str], of_images: set[str]) -> bool:
    is_another_split = words & SPLITS and of_images & SPLITS and not words & of_images & SPLITS
    return not is_another_split and not any(map(PREDICTIONS.fullmatch, words - of_images))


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

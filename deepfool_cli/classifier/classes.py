"""Class names: reading a list of them, and finding the class that a user means."""

import operator
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import SupportsIndex
from unicodedata import normalize

from ..errors import UsageError, did_you_mean, reason, some_of

NUMBER = re.compile(r"([0-9]+)(?:[.,]0+)?")  # spreadsheets save 3 as 3.0


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {reason(error)}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_names(path: str | Path) -> tuple[str, ...]:
    return tuple(name for line in read_text(path).splitlines() if (name := line.strip()))


@cache
def wordnet_ids() -> tuple[str, ...]:
    """The ids of ImageNet-1k's classes, in class order."""
    return read_names(Path(__file__).with_name("imagenet_wordnet_ids.txt"))


def comparable(text: str) -> str:
    """The form in which letter case, word separators and number spelling do not matter."""
    if number := NUMBER.fullmatch(text.strip()):
        return str(int(number[1]))
    return re.sub(r"[\s_]+|(?<=\w)-", " ", normalize("NFKC", text).casefold()).strip()


class ClassIndex:
    """Looks a class up by name, index or WordNet id."""

    def __init__(self, names: Sequence[str], imagenet: bool) -> None:
        self._names = names
        keys = [comparable(name) for name in names]
        # Where class 0 is named "1", a number could mean two classes. It is then only ever a name.
        indices_are_clear = all(key == str(index) or not key.isdecimal() for index, key in enumerate(keys))
        self._classes: defaultdict[str, set[int]] = defaultdict(set)
        for index, key in enumerate(keys):
            self._classes[key].add(index)
            if indices_are_clear:
                self._classes[str(index)].add(index)
            if imagenet:
                self._classes[wordnet_ids()[index]].add(index)

    def find(self, text: str | SupportsIndex) -> int:
        """The class that a user means. Only the API can give an integer, which is always an index."""
        if not isinstance(text, str):
            if not 0 <= (index := operator.index(text)) < len(self._names):
                raise UsageError(f"the model's classes run from 0 to {len(self._names) - 1}, so {text} is none")
            return index
        matches = sorted(self._classes.get(comparable(text), ()))
        if not matches:
            hint = "" if NUMBER.fullmatch(text) else did_you_mean(text, self._names)
            raise UsageError(f"{text!r} matches none of the model's {len(self._names)} classes{hint}")
        if len(matches) > 1:
            listed = some_of(f"{index} {self._names[index]}" for index in matches)
            raise UsageError(f"{text!r} matches several classes ({listed}), so give its index")
        return matches[0]

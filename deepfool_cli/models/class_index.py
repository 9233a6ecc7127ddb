"""Finding the class that a user means."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import SupportsFloat

from ..data.inputs import NamedClass
from ..data.label_tables import NUMBER, comparable
from ..errors import UsageError, did_you_mean, some_of

log = logging.getLogger(__name__)

MANY = 100  # classes


@cache
def wordnet_ids() -> tuple[str, ...]:
    """The ids of ImageNet-1k's classes, in class order."""
    return tuple(Path(__file__).with_name("imagenet_wordnet_ids.txt").read_text().split())


class ClassIndex:
    """Looks a class up by name, alias or index."""

    def __init__(self, names: Sequence[str], aliases: Sequence[Sequence[str]] = ()) -> None:
        self._names = names
        self._in_order: dict[tuple[str, ...], bool] = {}
        self._classes: defaultdict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            for spelling in (name, *(aliases[index] if aliases else ())):
                self._classes[comparable(spelling)].add(index)
        # Where class 0 is named "1", a number could mean two classes. It is then only ever a name.
        if all(found == {int(key)} for key, found in self._classes.items() if key.isdecimal()):
            self._classes.update({str(index): {index} for index in range(len(names))})

    def find(self, text: str | SupportsFloat) -> int:
        """The class that a user means. Only the API can give a number, which is always an index."""
        if not isinstance(text, str):
            if not 0 <= (index := _whole_number(text)) < len(self._names):
                raise UsageError(f"the model's classes run from 0 to {len(self._names) - 1}, so {text} is none")
            return index
        if isinstance(text, NamedClass):
            if text.among not in self._in_order:
                self._in_order[text.among] = self._has_the_order_of(text.among)
            if self._in_order[text.among]:
                return text.place
        matches = sorted(self._classes.get(comparable(text), ()))
        if not matches:
            hint = "" if NUMBER.fullmatch(text) else did_you_mean(text, self._names)
            raise UsageError(f"{text!r} matches none of the model's {len(self._names)} classes{hint}")
        if len(matches) > 1:
            listed = some_of(f"{index} {self._names[index]}" for index in matches)
            raise UsageError(f"{text!r} matches several classes ({listed}), so give its index")
        return matches[0]

    def _has_the_order_of(self, names: tuple[str, ...]) -> bool:
        """Whether a data set's indices are the model's: most names must say so, and none may say otherwise."""
        if len(names) != len(self._names):
            return False
        unconfirmed = []
        for index, name in enumerate(names):
            if any(index in self._classes.get(comparable(part), ()) for part in (name, *name.split(","))):
                continue
            # ImageNet's two cranes are the model's "crane bird" and "crane". Among few classes, that is no excuse.
            is_short_for_ours = len(names) >= MANY and comparable(name) in comparable(self._names[index]).split()
            if len(self._classes.get(comparable(name), ())) == 1 and not is_short_for_ours:
                return False
            unconfirmed.append(f"{name!r} is {self._names[index]!r}")
        if 2 * len(unconfirmed) >= len(names):
            return False
        if unconfirmed:
            log.info("the data set's classes are in the model's order, so assuming %s", some_of(unconfirmed))
        return True


def _whole_number(value: SupportsFloat) -> int:
    with suppress(TypeError, ValueError, RuntimeError):
        if float(value).is_integer():
            return int(float(value))
    raise UsageError(f"a class is a name or a whole number, not {value!r}")

"""Class files, in the forms that they are published and saved in."""

import ast
import csv
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..disk import read_text
from ..errors import UsageError, failing_as

WORDNET_ID = re.compile(r"(n\d{8})[\s,;:]+(.+)")
NUMBER_FIRST = re.compile(r"(\d+)(?:\.0)?(?:\s*[:,;|=.)\t]\s*|\s+)(\S.*)")
NUMBER_LAST = re.compile(r"(.*?\S)\s*[:,;|=\t]\s*(\d+)")


class ClassNames(NamedTuple):
    names: tuple[str, ...] = ()
    aliases: tuple[tuple[str, ...], ...] = ()  # for each class, what else a label may call it


def read_names(path: str) -> ClassNames:
    text = read_text(path).strip()
    with failing_as(UsageError, f"cannot read the class names in {path}", (ValueError, SyntaxError, TypeError)):
        is_literal = re.fullmatch(r"""[\[{]\s*["'\d\[{].*[\]}]""", text, re.DOTALL)
        return names_in(_literal(text) if is_literal else _lines(text))


def names_in(content: Any) -> ClassNames:
    """From a list of names, or a mapping between numbers and names. A name may come after its WordNet id."""
    numbers: Sequence[int] = ()
    if isinstance(content, Mapping) and "id2label" in content:
        content = content["id2label"]
    if isinstance(content, Mapping):
        by_name = all(type(value) is int for value in content.values())
        content = _Numbered([(value, key) if by_name else (key, value) for key, value in content.items()])
    if isinstance(content, _Numbered):
        pairs = sorted(((int(number), name) for number, name in content), key=lambda pair: pair[0])
        numbers, content = [number for number, _ in pairs], [name for _, name in pairs]
        first = min(1, *numbers)
        if wrong := [due for due, number in enumerate(numbers, first) if number != due]:
            raise ValueError(f"its numbers skip or repeat at {wrong[0]}")
    spellings = [_spellings(entry) for entry in content]
    if numbers and numbers[0] == 1:  # labels will count from 1 too
        spellings = [(*known, str(number)) for known, number in zip(spellings, numbers, strict=True)]
    return ClassNames(tuple(known[0] for known in spellings), tuple(known[1:] for known in spellings))


class _Numbered(list[tuple[Any, Any]]):
    """Pairs of a number and a name."""


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(text)  # as Python prints a list or a dict


def _lines(text: str) -> list[Any]:
    lines = [line for raw in text.splitlines() if (line := raw.strip(" \t,;\xa0"))]
    if len(lines) == 1:
        return [name.strip() for name in re.split(r"[,;\t]", lines[0])]
    if table := _named_column(lines):
        return table
    bare = [line.replace('"', "") for line in lines]
    for pattern, order in ((NUMBER_FIRST, (1, 2)), (NUMBER_LAST, (2, 1))):
        matches = [pattern.fullmatch(line) for line in bare]
        headings = next((index for index, match in enumerate(matches) if match), len(lines))
        pairs = [match.group(*order) for match in matches[headings:] if match]
        numbers = sorted(int(number) for number, _ in pairs)
        # Names such as "20 km/h" and "50 km/h" begin with numbers too, but those do not count the lines.
        counts_lines = len(numbers) > 1 and numbers[0] <= 1 and numbers[-1] <= 2 * len(numbers)
        if counts_lines and headings <= 3 and len(pairs) == len(lines) - headings:
            return _Numbered((number, name.strip("' ")) for number, name in pairs)
    return [next(csv.reader([line]))[0] if line[0] == line[-1] == '"' else line for line in lines]


def _named_column(lines: list[str]) -> list[Any]:
    """The numbers and names of a table that has further columns, as its headings show."""
    for separator in ",;\t|":
        for start in range(min(3, len(lines))):
            headings, *rows = ([cell.strip() for cell in row] for row in csv.reader(lines[start:], delimiter=separator))
            if len(headings) < 3 or not rows or any(heading.isdecimal() for heading in headings):
                continue
            columns = [[row[index] if index < len(row) else "" for row in rows] for index in range(len(headings))]
            counting = [column for column in columns if all(map(str.isdecimal, column))]
            if not counting:
                continue
            texts = {head: column for head, column in zip(headings, columns, strict=True) if column not in counting}
            for word in ("name", "class", "label"):
                if len(named := [column for head, column in texts.items() if word in head.lower()]) == 1:
                    return _Numbered(zip(counting[0], named[0], strict=True))
            raise ValueError(f"it has the columns {', '.join(headings)}; head the one with the names `name`")
    return []


def _spellings(entry: Any) -> tuple[str, ...]:
    """The name first."""
    if isinstance(entry, Mapping):
        raise ValueError("expected names, not objects")
    text = " ".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)
    if match := WORDNET_ID.fullmatch(text):
        return match[2].partition(",")[0], match[1], match[2], text
    return (text,)

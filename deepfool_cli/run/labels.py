"""True labels, as text, from folder names or from a table."""

import csv
import io
import os
from collections import defaultdict
from typing import NamedTuple

from ..classifier.classes import comparable, read_text
from ..errors import UsageError, reason
from ..images.find import has_image_extension
from .inputs import folded, resolved

SEPARATORS = ",;\t|"
PATH_HEADINGS = ("path", "file", "filename", "file name", "filepath", "file path", "image", "image path", "input")
LABEL_HEADINGS = ("label", "labels", "true label", "class", "class name", "category", "target")


class FolderLabels:
    def of(self, path: str) -> str | None:
        return os.path.basename(os.path.dirname(path))

    def listed(self) -> set[str]:
        return set()


class _Line(NamedTuple):
    number: int
    path: str
    label: str


class TableLabels:
    """A row's path is absolute, or relative to the table or the current directory, or the end of an input's."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._lines = _read_table(table)
        self._exact: defaultdict[str, list[_Line]] = defaultdict(list)
        self._endings: defaultdict[str, list[_Line]] = defaultdict(list)
        self._matched: dict[str, str] = {}
        for line in self._lines:
            path = os.path.normpath(line.path.replace("\\", os.sep))
            meanings = [os.path.abspath(os.path.join(base, path)) for base in (os.path.dirname(table), "")]
            if exact := next(filter(os.path.isfile, meanings), None):
                self._exact[resolved(exact)].append(line)
            else:
                self._endings[folded(path).lstrip(os.sep)].append(line)

    def listed(self) -> set[str]:
        return {line.label for line in self._lines}

    def of(self, path: str) -> str | None:
        lines = self._exact.get(resolved(path)) or self._by_ending(path)
        if other := next((line for line in lines if comparable(line.label) != comparable(lines[0].label)), None):
            raise UsageError(f"{self._table}: lines {lines[0].number} and {other.number} give {path} two labels")
        return lines[0].label if lines else None

    def _by_ending(self, path: str) -> list[_Line]:
        parts = folded(path).split(os.sep)
        for start in range(len(parts)):
            if lines := self._endings.get(ending := os.sep.join(parts[start:])):
                if (other := self._matched.setdefault(ending, path)) != path:
                    raise UsageError(
                        f"{self._table}, line {lines[0].number}: {lines[0].path} could be {other} or {path}; "
                        "give more of its path"
                    )
                return lines
        return []


Labels = FolderLabels | TableLabels


def _read_table(table: str) -> list[_Line]:
    text = read_text(table)
    try:
        readings = [_parse(text, separator) for separator in SEPARATORS]
    except csv.Error as error:
        raise UsageError(f"cannot read {table}: {reason(error)}") from error
    rows, (path_column, label_column) = max(readings, key=lambda reading: _fit(*reading))
    lines = []
    for number, cells in rows:
        path, label, *_ = (cells[column] if column < len(cells) else "" for column in (path_column, label_column))
        if path and label:
            lines.append(_Line(number, path, label))
        elif has_image_extension(path):
            raise UsageError(f"{table}, line {number}: {path} has no label")
    if not lines:
        raise UsageError(f"{table} has no rows of the form path,label")
    return lines


Rows = list[tuple[int, list[str]]]


def _parse(text: str, separator: str) -> tuple[Rows, tuple[int, int]]:
    """The rows below any title and headings, and the columns of the path and the label."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    for index, (_, cells) in enumerate(rows):
        headings = [comparable(cell) for cell in cells]
        paths, labels = (
            [headings.index(h) for h in known if h in headings] for known in (PATH_HEADINGS, LABEL_HEADINGS)
        )
        if paths and labels:
            return [row for row in rows[index + 1 :] if row[1] != cells], (paths[0], labels[0])
        filled = [column for column, cell in enumerate(cells) if cell]
        paths = [column for column in filled if has_image_extension(cells[column])]
        if len(filled) == 2 and len(paths) == 1:
            return rows[index:], (paths[0], sum(filled) - paths[0])
    return [], (0, 1)


def _fit(rows: Rows, columns: tuple[int, int]) -> int:
    return sum(len(cells) > max(columns) for _, cells in rows)

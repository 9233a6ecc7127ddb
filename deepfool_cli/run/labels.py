"""True labels, as text, from folder names or from a table."""

import csv
import io
import os
import re
from collections import defaultdict
from typing import NamedTuple

from .. import datasets
from ..data.dataset import Label
from ..data.find import has_image_extension
from ..errors import UsageError, reason, some_of
from ..models.class_files import read_text
from ..models.class_index import comparable
from .inputs import folded, resolved

SEPARATORS = ",;\t|"
# Likeliest first, and without spaces, since ClassId and class_id are alike.
PATH_HEADINGS = "path file filename filepath image imagepath imagename imagefile img input imageid fname id".split()  # noqa: SIM905
LABEL_HEADINGS = "label labels truelabel class classname classid labelid category target breed species".split()  # noqa: SIM905


class OwnLabels:
    """Those that a data set holds."""

    def of(self, path: str) -> Label | None:
        member = datasets.split(path)
        return datasets.open_dataset(member[0]).members.get(member[1]) if member else None

    def listed(self) -> set[str]:
        return set()


class FolderLabels:
    def of(self, path: str) -> str | None:
        return os.path.basename(os.path.dirname(datasets.as_file_path(path)))

    def listed(self) -> set[str]:
        return set()


class _Line(NamedTuple):
    number: int
    path: str
    label: str


class TableLabels:
    """A row's path is absolute, or relative to the table or the current directory, or the end of an input's,
    with or without its extension."""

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

    def __str__(self) -> str:
        return self._table

    def listed(self) -> set[str]:
        return {line.label for line in self._lines}

    def of(self, path: str) -> str | None:
        lines = self._exact.get(resolved(path)) or self._by_ending(path, path)
        for spelling in (file := datasets.as_file_path(path), os.path.splitext(file)[0]):
            lines = lines or self._by_ending(path, spelling)
        if other := next((line for line in lines if comparable(line.label) != comparable(lines[0].label)), None):
            raise UsageError(f"{self._table}: lines {lines[0].number} and {other.number} give {path} two labels")
        return lines[0].label if lines else None

    def _by_ending(self, path: str, spelling: str) -> list[_Line]:
        parts = folded(spelling).split(os.sep)
        for start in range(len(parts)):
            if lines := self._endings.get(ending := os.sep.join(parts[start:])):
                if (other := self._matched.setdefault(ending, path)) != path:
                    raise UsageError(
                        f"{self._table}, line {lines[0].number}: {lines[0].path} could be {other} or {path}; "
                        "give more of its path"
                    )
                return lines
        return []


Labels = OwnLabels | FolderLabels | TableLabels


def labels_from(option: str | None) -> Labels:
    return OwnLabels() if option is None else FolderLabels() if option == "folders" else TableLabels(option)


def _read_table(table: str) -> list[_Line]:
    text = read_text(table)
    try:
        splits = [_split(text, separator) for separator in SEPARATORS]
    except csv.Error as error:
        raise UsageError(f"cannot read {table}: {reason(error)}") from error
    readings = list(map(_find_columns, splits))
    if not any(map(_fit, readings)):
        readings = [
            _find_columns([(number, _split_at_space(line)) for number, line in enumerate(text.splitlines(), 1)])
        ]
    rows, (path_column, label_column), unknown = max(readings, key=_fit)
    if unknown or not rows:
        found = unknown or max((cells for split in splits for _, cells in split[:1]), key=len, default=[])
        raise UsageError(
            f"{table} has no rows of the form path,label: it has the columns {some_of(map(repr, found), 8)}, "
            "but needs one headed path, file or id and one headed label or class"
        )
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


class _Reading(NamedTuple):
    rows: Rows  # below any title and headings
    columns: tuple[int, int] = (0, 1)  # of the path and the label
    unknown_headings: list[str] | None = None  # under which the other column may be anything, such as a fold


def _split(text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]


def _split_at_space(line: str) -> list[str]:
    """After the extension, since both the path and the label may have spaces of their own."""
    match = re.fullmatch(r"(.*?\.\w+) +(\S.*)", line.strip())
    return list(match.groups()) if match else line.split()


def _find_columns(rows: Rows) -> _Reading:
    above: list[str] = []
    for index, (_, cells) in enumerate(rows):
        headings = [comparable(cell).replace(" ", "") for cell in cells]
        paths, labels = (
            [headings.index(h) for h in known if h in headings] for known in (PATH_HEADINGS, LABEL_HEADINGS)
        )
        if paths and labels:
            return _Reading([row for row in rows[index + 1 :] if row[1] != cells], (paths[0], labels[0]))
        filled = [column for column, cell in enumerate(cells) if cell]
        paths = [column for column in filled if has_image_extension(cells[column]) or datasets.split(cells[column])]
        if len(filled) == 2 and len(paths) == 1:
            label = sum(filled) - paths[0]
            is_headed = [column for column, cell in enumerate(above) if cell] == filled
            is_unknown = is_headed and comparable(above[label]).replace(" ", "") not in LABEL_HEADINGS
            return _Reading(rows[index:], (paths[0], label), above if is_unknown else None)
        above = cells if filled else above
    return _Reading([])


def _fit(reading: _Reading) -> int:
    return sum(len(cells) > max(reading.columns) for _, cells in reading.rows)

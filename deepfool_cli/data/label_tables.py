"""Tables of paths and labels, in the forms that they are published and saved in."""

import csv
import io
import re
from typing import NamedTuple
from unicodedata import normalize

from ..disk import read_text
from ..errors import UsageError, failing_as, some_of
from .inputs import DATASET, MEMBER
from .kinds import has_image_extension

NUMBER = re.compile(r"([0-9]+)(?:[.,]0+)?")  # spreadsheets save 3 as 3.0
SEPARATORS = ",;\t|"
# Likeliest first, and without spaces, since ClassId and class_id are alike.
PATH_HEADINGS = "path file filename filepath image imagepath imagename imagefile img input imageid fname id".split()  # noqa: SIM905
LABEL_HEADINGS = "label labels truelabel class classname classid labelid category target breed species".split()  # noqa: SIM905


class Line(NamedTuple):
    number: int
    path: str
    label: str


def comparable(text: str) -> str:
    """The form in which letter case, word separators and number spelling do not matter."""
    if number := NUMBER.fullmatch(text.strip()):
        return str(int(number[1]))
    return re.sub(r"[\s_]+|(?<=\w)-", " ", normalize("NFKC", text).casefold()).strip()


def read_table(table: str) -> list[Line]:
    if DATASET.fullmatch(table):
        raise UsageError(
            f"--labels takes a text table of paths and labels, which {table} is not. "
            "Save it as CSV, or for an array, save the images and the labels in one .npz"
        )
    text = read_text(table)
    with failing_as(UsageError, f"cannot read {table}", csv.Error):
        splits = [_split(text, separator) for separator in SEPARATORS]
    readings = list(map(_find_columns, splits))
    if not any(map(_fit, readings)):
        readings = [_find_columns(list(enumerate(map(_split_at_space, text.splitlines()), 1)))]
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
            lines.append(Line(number, path, label))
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
        paths = [headings.index(known) for known in PATH_HEADINGS if known in headings]
        labels = [headings.index(known) for known in LABEL_HEADINGS if known in headings]
        if paths and labels:
            return _Reading([row for row in rows[index + 1 :] if row[1] != cells], (paths[0], labels[0]))
        filled = [column for column, cell in enumerate(cells) if cell]
        paths = [column for column in filled if has_image_extension(cells[column]) or MEMBER.fullmatch(cells[column])]
        if len(filled) == 2 and len(paths) == 1:
            label = sum(filled) - paths[0]
            is_headed = [column for column, cell in enumerate(above) if cell] == filled
            is_unknown = is_headed and comparable(above[label]).replace(" ", "") not in LABEL_HEADINGS
            return _Reading(rows[index:], (paths[0], label), above if is_unknown else None)
        above = cells if filled else above
    return _Reading([])


def _fit(reading: _Reading) -> int:
    return sum(len(cells) > max(reading.columns) for _, cells in reading.rows)

"""results.csv. docs/output.md says what each column means."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

from ..errors import UsageError, failing_as, some_of

RESULTS = "results.csv"

Status = Literal["fooled", "not_fooled", "misclassified", "error"]
STATUSES: tuple[Status, ...] = get_args(Status)


class Row(NamedTuple):
    """A figure that does not exist is None. A new column goes at the end."""

    input: str = ""
    output: str | None = None
    status: Status = "error"
    l2: float | None = None
    iterations: int | None = None
    clean_class: int | None = None
    clean_name: str | None = None
    clean_prob: float | None = None
    adv_class: int | None = None
    adv_name: str | None = None
    adv_prob: float | None = None
    linf: float | None = None
    l2_model: float | None = None
    rho: float | None = None
    gradients: int | None = None
    label: int | None = None
    message: str | None = None
    linf_model: float | None = None
    distance: float | None = None
    searched: float | None = None
    name: str | None = None
    input_sha256: str | None = None
    gradient_check: str | None = None

    def rounded(self) -> Row:
        """To the seven digits that float32 can vouch for."""
        values: Iterable[Any] = (float(f"{value:.7g}") if isinstance(value, float) else value for value in self)
        return Row(*values)


COLUMNS: dict[str, type] = {
    column: next((kind for kind in (float, int) if kind in get_args(hint)), str)
    for column, hint in Row.__annotations__.items()
}
FIRST_COLUMNS = Row._fields[:18]  # every format has these; the rest are empty where a file lacks them

# A spreadsheet would run such a cell. Leading apostrophes count, so that the guard can be taken off again.
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
# The bytes of a file name that are not UTF-8, and any backslash that could be mistaken for their escape.
UNWRITABLE = re.compile(r"[\udc80-\udcff]|\\(?=x(?:5c|[89a-f][0-9a-f]))")
ESCAPE = re.compile(r"\\x(5c|[89a-f][0-9a-f])")


def printable(text: str) -> str:
    """Valid UTF-8 for any file name: a stray byte becomes \\xNN."""
    return UNWRITABLE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def csv_header() -> str:
    return _line(COLUMNS)


def csv_line(row: Row) -> str:
    return _line(map(_cell, COLUMNS, row, strict=True))


def parse_line(line: str) -> Row:
    return _row(dict(zip(COLUMNS, next(csv.reader(io.StringIO(line, newline=""))), strict=False)))


def _row(record: dict[str, str]) -> Row:
    return Row._make(_value(column, record.get(column, "")) for column in COLUMNS)


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # with its own \r\n ending, the writer quotes both characters
    return text.getvalue()[:-2] + "\n"


def _cell(column: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    guard = ("./" if column == "output" else "'") if FORMULA.match(value) else ""
    return guard + printable(value)


def _value(column: str, cell: str) -> Any:
    if not cell:
        return None
    if COLUMNS[column] is not str:
        if not math.isfinite(number := COLUMNS[column](cell)):
            raise ValueError(f"{column} is {cell}")
        return number
    text = cell[1:] if cell[0] == "'" and FORMULA.match(cell) else cell
    return ESCAPE.sub(lambda match: os.fsdecode(bytes.fromhex(match[1])), text)


def read_rows(path: str) -> list[Row]:
    with failing_as(UsageError, f"cannot read {path}"), open(path, encoding="utf-8-sig", newline="") as file:
        records = csv.DictReader(file)
        if missing := [column for column in FIRST_COLUMNS if column not in (records.fieldnames or ())]:
            raise ValueError(f"expected a comma-separated header with {some_of(missing)}")
        return [_checked(record, records.line_num) for record in records if any(record.values())]


def _checked(record: dict[str, str], line: int) -> Row:
    try:
        row = _row(record)
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from error
    if row.status not in STATUSES:
        raise ValueError(f"line {line}: {row.status!r} is not a status")
    needed = ["input"] + ["clean_class"] * (row.status != "error")
    needed += ["output", "l2", "l2_model", "adv_class"] * (row.status == "fooled")
    if empty := [column for column in needed if getattr(row, column) is None]:
        raise ValueError(f"line {line}: a {row.status} row needs {some_of(empty)}")
    return row

"""The public format of an output folder: results.csv and run.json."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from .errors import UsageError, reason, some_of
from .settings import Settings, Status

FORMAT_VERSION = 2
SEARCH_VERSION = 2  # raised when the search or its checks change enough to move a figure
RESULTS = "results.csv"
MANIFEST = "run.json"

COLUMNS: dict[str, type] = {
    "input": str,
    "output": str,
    "status": str,
    "l2": float,
    "iterations": int,
    "clean_class": int,
    "clean_name": str,
    "clean_prob": float,
    "adv_class": int,
    "adv_name": str,
    "adv_prob": float,
    "linf": float,
    "l2_model": float,
    "rho": float,
    "gradients": int,
    "label": int,
    "message": str,
    "linf_model": float,
    "distance": float,
    "searched": float,
    "name": str,
    "input_sha256": str,
    "gradient_check": str,
}
FIRST_COLUMNS = list(COLUMNS)[:18]  # every format has these; the rest are empty where a file lacks them
STATUSES: tuple[Status, ...] = get_args(Status)

Row = dict[str, Any]  # every column, with None for a figure that does not exist

# A spreadsheet would run such a cell. Leading apostrophes count, so that the guard can be taken off again.
FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
# The bytes of a file name that are not UTF-8, and any backslash that could be mistaken for their escape.
UNWRITABLE = re.compile(r"[\udc80-\udcff]|\\(?=x(?:5c|[89a-f][0-9a-f]))")
ESCAPE = re.compile(r"\\x(5c|[89a-f][0-9a-f])")


def make_row(**values: Any) -> Row:
    """Figures keep the seven digits that float32 can vouch for."""
    return dict.fromkeys(COLUMNS) | {
        column: float(f"{value:.7g}") if isinstance(value, float) else value for column, value in values.items()
    }


def printable(text: str) -> str:
    """Valid UTF-8 for any file name: a stray byte becomes \\xNN."""
    return UNWRITABLE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def csv_header() -> str:
    return _line(COLUMNS)


def csv_line(row: Row) -> str:
    return _line(_cell(column, row[column]) for column in COLUMNS)


def parse_line(line: str) -> Row:
    return _row(dict(zip(COLUMNS, next(csv.reader(io.StringIO(line, newline=""))), strict=False)))


def _row(record: dict[str, str]) -> Row:
    return {column: _value(column, record.get(column, "")) for column in COLUMNS}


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


def inside(folder: str, output: str) -> str | None:
    """The path of an `output` cell, unless it leads out of the folder, by `..` or by a link."""
    if "\0" in output:
        return None
    path = os.path.realpath(os.path.join(folder, output))
    return path if path.startswith(os.path.join(os.path.realpath(folder), "")) else None


def read_manifest(folder: str) -> dict[str, Any]:
    path = os.path.join(folder, MANIFEST)
    try:
        with open(path, "rb") as file:
            manifest = json.load(file)
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UsageError(f"{folder} has format version {version}, which needs a newer deepfool")
        settings_of(manifest), manifest["model"]["name"]
    except OSError as error:
        raise UsageError(f"{folder} is not an output folder: {MANIFEST}: {reason(error)}") from error
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or was not written by deepfool") from error
    manifest = {"search_version": 1, "doubts": []} | manifest
    return manifest | {"format_version": FORMAT_VERSION} | ({"migrated_from": 1} if version == 1 else {})


def manifest_bytes(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest, indent=2).encode() + b"\n"


def is_run_folder(folder: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        path = Path(folder, MANIFEST)
        return path.is_file() and "deepfool" in json.loads(path.read_bytes())["versions"]
    return False


def model_title(manifest: dict[str, Any]) -> str:
    """Published weights go by their name, and the user's own by their file and hash."""
    model, settings = manifest["model"], manifest["settings"]
    if not model.get("weights_sha256") or not (settings.get("weights") or os.path.isabs(settings["model"])):
        return model["name"]
    architecture = re.sub(r":[A-Z0-9_]+_V\d\w*$", "", model["name"])
    digest = (model.get("weights_file_sha256") or model["weights_sha256"])[:8]
    return f"{architecture} with {os.path.basename(model.get('weights_file') or 'its own weights')} ({digest})"


def preprocessing_title(manifest: dict[str, Any]) -> str:
    steps = manifest["model"]["preprocessing"]
    resize, crop = (
        size if isinstance(size, int) else "{} x {}".format(*size) for size in (steps["resize"], steps["crop"])
    )
    if "preprocess" in steps:
        return f"preprocessed by {steps['preprocess']}, to {crop}"
    return f"resize {resize} ({steps['interpolation']}), crop {crop}, mean {steps['mean']}, std {steps['std']}"


def settings_of(manifest: dict[str, Any]) -> Settings:
    """A setting that is newer than the run takes its default."""
    return Settings(
        **{name: value for name, value in manifest["settings"].items() if name in Settings.__dataclass_fields__}
    )


@dataclass(frozen=True)
class StoredRun:
    folder: str
    manifest: dict[str, Any]
    settings: Settings
    rows: list[Row]
    unfinished: str | None = None  # how, in words
    left_out: int = 0  # rows, for a comparison
    alias: str | None = None  # for a folder that is not kept
    files: dict[str, bytes | None] | None = None  # in place of that folder: the outputs of some of the inputs

    @property
    def title(self) -> str:
        return self.alias or self.folder

    @classmethod
    def read(cls, folder: str) -> "StoredRun":
        manifest = read_manifest(folder)
        rows, progress = read_rows(os.path.join(folder, RESULTS)), manifest.get("progress", {})
        unfinished = None
        if len(rows) < progress.get("inputs", 0):
            unfinished = f"unfinished: {len(rows)} of {progress['inputs']} inputs have a row"
        elif not progress.get("listed", True):
            unfinished = f"unfinished: it has {len(rows)} rows, and had not reached the end of its list of inputs"
        return cls(folder, manifest, settings_of(manifest), rows, unfinished)


def read_rows(path: str) -> list[Row]:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            records = csv.DictReader(file)
            if missing := [column for column in FIRST_COLUMNS if column not in (records.fieldnames or ())]:
                raise ValueError(f"expected a comma-separated header with {some_of(missing)}")
            return [_checked(record, records.line_num) for record in records if any(record.values())]
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"cannot read {path}: {reason(error)}") from error


def _checked(record: dict[str, str], line: int) -> Row:
    try:
        row = _row(record)
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from error
    if row["status"] not in STATUSES:
        raise ValueError(f"line {line}: {row['status']!r} is not a status")
    needed = ["input"] + ["clean_class"] * (row["status"] != "error")
    needed += ["output", "l2", "l2_model", "adv_class"] * (row["status"] == "fooled")
    if empty := [column for column in needed if row[column] is None]:
        raise ValueError(f"line {line}: a {row['status']} row needs {some_of(empty)}")
    return row

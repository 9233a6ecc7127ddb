"""Finding the same image in several runs, wherever their data lay."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..results.rows import Row
from ..results.stored_run import StoredRun


def on_shared_inputs(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """The runs with only the images that all have, in the same order."""
    partners = [_partners(runs[0], run) for run in runs[1:]]
    shared = [index for index in range(len(runs[0].rows)) if all(index in found for found in partners)]
    columns = [dict(enumerate(runs[0].rows)), *partners]
    return [replace(run, rows=[rows[index] for index in shared]) for run, rows in zip(runs, columns, strict=True)]


def first_like(run: StoredRun, others: Sequence[StoredRun]) -> StoredRun | None:
    """The one to compare it with: the first in its norm."""
    return next((other for other in others if other.settings.norm == run.settings.norm), None)


def common_folder(run: StoredRun) -> str:
    return os.path.commonpath({os.path.dirname(os.path.abspath(row.input)) for row in run.rows} or {os.sep})


def names(run: StoredRun) -> list[str]:
    """Each row's relative path. Format 1 did not record it."""
    root = common_folder(run)
    return [row.name or row.input.removeprefix(root).lstrip(os.sep) for row in run.rows]


def _partners(first: StoredRun, other: StoredRun) -> dict[int, Row]:
    """For the first run's rows, by index. Content decides; a row that has no hash goes by its path."""
    keys: list[Callable[[Row, str], object]] = [
        lambda row, name: row.input_sha256 and (row.input_sha256, name),
        lambda row, name: row.input_sha256,
        lambda row, name: row.input,
        lambda row, name: name,
    ]
    ours, theirs = (dict(enumerate(zip(run.rows, names(run), strict=True))) for run in (first, other))
    found: dict[int, Row] = {}
    for key in keys:
        waiting: defaultdict[object, deque[int]] = defaultdict(deque)
        for index, item in theirs.items():
            waiting[key(*item)].append(index)
        for index, (row, name) in list(ours.items()):
            if (value := key(row, name)) and (candidates := waiting[value]):
                hashes = {row.input_sha256, theirs[candidates[0]][0].input_sha256} - {None}
                if len(hashes) <= 1:
                    found[index] = theirs.pop(candidates.popleft())[0]
                    del ours[index]
    return found

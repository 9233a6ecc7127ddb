"""A run as reports and `verify` see it."""

import os
from dataclasses import dataclass

from ..errors import UsageError
from ..settings import NORM_PREFIXES, Settings
from .manifest import MANIFEST, Manifest
from .rows import RESULTS, Row, read_rows


@dataclass(frozen=True)
class StoredRun:
    folder: str  # or only a title, if the run is in memory
    manifest: Manifest
    rows: list[Row]
    unfinished: str | None = None  # how, in words
    left_out: int = 0  # rows, for a comparison
    files: dict[str, bytes | None] | None = None  # in place of a folder: the outputs of some of the inputs

    @property
    def settings(self) -> Settings:
        return self.manifest.request.settings

    @property
    def rounds_inputs(self) -> bool:
        """Whether an array's floats were taken as 8-bit pixels."""
        return not self.settings.evaluates or self.manifest.search_version == 1

    @classmethod
    def read(cls, folder: str) -> StoredRun:
        manifest, rows = Manifest.read(folder), read_rows(os.path.join(folder, RESULTS))
        return cls(folder, manifest, rows, how_unfinished(len(rows), manifest.inputs, manifest.listed))


def how_unfinished(rows: int, inputs: int, listed: bool = True) -> str | None:
    if rows < inputs:
        return f"unfinished: {rows} of {inputs} inputs have a row"
    return None if listed else f"unfinished: it has {rows} rows, and had not reached the end of its list of inputs"


def read_runs(folder: str) -> list[StoredRun]:
    """A run, or those that an evaluation made in this folder."""
    inner = [os.path.join(folder, name) for name in NORM_PREFIXES]
    inner = [path for path in inner if os.path.isfile(os.path.join(path, MANIFEST))]
    paths = inner if inner and not os.path.exists(os.path.join(folder, MANIFEST)) else [folder]
    runs = list(map(StoredRun.read, paths))
    if runs[0].manifest.model.differences(runs[-1].manifest.model):
        raise UsageError(
            f"{runs[0].folder} and {runs[-1].folder} are of different models, so one is left from an earlier "
            "evaluation. Name the one that you mean, or evaluate both norms again with --overwrite"
        )
    return runs

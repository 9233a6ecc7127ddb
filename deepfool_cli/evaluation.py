"""Measuring robust accuracy: from inputs and radii to rows. The command, the API and the benchmarks all come here.

What the rows then support is for `report/evidence.py` to say. torch is imported only once it is needed.
"""

import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from .errors import UsageError
from .results import MANIFEST, SEARCH_VERSION, Row, StoredRun, make_row
from .run.folder import OutputFolder
from .run.inputs import Input, Shard
from .run.job import Job, Listener
from .run.manifest import model_differences
from .settings import EVALUATE, NORM_PREFIXES, Radius, Settings

if TYPE_CHECKING:
    import torch

    from .engine.files.source import Source
    from .engine.outcome import Outcome
    from .models.classifier import Classifier

CANDIDATES = 20  # for the way to the boundary; the search at a radius tries every class
WAIT_SECONDS = 30  # for another process's first sign of life
EVIDENCE = ("clean_class", "distance", "searched", "gradient_check", "gradients")


def plan(radii: Sequence[Radius], refine: int = 0, white_level: int | None = None) -> dict[str, Settings]:
    """A run for each norm, by the name of its folder. With no radius, one that finds every image's L2 distance."""
    for norm, radius in radii:
        if norm not in NORM_PREFIXES.values():
            raise UsageError("give each radius its norm, l2 or linf, as in l2:0.5 or linf:8/255")
        if not 0 <= radius < math.inf:
            raise UsageError(f"a radius must be a number, 0 or more, not {radius}")
        if norm == "inf" and radius > 1:
            raise UsageError("pixels run from 0 to 1, so write an L∞ radius in grey levels as linf:8/255")
    common = Settings(EVALUATE, CANDIDATES, refine=refine, size="model", format="npy", white_level=white_level)
    runs = {
        name: replace(common, norm=norm, radii=tuple(radius.value for radius in radii if radius.norm == norm))
        for name, norm in NORM_PREFIXES.items()
    }
    return {name: settings for name, settings in runs.items() if settings.radii} or {"l2": common}


def of_files(job: Job, inputs: Sequence[Input], folder: str | None, listener: Listener, pictured: int = 0) -> StoredRun:
    """The rows of these inputs alone. Without a folder, only `pictured` of them keep their example, for a page."""
    if folder is None:
        return job.run_in_memory(inputs, listener, pictured)
    job.run(inputs, False, folder, listener)
    return _rows_for(folder, job.summary.inputs)


def of_sources(
    classifier: "Classifier",
    settings: Settings,
    sources: Iterator["Source"],
    count: int | None,
    device: "torch.device",
    batch_size: int | None = None,
    tuned: bool = True,
    keep: Callable[["Outcome"], None] = lambda outcome: None,
) -> StoredRun:
    """For images in memory, each tagged with its place. They are read as the work goes on, and only `keep` holds on
    to any. A model that can have no figure is refused before the work starts."""
    from .engine.attacker import Attack

    def refuse(doubts: list[str]) -> None:
        if doubts:
            raise UsageError(f"no robust accuracy can be given: {doubts[0]}")

    def deliver(outcome: "Outcome") -> None:
        figures = {column: outcome.metrics.get(column) for column in EVIDENCE}
        row = make_row(status=outcome.status, message=outcome.message, label=outcome.source.label, **figures)
        rows[outcome.source.tag] = _SparseRow((column, value) for column, value in row.items() if value is not None)
        keep(outcome)

    rows: dict[int, Row] = {}
    Attack(classifier, settings, device, batch_size, count, tuned, heed=refuse).run_all(sources, deliver)
    model = {"name": classifier.name, "class_names": classifier.class_names}
    manifest = {"search_version": SEARCH_VERSION, "doubts": [], "settings": asdict(settings), "model": model}
    return StoredRun(classifier.name, manifest, settings, [rows[place] for place in range(len(rows))])


def once_all_shards_are_in(runs: list[StoredRun], inputs: Collection[str], shard: Shard) -> list[StoredRun]:
    """Waits for as long as the other shards are at work. If they never come, the runs stay unfinished."""
    last_count, deadline = -1, math.inf
    while True:
        for run in runs:
            with OutputFolder(run.folder, shard) as folder:
                folder.wait_for_other_shards()
        runs = [_rows_for(run.folder, inputs) for run in runs]
        if (count := sum(len(run.rows) for run in runs)) != last_count:
            last_count, deadline = count, time.monotonic() + WAIT_SECONDS
        if not any(run.unfinished for run in runs) or time.monotonic() > deadline:
            return runs
        time.sleep(1)


def read_runs(folder: str) -> list[StoredRun]:
    """A run, or those that an evaluation made in this folder."""
    inner = [os.path.join(folder, name) for name in NORM_PREFIXES]
    inner = [path for path in inner if os.path.isfile(os.path.join(path, MANIFEST))]
    paths = inner if inner and not os.path.exists(os.path.join(folder, MANIFEST)) else [folder]
    first, *others = runs = list(map(StoredRun.read, paths))
    for other in others:
        if model_differences(first.manifest["model"], other.manifest["model"]):
            raise UsageError(
                f"{first.folder} and {other.folder} are of different models, so one is left from an earlier "
                "evaluation. Name the one that you mean, or evaluate both norms again with --overwrite"
            )
    return runs


def _rows_for(folder: str, inputs: Collection[str]) -> StoredRun:
    run, wanted = StoredRun.read(folder), set(inputs)
    rows = [row for row in run.rows if row["input"] in wanted]
    unfinished = f"unfinished: {len(rows)} of {len(wanted)} inputs have a row" if len(rows) < len(wanted) else None
    return replace(run, rows=rows, unfinished=unfinished)


class _SparseRow(dict[str, Any]):
    """Without its empty columns, which would be most of a large evaluation's memory."""

    __slots__ = ()

    def __missing__(self, column: str) -> None:
        return None

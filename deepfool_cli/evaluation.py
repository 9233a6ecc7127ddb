"""Measuring robust accuracy: from inputs and radii to rows. The command, the API and the benchmarks all come here.

What the rows then support is for `report/evidence.py` to say. torch is imported only once it is needed.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .data.inputs import Input
from .errors import UsageError
from .machine import Shard
from .results.manifest import Manifest, ModelIdentity
from .results.rows import Row
from .results.stored_run import StoredRun, how_unfinished
from .run.folder import OutputFolder
from .run.job import Job
from .settings import EVALUATE, NORM_PREFIXES, Mask, ModelOptions, Radius, Request, Settings

if TYPE_CHECKING:
    from .engine.outcome import Outcome
    from .engine.spaces.source import Source
    from .run.workers import Workers

CANDIDATES = 20  # for the way to the boundary; the search at a radius tries every class
WAIT_SECONDS = 30  # for another process's first sign of life


def plan(
    radii: Sequence[Radius], refine: int = 0, white_level: int | None = None, mask: Mask | None = None
) -> dict[str, Settings]:
    """A run for each norm, by the name of its folder. With no radius, one that finds every image's L2 distance."""
    radii = [radius.checked() for radius in radii]
    common = Settings(
        EVALUATE, CANDIDATES, refine=refine, size="model", format="npy", white_level=white_level, mask=mask
    )
    runs = {
        name: replace(common, norm=norm, radii=tuple(radius.value for radius in radii if radius.norm == norm))
        for name, norm in NORM_PREFIXES.items()
    }
    return {name: settings for name, settings in runs.items() if settings.radii} or {"l2": common}


def of_files(job: Job, inputs: Sequence[Input], folder: str | None, pictured: int = 0) -> StoredRun:
    """The rows of these inputs alone. Without a folder, only `pictured` of them keep their example, for a page."""
    if folder is None:
        return job.run_in_memory(inputs, pictured)
    job.run(inputs, folder)
    return _rows_for(folder, job.listing.met)


def of_sources(
    workers: Workers, sources: Iterable[Source], keep: Callable[[Source, Outcome], None] | None = None
) -> StoredRun:
    """For images in memory. They are read as the work goes on, and only `keep` holds on to any."""

    def deliver(source: Source, outcome: Outcome) -> None:
        rows[outcome.ticket] = outcome.row.rounded()
        if keep:
            keep(source, outcome)

    if doubts := workers.doubts():
        raise UsageError(f"no robust accuracy can be given: {doubts[0]}")
    rows, name = dict[int, Row](), workers.classifier.name
    workers.run_in_memory(sources, deliver)
    model = ModelIdentity(name, class_names=list(workers.classifier.class_names))
    manifest = Manifest(Request(workers.settings, ModelOptions(name)), model)
    return StoredRun(name, manifest, [rows[ticket] for ticket in range(len(rows))])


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


def _rows_for(folder: str, inputs: Collection[str]) -> StoredRun:
    run = StoredRun.read(folder)
    rows = [row for row in run.rows if row.input in inputs]
    return replace(run, rows=rows, unfinished=how_unfinished(len(rows), len(inputs)))

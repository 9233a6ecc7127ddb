"""deepfool evaluate"""

import logging
import os
from dataclasses import replace
from typing import Any

import click

from ..errors import UsageError
from ..settings import Settings
from . import options as shared
from .streams import console

log = logging.getLogger(__name__)


@click.command(cls=shared.Command)
@shared.radii(shared.FIRST, "l2:R|linf:R")
@shared.option(
    shared.FIRST, "-o", "--output", type=shared.FILE, metavar="OUT", help="Keep the runs, in OUT/l2 and OUT/linf."
)
@shared.running
@shared.reporting
def evaluate(output: str | None, **options: Any) -> int:
    """Measure robust accuracy, as papers report it: in floats, against a thorough attack.

    With no --radius, finds every image's L2 distance.
    """
    import tempfile

    from ..results import MANIFEST, StoredRun
    from .reporting import Reporter
    from .rows import RowPrinter, log_summary
    from .running import find_inputs, make_job, shard_of

    reporter, shard = Reporter.from_options(options), shard_of(options)
    if any(radius.norm is None for radius in reporter.radii):
        raise UsageError("give each --radius its norm, as in l2:0.5 or linf:8/255")
    if any(radius.norm == "inf" and radius.value > 1 for radius in reporter.radii):
        raise UsageError("pixels run from 0 to 1, so write an L∞ radius in grey levels as linf:8/255")
    if output == "-" or (output and os.path.exists(os.path.join(output, MANIFEST))):
        raise UsageError(f"evaluate makes the folders l2 and linf inside its output, which cannot be {output}")
    if shard.total > 1 and not output:
        raise UsageError("shards need an output folder to meet in; add -o")

    runs = []
    with console(options["quiet"], options["verbose"]) as out, tempfile.TemporaryDirectory() as scratch:
        found = find_inputs(options, output or scratch)
        inputs = list(found.inputs)  # each norm goes through them
        for name, norm in shared.NORM_PREFIXES.items():
            radii = tuple(radius.value for radius in reporter.radii if radius.norm == norm)
            if radii or (norm == "2" and not reporter.radii):
                folder = os.path.join(output or scratch, name)
                job = make_job(Settings.for_evaluation(norm, radii, options["white_level"]), options, out)
                job.keeps_images = bool(output or reporter.html)
                job.run(inputs, False, folder, RowPrinter(out, None, False, folder))
                out.end_progress()
                log_summary(job.summary, shard, found.search.passed_over, folder if output else None)
                runs.append((folder, name))
        stored = [replace(StoredRun.read(folder), alias=None if output else name) for folder, name in runs]
        # Work left over from an earlier, larger job would never be finished, and then nobody would gate.
        only_this_job = all(run.manifest["progress"]["inputs"] == job.summary.inputs for run in stored)
        if not options["shard"] and shard.total > 1 and only_this_job and any(run.unfinished for run in stored):
            log.info("the last of the launcher's processes to finish will report")
            return 0
        return reporter(stored, out) or int(any(row["status"] == "error" for run in stored for row in run.rows))

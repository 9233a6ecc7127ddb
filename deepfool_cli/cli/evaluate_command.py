"""deepfool evaluate"""

import logging
import os
from dataclasses import replace
from typing import Any

import click

from ..errors import UsageError
from . import options as shared
from .streams import console

log = logging.getLogger(__name__)


@click.command(cls=shared.Command)
@shared.radii(shared.FIRST, "l2:R|linf:R")
@shared.option(
    shared.FIRST, "-o", "--output", type=shared.FILE, metavar="OUT", help="Keep the runs, in OUT/l2 and OUT/linf."
)
@shared.running
@shared.option(
    shared.SEARCH, "--refine", type=int, default=0, metavar="N", help="Up to N more gradients for each close survivor."
)
@shared.reporting
def evaluate(output: str | None, **options: Any) -> int:
    """Measure robust accuracy, as papers report it: in floats, against a thorough attack.

    With no --radius, finds every image's L2 distance.
    """
    from .. import evaluation
    from ..data.find import Finder
    from ..results.manifest import MANIFEST
    from .progress import RowPrinter
    from .reporting import Reporter
    from .running import find_inputs, make_job, shard_of

    reporter, shard = Reporter(options), shard_of(options)
    plan = evaluation.plan(reporter.radii, options["refine"], options["white_level"], options["mask"])
    if output == "-" or (output and os.path.exists(os.path.join(output, MANIFEST))):
        raise UsageError(f"evaluate makes the folders l2 and linf inside its output, which cannot be {output}")
    if shard.total > 1 and not output:
        raise UsageError("shards need an output folder to meet in; add -o")

    runs = []
    with console(options["quiet"], options["verbose"]) as out:
        finder = Finder(output)
        inputs = list(find_inputs(options, finder)[0])  # each norm goes through them
        for name, settings in plan.items():
            folder = os.path.join(output, name) if output else None
            printer = RowPrinter(out, folder=folder)
            job = make_job(settings, options, printer, out.shows_progress)
            run = evaluation.of_files(job, inputs, folder, reporter.pictured_rows // len(plan))
            runs.append(replace(run, folder=folder or name))
            printer.summarise(job, finder.passed_over)

        if launched := shard.total > 1 and not options["shard"]:
            if shard.number:
                log.info("the launcher's first process will report")
                return 0
            runs = evaluation.once_all_shards_are_in(runs, job.listing.met, shard)
        if abandoned := launched and any(run.unfinished for run in runs):
            log.error("the launcher's other processes never came to %s; is it on a disk that they all share?", output)
        return reporter(runs, out) or int(abandoned or any(row.status == "error" for r in runs for row in r.rows))

"""deepfool report"""

from typing import Any

import click

from . import options as shared
from .streams import console


@click.command(cls=shared.Command)
@click.argument("folders", nargs=-1, required=True, type=click.Path(), metavar="OUT...")
@shared.radii(shared.REPORT, "[l2:|linf:]R")
@shared.reporting
@shared.quiet
def report(folders: tuple[str, ...], **options: Any) -> int:
    """Say how robust the model is, and where it breaks.

    Several runs are compared side by side, on the inputs that they share. A radius with no prefix is in each
    run's own norm.
    """
    from ..results.stored_run import read_runs
    from .reporting import Reporter

    reporter = Reporter(options)
    runs = [run for folder in folders for run in read_runs(folder)]
    with console(options["quiet"]) as out:
        return reporter(runs, out)

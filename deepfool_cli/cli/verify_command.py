"""deepfool verify"""

import logging
import os
from typing import TYPE_CHECKING

import click

from ..errors import ImageError
from .options import Unambiguous
from .streams import Console, console, one_line

if TYPE_CHECKING:
    from ..results.stored_run import StoredRun

log = logging.getLogger(__name__)


@click.command(cls=Unambiguous)
@click.argument("folder", type=click.Path(), metavar="OUT")
@click.option("-m", "--model", metavar="MODEL", help="The run's own card, or another model to measure transfer to.")
@click.option(
    "--weights", type=click.Path(), metavar="FILE[:KEY]", help="The checkpoint, if it has moved or is another."
)
@click.option("-q", "--quiet", is_flag=True, envvar="DEEPFOOL_QUIET", help="No progress and no summary.")
def verify(folder: str, model: str | None, weights: str | None, quiet: bool) -> int:
    """Check a run's files again with the plain model.

    Prints each row that no longer holds, and exits 1 if there is one. With another model, prints the share
    of files that change that model's answer too.
    """
    from ..results.stored_run import read_runs

    runs = read_runs(folder)
    with console(quiet) as out:
        faults = [_verify(run, model, weights, out, run.folder != folder) for run in runs]
    return 1 if any(faults) else 0


def _verify(run: StoredRun, model: str | None, weights: str | None, out: Console, is_one_norm: bool) -> int:
    from ..run.verify import Verifier

    verifier = Verifier.open(run, model, weights)
    rows = [row for row in run.rows if row.status == "fooled"]
    place = os.path.basename(run.folder) if is_one_norm else ""
    if run.unfinished:
        log.warning("%s is %s", run.folder, run.unfinished)
    out.start_progress(len(rows))
    faults = transferred = 0
    for row in rows:
        try:
            if verifier.own_model:
                verifier.check(row)
            else:
                transferred += verifier.transfers(row)
        except ImageError as fault:
            faults += 1
            out.write(one_line(f"{os.path.join(place, row.output or '')}: {fault}") + "\n")
        out.advance()
    out.end_progress()

    sound = len(rows) - faults
    name = verifier.classifier.name
    lead = place and f"{place}: "
    if verifier.own_model:
        log.info("%s%d of %d fooled rows hold for %s", lead, sound, len(rows), name)
    else:
        share = f" ({transferred / sound:.1%})" if sound else ""
        out.write(f"{lead}{transferred} of {sound}{share} transfer to {name}, which differs from the run's model\n")
    return faults

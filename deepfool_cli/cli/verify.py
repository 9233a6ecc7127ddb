"""deepfool verify"""

import logging

import click

from ..errors import ImageError
from .streams import console, one_line

log = logging.getLogger(__name__)


@click.command()
@click.argument("folder", type=click.Path(), metavar="OUT")
@click.option("-m", "--model", metavar="MODEL", help="The run's own card, or another model to measure transfer to.")
@click.option("--weights", type=click.Path(), metavar="FILE", help="The checkpoint, if it has moved or is another.")
@click.option("-q", "--quiet", is_flag=True, envvar="DEEPFOOL_QUIET", help="No progress and no summary.")
def verify(folder: str, model: str | None, weights: str | None, quiet: bool) -> int:
    """Check a run's files again with the plain model.

    Prints each row that no longer holds, and exits 1 if there is one. With another model, prints the share
    of files that change that model's answer too.
    """
    from ..results import StoredRun

    run = StoredRun.read(folder)
    rows = [row for row in run.rows if row["status"] == "fooled"]
    with console(quiet) as out:
        from ..run.verify import Verifier

        verifier = Verifier.open(run, model, weights)
        if run.unfinished:
            log.warning("%s is %s", folder, run.unfinished)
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
                out.write(one_line(f"{row['output']}: {fault}") + "\n")
            out.advance()
        out.end_progress()

        sound, name = len(rows) - faults, verifier.classifier.name
        if verifier.own_model:
            log.info("%d of %d fooled rows hold for %s", sound, len(rows), name)
        else:
            share = f" ({transferred / sound:.1%})" if sound else ""
            out.write(f"{transferred} of {sound}{share} transfer to {name}, which differs from the run's model\n")
    return 1 if faults else 0

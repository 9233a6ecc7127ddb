"""deepfool report"""

import json
import logging
import math

import click

from ..errors import UsageError, WriteError, reason
from .streams import console, one_line

log = logging.getLogger(__name__)


def radius(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a radius such as 0.5 or 2/255")
    return value


@click.command()
@click.argument("folders", nargs=-1, required=True, type=click.Path(), metavar="OUT...")
@click.option("--radius", "radii", type=radius, multiple=True, metavar="R", help="Such as 0.5 or 2/255. Repeatable.")
@click.option("--fail-under", type=float, metavar="FRACTION", help="Exit 3 if robust accuracy at a --radius is lower.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--html", type=click.Path(dir_okay=False), metavar="FILE", help="Also write a self-contained page.")
@click.option("-q", "--quiet", is_flag=True, envvar="DEEPFOOL_QUIET", help="Do not print the table.")
def report(
    folders: tuple[str, ...],
    radii: tuple[float, ...],
    fail_under: float | None,
    as_json: bool,
    html: str | None,
    quiet: bool,
) -> int:
    """Say how robust the model is, and where it breaks.

    Several runs are compared side by side, on the inputs that they share.
    """
    from ..files import write_whole
    from ..report import figures, table
    from ..results import StoredRun

    if fail_under is not None and not (radii and 0 <= fail_under <= 1):
        raise UsageError("--fail-under takes a fraction from 0 to 1, and needs a --radius to measure at")
    runs = figures.on_shared_inputs([StoredRun.read(folder) for folder in folders])
    found = [figures.figures(run, radii) for run in runs]
    with console(quiet) as out:
        if html:
            from ..report.page import page

            try:
                write_whole(html, page(runs, found))
            except OSError as error:
                raise WriteError(f"cannot write {html}: {reason(error)}") from error
        if as_json:
            out.write(json.dumps({"runs": found, "note": figures.CAVEAT}, indent=2) + "\n")
        elif not quiet:
            out.write("".join(one_line(line) + "\n" for line in table.terminal_lines(found)))
        if html:
            log.info("wrote %s", html)

        failures = [
            f"{run['folder']}: robust accuracy at {table.radius_name(run['norm'], at['radius'])} is "
            f"{table.percent(at['accuracy'])}, which does not meet {fail_under:.1%}"
            for run in found
            for at in run["robust_accuracy"]
            if fail_under is not None and (at["accuracy"] is None or at["accuracy"] < fail_under)
        ]
        for failure in failures:
            log.error("%s", failure)
    return 3 if failures else 0

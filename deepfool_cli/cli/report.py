"""deepfool report"""

import json
import logging
import math

import click

from ..errors import UsageError
from .streams import console, is_stdout, one_line, write_through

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
@click.option(
    "--html", type=click.Path(dir_okay=False, allow_dash=True), metavar="FILE", help="Also write a self-contained page."
)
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
    from ..report import figures, table
    from ..results import StoredRun

    if fail_under is not None and not (radii and 0 <= fail_under <= 1):
        raise UsageError("--fail-under takes a fraction from 0 to 1, and needs a --radius to measure at")
    whole = [StoredRun.read(folder) for folder in folders]
    runs = figures.on_shared_inputs(whole)
    if len(runs) > 1 and not runs[0].rows:
        raise UsageError("the runs have no input in common")
    found = [
        figures.figures(run, radii) | {"left_out": len(w.rows) - len(run.rows)}
        for run, w in zip(runs, whole, strict=True)
    ]
    page_to_stdout = html is not None and is_stdout(html)
    if page_to_stdout and as_json:
        raise UsageError("the page and --json cannot both go to standard output")
    with console(quiet) as out:
        if html:
            from ..report.page import page

            out.write(page(runs, found)) if page_to_stdout else write_through(html, page(runs, found))
        if as_json:
            out.write(json.dumps({"runs": found, "note": figures.CAVEAT}, indent=2) + "\n")
        elif not quiet and not page_to_stdout:
            out.write("".join(one_line(line) + "\n" for line in table.terminal_lines(found)))

        gated = [figures.figures(run, radii) for run in whole] if fail_under is not None else []
        failures = [f"{run['folder']} gives no robust accuracy: {why}" for run in gated for why in run["objections"]]
        failures += [
            f"{run['folder']}: robust accuracy at {table.radius_name(run['norm'], at['radius'])} is "
            f"{table.percent(at['accuracy'])}, which does not meet {fail_under:.1%}"
            for run in gated
            for at in run["robust_accuracy"]
            if not run["objections"] and (at["accuracy"] is None or at["accuracy"] < fail_under)
        ]
        for failure in failures:
            log.error("%s", failure)
    return 3 if failures else 0

"""deepfool verify"""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from ..settings import Service
from .options import Unambiguous
from .streams import Console, console, one_line

if TYPE_CHECKING:
    from ..run.verify import Finding, Verifier

log = logging.getLogger(__name__)


@click.command(cls=Unambiguous)
@click.argument("folder", type=click.Path(), metavar="OUT")
@click.option("-m", "--model", metavar="MODEL", help="The run's own card, or another model to measure transfer to.")
@click.option(
    "--weights", type=click.Path(), metavar="FILE[:KEY]", help="The checkpoint, if it has moved or is another."
)
@click.option("--survive", multiple=True, metavar="jpeg:Q|scale:S", help="Also measure how many random uploads work.")
@click.option("--json", "as_json", is_flag=True, help="Print each file's result as JSON.")
@click.option("-q", "--quiet", is_flag=True, envvar="DEEPFOOL_QUIET", help="No progress and no summary.")
def verify(folder: str, model: str | None, weights: str | None, survive: list[str], as_json: bool, quiet: bool) -> int:
    """Check a run's files again with the plain model.

    Prints each row that no longer holds, and exits 1 if there is one. With another model, prints the share
    of files that change that model's answer too.
    """
    from ..results.stored_run import read_runs

    service, runs, results = Service.named(survive), read_runs(folder), []
    with console(quiet) as out:
        from ..run.verify import Verifier

        for run in runs:
            place = os.path.basename(run.folder) if run.folder != folder else ""  # of one norm of an evaluation
            results.append(result := _verified(Verifier.open(run, model, weights), service, out))
            if not as_json:
                out.write("".join(one_line(line) + "\n" for line in _lines(result, place)))
            if result.own_model:
                held = f"{len(result.sound)} of {len(result.files)} fooled rows hold for {result.model}"
                log.info("%s", f"{place}: {held}" if place else held)
        if as_json:
            out.write(json.dumps({"runs": results}, indent=2, default=vars) + "\n")
    return int(any(len(result.sound) < len(result.files) for result in results))


@dataclass
class Verified:
    """The fields are the keys that `--json` prints."""

    folder: str
    model: str
    own_model: bool
    unfinished: str | None
    survive: tuple[str, ...]
    files: list[Finding]

    @property
    def sound(self) -> list[Finding]:
        return [file for file in self.files if not file.fault]


def _verified(verifier: Verifier, service: Service, out: Console) -> Verified:
    run, files = verifier.run, []
    rows = [row for row in run.rows if row.status == "fooled"]
    if run.unfinished:
        log.warning("%s is %s", run.folder, run.unfinished)
    out.start_progress(len(rows))
    for row in rows:
        files.append(verifier.finding(row, service))
        out.advance()
    out.end_progress()
    return Verified(run.folder, verifier.classifier.name, verifier.own_model, run.unfinished, service.names, files)


def _lines(result: Verified, place: str) -> Iterator[str]:
    from ..run.verify import UPLOADS

    yield from (f"{os.path.join(place, file.output or '')}: {file.fault}" for file in result.files if file.fault)
    lead = place and f"{place}: "
    if not result.own_model:
        share = _share(sum(file.fools for file in result.sound), len(result.sound))
        yield f"{lead}{share} transfer to {result.model}, which differs from the run's model"
    if result.survive:
        shares = [file.survived for file in result.files if file.survived is not None]
        share = _share(round(UPLOADS * sum(shares)), UPLOADS * len(shares))
        yield f"{lead}{share} random uploads within {' and '.join(result.survive)} fool {result.model}"


def _share(count: int, total: int) -> str:
    return f"{count} of {total}" + (f" ({count / total:.1%})" if total else "")

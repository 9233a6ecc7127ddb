"""deepfool attack"""

import logging
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from ..errors import DeepFoolError, UsageError
from ..settings import DEFAULT_OVERSHOOT, DEFAULT_QUALITY, Format, Method, Norm, Settings, Size
from .options import FILE, FILES, FIRST, RUNNING, SEARCH, Command, choice, option, running
from .streams import Console, console

if TYPE_CHECKING:
    from ..run.job import Job

log = logging.getLogger(__name__)


def count_or_all(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


@click.command(cls=Command, epilog="Each option can also come from a variable: DEEPFOOL_MAX_ITER=20 is --max-iter 20.")
@option(FIRST, "-o", "--output", required=True, type=FILE, metavar="OUT", help="Output folder, or - for one image.")
@running
@option(FIRST, "--target", metavar="CLASS", help="Reach this class, by index or name.")
@option(SEARCH, "--norm", type=choice(Norm), default=Settings.norm, help="The norm to minimise.")
@option(SEARCH, "--refine", type=int, default=0, metavar="N", help="Up to N more gradients to shrink each result.")
@option(SEARCH, "--method", type=choice(Method), default=Settings.method, help="paper is DeepFool step for step.")
@option(SEARCH, "--candidates", type=count_or_all, default="10", metavar="K|all", help="Rivals come from the top K.")
@option(SEARCH, "--overshoot", type=float, help=f"How far past the boundary to aim.  [default: {DEFAULT_OVERSHOOT}]")
@option(SEARCH, "--max-iter", type=int, default=Settings.max_iter, help="Most steps to reach the boundary.")
@option(FILES, "--size", type=choice(Size), help="The whole picture, or the model's crop.  [default: original]")
@option(FILES, "--format", type=choice(Format), default=Settings.format, help="npy is unrounded; implies --size model.")
@option(FILES, "--quality", type=int, help=f"JPEG quality.  [default: {DEFAULT_QUALITY}]")
@option(RUNNING, "--print", "style", type=click.Choice(["csv", "jsonl", "path"]), help="Also stream rows to stdout.")
def attack(output: str, **options: Any) -> int:
    """Perturb images until they fool the model.

    INPUT is files and folders, or - for one image on stdin. Writes the images, results.csv and run.json to
    OUT. Running the same command again does only what is left.
    """
    from .rows import RowPrinter, log_summary
    from .running import find_inputs, make_job

    settings = Settings.from_options(**{name: options.get(name) for name in Settings.__dataclass_fields__})
    with console(options["quiet"], options["verbose"]) as out:
        job = make_job(settings, options, out)
        if output == "-":
            return _filter(job, options["inputs"], options, out)
        found = find_inputs(options, output)
        job.run(found.inputs, found.streaming, output, RowPrinter(out, options["style"], options["null"], output))
        out.end_progress()
        log_summary(job.summary, job.shard, found.search.passed_over, output)
        return 1 if job.summary.statuses["error"] else 0


def _filter(job: "Job", inputs: tuple[str, ...], options: dict[str, Any], out: Console) -> int:
    from ..run.task import Task
    from .rows import describe

    if len(inputs) != 1 or not (inputs[0] == "-" or os.path.isfile(inputs[0])):
        raise UsageError("-o - writes one image, so give one file, or - for stdin")
    for name, flag in (
        ("files_from", "--files-from"),
        ("style", "--print"),
        ("labels", "--labels"),
        ("shard", "--shard"),
    ):
        if options[name]:
            raise UsageError(f"{flag} needs an output folder, not -o -")
    if out.stdout_is_terminal:
        raise UsageError("will not write an image to a terminal; redirect stdout to a file or a pipe")
    _, row, data = job.filter(Task(inputs[0], data=sys.stdin.buffer.read() if inputs[0] == "-" else None))
    if data is None:
        raise DeepFoolError(f"no image written: {row['message']}")
    out.write(data)
    log.info("%s", describe(row))
    return 0

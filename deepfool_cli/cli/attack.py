"""deepfool attack"""

import itertools
import logging
import os
import stat
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource

from ..errors import DeepFoolError, UsageError, reason
from ..settings import DEFAULT_OVERSHOOT, DEFAULT_QUALITY, Format, Method, Norm, Settings, Size
from .streams import Console, console

if TYPE_CHECKING:
    from ..images.find import Search
    from ..run.inputs import Input
    from ..run.job import Job

log = logging.getLogger(__name__)


def option(*names: str, **settings: Any) -> Callable[[Any], Any]:
    """An option that DEEPFOOL_ITS_NAME can set too."""
    long_name = next(name for name in names if name.startswith("--"))
    variable = "DEEPFOOL_" + long_name[2:].upper().replace("-", "_")
    return click.option(*names, envvar=variable, show_default="default" in settings, **settings)


def choice(kind: Any) -> click.Choice[str]:
    return click.Choice(get_args(kind), case_sensitive=False)


def count_or_all(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


FILE = click.Path(readable=False)  # for shell completion; what reads the file reports its faults


@click.command(epilog="Each option can also come from a variable: DEEPFOOL_MAX_ITER=20 is --max-iter 20.")
@click.argument("inputs", nargs=-1, type=FILE, metavar="INPUT...")
@option("-o", "--output", required=True, type=FILE, metavar="OUT", help="Output folder, or - for one image.")
@option("-m", "--model", default="resnet18", metavar="MODEL", help="NAME, NAME:WEIGHTS, timm:NAME or CARD.toml.")
@option("--weights", type=FILE, metavar="FILE", help="Your own checkpoint for that architecture.")
@option("--classes", type=FILE, metavar="FILE|folders|indices", help="The model's class names, in order.")
@option("--labels", type=FILE, metavar="folders|FILE", help="True labels: folder names, or a path,label table.")
@option("--method", type=choice(Method), default=Settings.method, help="paper is DeepFool step for step.")
@option("--candidates", type=count_or_all, default="10", metavar="K|all", help="Rivals come from the top K.")
@option("--overshoot", type=float, help=f"How far past the boundary to aim.  [default: {DEFAULT_OVERSHOOT}]")
@option("--max-iter", type=int, default=Settings.max_iter, help="Most DeepFool steps an image.")
@option("--refine", type=int, default=0, metavar="N", help="Up to N more gradients to shrink each result.")
@option("--norm", type=choice(Norm), default=Settings.norm, help="The norm to minimise.")
@option("--target", metavar="CLASS", help="Reach this class, by index or name.")
@option("--size", type=choice(Size), help="The whole picture, or the model's crop.  [default: original]")
@option("--format", type=choice(Format), default=Settings.format, help="npy is unrounded; implies --size model.")
@option("--quality", type=int, help=f"JPEG quality.  [default: {DEFAULT_QUALITY}]")
@option("--white-level", type=int, metavar="N", help="The value of white in files of more than 8 bits.")
@option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
@option("--batch-size", type=click.IntRange(1), metavar="N", help="[default: chosen for the machine]")
@option("--files-from", type=FILE, metavar="FILE|-", help="A list of paths, read as it arrives.")
@option("-0", "--null", is_flag=True, help="NUL separates paths, for --files-from and --print path.")
@option("--print", "style", type=click.Choice(["csv", "jsonl", "path"]), help="Also stream rows to stdout.")
@option("--shard", metavar="I/N", help="This process's share, I from 0.  [default: from torchrun or srun]")
@option("--overwrite", is_flag=True, help="Start again, removing only the files that deepfool wrote.")
@option("-q", "--quiet", is_flag=True, help="Print nothing unless something is wrong.")
@option("-v", "--verbose", is_flag=True, help="Print each result, and how the model was tuned.")
def attack(inputs: tuple[str, ...], output: str, **options: Any) -> int:
    """Perturb images until they fool the model.

    INPUT is files and folders, or - for one image on stdin. Writes the images, results.csv and run.json to
    OUT. Running the same command again does only what is left.
    """
    from ..classifier.card import is_card
    from ..run.job import Job
    from ..run.manifest import Request

    source = click.get_current_context().get_parameter_source("model")
    if is_card(options["model"]) and source is not ParameterSource.COMMANDLINE:
        raise UsageError("a model card can run code, so it must be given with --model, not by DEEPFOOL_MODEL")
    settings = Settings.from_options(**{name: options[name] for name in Settings.__dataclass_fields__})
    request = Request(settings, *(options[name] for name in ("model", "weights", "classes", "labels")))
    with console(options["quiet"], options["verbose"]) as out:
        job = Job(request, options["device"], options["batch_size"], show_downloads=out.shows_progress)
        if output == "-":
            return _filter(job, inputs, options, out)
        return _attack_into_folder(job, inputs, output, options, out)


def _attack_into_folder(job: "Job", inputs: tuple[str, ...], output: str, options: dict[str, Any], out: Console) -> int:
    from ..machine import launch
    from ..run.inputs import Shard, new_search
    from .rows import RowPrinter, log_summary

    job.shard = Shard.parse(options["shard"]) if options["shard"] else Shard(*launch()[:2])
    search = new_search(output)
    job.overwrite = options["overwrite"]
    found, streaming = _find_inputs(inputs, options["files_from"], options["null"], output, search)
    if (streaming or options["files_from"] == "-") and job.shard.total > 1 and not options["shard"]:
        raise UsageError("the launcher's processes would share one stream and each miss paths; put the list in a file")

    job.run(found, streaming, output, RowPrinter(out, options["style"], options["null"], output))
    out.end_progress()
    log_summary(job.summary, job.shard, search.passed_over, output)
    return 1 if job.summary.statuses["error"] else 0


def _find_inputs(
    inputs: tuple[str, ...], files_from: str | None, null: bool, output: str, search: "Search"
) -> tuple[Iterable["Input"], bool]:
    """The inputs, and whether they are still arriving."""
    from ..run.inputs import from_arguments, from_list

    if "-" in inputs:
        raise UsageError("an image on stdin goes to stdout, with -o -; for a list of paths use --files-from -")
    if not inputs and not files_from:
        raise UsageError("give the files or folders to attack, or --files-from")
    named = from_arguments(inputs, output, search)
    if not files_from:
        return named, False
    try:
        listing = open(os.dup(0) if files_from == "-" else files_from, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {files_from}: {reason(error)}") from error
    listed = from_list(listing, b"\0" if null else b"\n", search)
    return itertools.chain(named, listed), not stat.S_ISREG(os.fstat(listing.fileno()).st_mode)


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

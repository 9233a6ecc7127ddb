"""deepfool attack"""

from typing import Any

import click
from click.core import ParameterSource

from ..errors import UsageError
from ..settings import DEFAULT_OVERSHOOT, DEFAULT_QUALITY, Format, Method, Radius, Settings, Size
from .options import FILE, FILES, FIRST, RUNNING, SEARCH, Command, choice, option, running
from .streams import console


def count_or_all(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


@click.command(cls=Command, epilog="Each option can also come from a variable: DEEPFOOL_MAX_ITER=20 is --max-iter 20.")
@option(
    FIRST,
    "-o",
    "--output",
    required=True,
    type=FILE,
    metavar="OUT",
    help="Output folder; for one image, FILE.png, FILE.jpg or -.",
)
@running
@option(FIRST, "--target", metavar="CLASS", help="Reach this class, by index or name.")
@option(
    SEARCH, "--survive", multiple=True, metavar="jpeg:Q|scale:S", help="Keep working after such an upload. One or both."
)
@option(SEARCH, "--radius", type=Radius.named, metavar="l2:R|linf:R", help="Spend this much on the strongest result.")
@option(SEARCH, "--norm", metavar="l2|linf", help="The norm to minimise.  [default: l2]")
@option(SEARCH, "--refine", type=int, default=0, metavar="N", help="Up to N more gradients to shrink each result.")
@option(SEARCH, "--method", type=choice(Method), default=Settings.method, help="paper is DeepFool step for step.")
@option(SEARCH, "--candidates", type=count_or_all, default="10", metavar="K|all", help="Rivals come from the top K.")
@option(SEARCH, "--overshoot", type=float, help=f"How far past the boundary to aim.  [default: {DEFAULT_OVERSHOOT}]")
@option(SEARCH, "--max-iter", type=int, default=Settings.max_iter, help="Most steps to reach the boundary.")
@option(SEARCH, "--margin", type=float, metavar="LOGITS", help="The new class must lead by this much.  [default: 0]")
@option(FILES, "--figure", type=FILE, metavar="FILE", help="For one image: source, result and change side by side.")
@option(FILES, "--size", type=choice(Size), help="The whole picture, or the model's crop.  [default: original]")
@option(FILES, "--format", type=choice(Format), default=Settings.format, help="npy is unrounded; implies --size model.")
@option(FILES, "--quality", type=int, help=f"JPEG quality.  [default: {DEFAULT_QUALITY}]")
@option(RUNNING, "--print", "style", type=click.Choice(["csv", "jsonl", "path"]), help="Also stream rows to stdout.")
def attack(output: str, **options: Any) -> int:
    """Perturb images until they fool the model.

    INPUT is image files, folders and data sets (npz, npy, parquet, zip, tar), or - for one image on stdin.
    Writes the images, results.csv and run.json to OUT. Running the same command again does only what is left.
    """
    from ..data.find import Finder
    from ..run.job import Listener
    from .progress import RowPrinter
    from .running import find_inputs, make_job
    from .single import attack_one, format_for, is_single

    if single := is_single(output):
        given = click.get_current_context().get_parameter_source("format") is ParameterSource.COMMANDLINE
        options["format"] = format_for(output, options["format"] if given else None) or options["format"]
    elif options["figure"]:
        raise UsageError("--figure is for one image, so give -o FILE.png")
    names = ("radius", *Settings.__dataclass_fields__)
    settings = Settings.from_options(**{name: options.get(name) for name in names})
    with console(options["quiet"], options["verbose"]) as out:
        if single:
            return attack_one(make_job(settings, options, Listener(), out.shows_progress), output, options, out)
        printer = RowPrinter(out, options["style"], options["null"], output)
        finder = Finder(output)
        job = make_job(settings, options, printer, out.shows_progress)
        inputs, streaming = find_inputs(options, finder)
        job.run(inputs, output, streaming)
        printer.summarise(job, finder.passed_over)
        return 1 if job.summary.statuses["error"] else 0

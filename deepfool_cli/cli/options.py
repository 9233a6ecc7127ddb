"""The options that several commands share, and help that shows them under headings."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, get_args

import click

from ..settings import Mask, Radius, numbers

type Decorator = Callable[[Any], Any]

FILE = click.Path(readable=False, allow_dash=True)  # for shell completion; what reads the file reports its faults
FIRST, MODEL, SEARCH, FILES, REPORT, RUNNING = HEADINGS = (
    *("Start with these", "Your model", "The search", "Reading and writing images"),
    *("The report and the gate", "Machines, pipes and cron"),
)


class Option(click.Option):
    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class Unambiguous(click.Command):
    """Click would let the last of a repeated option win, in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for param, count in Counter(given).items():
            takes_one = isinstance(param, click.Option) and not param.multiple and not param.is_flag
            if count > 1 and takes_one and not ctx.resilient_parsing:
                raise click.UsageError(f"{max(param.opts, key=len)} is given {count} times, but takes one value")
        return super().parse_args(ctx, args)


class Command(Unambiguous):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading in HEADINGS:
            options = (param for param in self.get_params(ctx) if getattr(param, "heading", RUNNING) == heading)
            if records := [record for param in options if (record := param.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(records, col_max=24)


def option(heading: str, *names: str, from_variable: bool = True, **settings: Any) -> Decorator:
    """An option that DEEPFOOL_ITS_NAME can set too."""
    long_name = next(name for name in names if name.startswith("--"))
    variable = "DEEPFOOL_" + long_name[2:].upper().replace("-", "_") if from_variable else None
    shown = settings.get("default") is not None
    return click.option(*names, cls=Option, heading=heading, envvar=variable, show_default=shown, **settings)


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def choice(kind: Any) -> click.Choice[str]:
    return click.Choice(get_args(kind), case_sensitive=False)


def size(text: str) -> int | list[int]:
    sides = re.split(r"\s*[x×,]\s*", text.strip().lower())
    if len(sides) > 2 or not all(map(str.isdecimal, sides)):
        raise ValueError(f"{text!r} is not a size such as 256 or 224x224")
    return int(sides[0]) if len(sides) == 1 else list(map(int, sides))


def mask(text: str) -> Mask:
    from ..data import masks

    return masks.named(text)


quiet = option(RUNNING, "-q", "--quiet", is_flag=True, help="Print nothing unless something is wrong.")

running = together(
    click.argument("inputs", nargs=-1, type=FILE, metavar="INPUT..."),
    option(
        FIRST,
        "-m",
        "--model",
        default="resnet18",
        metavar="MODEL",
        help="NAME[:WEIGHTS], timm:NAME, hf:NAME, a saved model, or CARD.toml.",
    ),
    option(FIRST, "--weights", type=FILE, metavar="FILE[:KEY]", help="Your own checkpoint for that architecture."),
    option(
        FIRST, "--labels", type=FILE, metavar="folders|FILE", help="True labels: folder names, or a path,label table."
    ),
    option(MODEL, "--classes", type=FILE, metavar="FILE|folders|indices", help="Its class names, in order."),
    option(MODEL, "--resize", type=size, metavar="N|HxW", help="The short side, or both sides, that it resizes to."),
    option(MODEL, "--crop", type=size, metavar="N|HxW", help="Its central crop after that."),
    option(MODEL, "--mean", type=numbers, metavar="A,B,C", help="Its normalisation, for pixels in [0, 1] ..."),
    option(MODEL, "--std", type=numbers, metavar="A,B,C", help="... with one value a channel, or one for all."),
    option(SEARCH, "--mask", type=mask, metavar="FILE|L,T,R,B", help="Change only this picture's white, or this box."),
    option(FILES, "--limit", type=click.IntRange(1), metavar="N", help="An even sample of N inputs, always the same."),
    option(FILES, "--white-level", type=int, metavar="N", help="The value of white in files of more than 8 bits."),
    option(RUNNING, "--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"),
    option(RUNNING, "--batch-size", type=click.IntRange(1), metavar="N", help="[default: chosen for the machine]"),
    option(RUNNING, "--files-from", type=FILE, metavar="FILE|-", help="A list of paths."),
    option(RUNNING, "-0", "--null", is_flag=True, help="NUL separates paths."),
    option(RUNNING, "--shard", metavar="I/N", help="This process's share, I from 0.  [default: from torchrun or srun]"),
    option(RUNNING, "--overwrite", is_flag=True, help="Start again, removing only the files that deepfool wrote."),
    quiet,
    option(RUNNING, "-v", "--verbose", is_flag=True, help="Print each result or skip, and how the model was tuned."),
)


def radii(heading: str, metavar: str) -> Decorator:
    words = "The largest change allowed, for pixels in [0, 1], such as l2:0.5 or linf:8/255. Repeatable."
    return option(
        heading, "--radius", "radii", type=Radius.named, multiple=True, metavar=metavar, help=words, from_variable=False
    )


def _of_report(*names: str, **settings: Any) -> Decorator:
    return option(REPORT, *names, from_variable=False, **settings)


reporting = together(
    _of_report("--json", "as_json", is_flag=True, help="Print the figures as JSON."),
    _of_report("--html", type=FILE, metavar="FILE|-", help="Also write a self-contained page."),
    _of_report(
        "--fail-under", type=float, metavar="FRACTION", help="Exit 3 if robust accuracy at a --radius is lower."
    ),
    _of_report("--baseline", type=FILE, metavar="RUN", help="Exit 3 if clean or robust accuracy is below this run's."),
    _of_report(
        "--max-drop", type=float, metavar="FRACTION", help="How far below it may be, such as 0.02.  [default: 0]"
    ),
    _of_report("--allow-unlabelled", is_flag=True, help="Gate images with no label on whether their answer changes."),
)

"""The command: options, streams and exit codes. Nothing here imports torch until a command needs it."""

import atexit
import os
import sys
from contextlib import suppress
from typing import NoReturn

import click

from .. import __version__
from ..errors import AdviceError, DeepFoolError
from . import signals
from .attack_command import attack
from .evaluate_command import evaluate
from .models_command import models
from .report_command import report
from .streams import fill_closed_streams, one_line
from .verify_command import verify

# The first three would put all our threads on one core, and the others would make float32 verdicts inexact.
HARMFUL_VARIABLES = (
    "OMP_PROC_BIND",
    "OMP_PLACES",
    "GOMP_CPU_AFFINITY",
    "DNNL_DEFAULT_FPMATH_MODE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
)


@click.group(
    commands=[attack, evaluate, verify, report, models], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="deepfool")
def deepfool() -> None:
    """Find the smallest change that fools an image classifier, and still fools it once saved.

    \b
      deepfool attack photos/ -o out/
      deepfool evaluate photos/ --labels folders --radius linf:1/255
      deepfool report out/ --html report.html
    """


def main() -> NoReturn:
    signals.raise_on_signals()
    fill_closed_streams()
    for name in HARMFUL_VARIABLES:
        os.environ.pop(name, None)
    try:
        code = run(sys.argv[1:])
    except BaseException:
        if not signals.received:  # after a signal, a library may have turned our exception into its own
            sys.excepthook(*sys.exc_info())
        code = 1
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    signals.die_by_any_received()
    # Threads may be waiting on standard input or be deep in the model, and unloading torch takes half a second.
    os._exit(128 + signals.received[0] if signals.received else code)


def run(arguments: list[str]) -> int:
    """Returns the exit code."""
    try:
        return deepfool.main(arguments, prog_name="deepfool", standalone_mode=False) or 0
    except SystemExit as done:  # shell completion
        return done.code if isinstance(done.code, int) else 1
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except (click.ClickException, DeepFoolError) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        if message and not signals.received:
            lines = message.split("\n") if isinstance(error, AdviceError) else [message]
            click.echo("deepfool: " + "\n".join(map(one_line, lines)), err=True)
        return error.exit_code

"""From the options that `attack` and `evaluate` share to a job and its inputs."""

import itertools
import os
import stat
from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource

from ..data.find import Finder
from ..data.inputs import Input
from ..errors import UsageError, failing_as
from ..machine import Shard, launch
from ..models.card import model_options, runs_code
from ..run.job import Job, Listener
from ..settings import FOLDERS, ModelOptions, Request, Settings


def make_job(settings: Settings, options: dict[str, Any], listener: Listener, shows_downloads: bool) -> Job:
    source = click.get_current_context().get_parameter_source("model")
    if runs_code(options["model"]) and source is not ParameterSource.COMMANDLINE:
        raise UsageError("a model card or file can run code, so it must be given with --model, not by DEEPFOOL_MODEL")
    model = model_options(**{name: options[name] for name in ModelOptions._fields})
    labels = options["labels"]
    request = Request(settings, model, labels if labels in (None, FOLDERS) else os.path.abspath(labels))
    running = {name: options[name] for name in ("device", "batch_size", "overwrite", "limit")}
    return Job(request, listener, shard=shard_of(options), shows_downloads=shows_downloads, **running)


def shard_of(options: dict[str, Any]) -> Shard:
    return Shard.parse(options["shard"]) if options["shard"] else Shard(*launch()[:2])


def find_inputs(options: dict[str, Any], finder: Finder) -> tuple[Iterable[Input], bool]:
    """And whether they are still arriving."""
    inputs, files_from = options["inputs"], options["files_from"]
    if "-" in inputs:
        raise UsageError("an image on stdin goes to stdout, with attack -o -; for a list of paths use --files-from -")
    if not inputs and not files_from:
        raise UsageError("give the files or folders to attack, or --files-from")
    named = finder.named(inputs)
    if not files_from:
        return named, False
    with failing_as(UsageError, f"cannot read {files_from}", OSError):
        listing = open(os.dup(0) if files_from == "-" else files_from, "rb")  # noqa: SIM115
    streaming = not stat.S_ISREG(os.fstat(listing.fileno()).st_mode)
    if (streaming or files_from == "-") and launch().processes > 1 and not options["shard"]:
        raise UsageError("the launcher's processes would share one stream and each miss paths; put the list in a file")
    return itertools.chain(named, finder.listed(listing, b"\0" if options["null"] else b"\n")), streaming

"""From the options that `attack` and `evaluate` share to a job and its inputs."""

import itertools
import os
import stat
from collections.abc import Iterable
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from ..data.find import Search
from ..errors import UsageError, reason
from ..machine import launch
from ..models.card import PREPROCESSING_OPTIONS, runs_code
from ..run.inputs import Input, Shard, from_arguments, from_list, new_search
from ..run.job import Job
from ..run.manifest import Request
from ..settings import Settings
from .streams import Console


class Found(NamedTuple):
    inputs: Iterable[Input]
    streaming: bool  # they are still arriving
    search: Search


def make_job(settings: Settings, options: dict[str, Any], out: Console) -> Job:
    source = click.get_current_context().get_parameter_source("model")
    if runs_code(options["model"]) and source is not ParameterSource.COMMANDLINE:
        raise UsageError("a model card or file can run code, so it must be given with --model, not by DEEPFOOL_MODEL")
    preprocessing = {name: options[name] for name in PREPROCESSING_OPTIONS}
    request = Request(
        settings, options["model"], options["weights"], options["classes"], options["labels"], preprocessing
    )
    return Job(
        request,
        options["device"],
        options["batch_size"],
        shard_of(options),
        options["overwrite"],
        out.shows_progress,
        limit=options["limit"],
    )


def shard_of(options: dict[str, Any]) -> Shard:
    return Shard.parse(options["shard"]) if options["shard"] else Shard(*launch()[:2])


def find_inputs(options: dict[str, Any], output: str | None) -> Found:
    inputs, files_from, search = options["inputs"], options["files_from"], new_search(output)
    if "-" in inputs:
        raise UsageError("an image on stdin goes to stdout, with attack -o -; for a list of paths use --files-from -")
    if not inputs and not files_from:
        raise UsageError("give the files or folders to attack, or --files-from")
    named = from_arguments(inputs, output, search)
    if not files_from:
        return Found(named, False, search)
    try:
        listing = open(os.dup(0) if files_from == "-" else files_from, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {files_from}: {reason(error)}") from error
    streaming = not stat.S_ISREG(os.fstat(listing.fileno()).st_mode)
    if (streaming or files_from == "-") and launch().processes > 1 and not options["shard"]:
        raise UsageError("the launcher's processes would share one stream and each miss paths; put the list in a file")
    return Found(
        itertools.chain(named, from_list(listing, b"\0" if options["null"] else b"\n", search)), streaming, search
    )

"""deepfool attack, for one image that goes to a file or to stdout, with no output folder."""

import io
import logging
import os
import sys
from typing import Any

from ..data.find import Finder, is_dataset
from ..data.inputs import Input
from ..disk import extension
from ..errors import DeepFoolError, UsageError
from ..run.job import Job
from .progress import describe
from .streams import Console, write_through

log = logging.getLogger(__name__)

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".npy": "npy"}
FIGURE_KINDS = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")
NEED_A_FOLDER = {"files_from": "--files-from", "style": "--print", "labels": "--labels", "shard": "--shard"}


def is_single(output: str) -> bool:
    return output == "-" or (extension(output) in FORMATS and not os.path.isdir(output))


def format_for(output: str, given: str | None) -> str | None:
    named = FORMATS.get(extension(output))
    if named and given not in (None, named):
        raise UsageError(f"{output} would not hold --format {given}; give it that format's extension")
    return named or given


def attack_one(job: Job, output: str, options: dict[str, Any], out: Console) -> int:
    figure, item = options["figure"], _checked_input(output, options, out)
    run = job.run_in_memory([item], kept_files=1)
    row, file = run.rows[0], (run.files or {})[item.path]
    if file is None:
        raise DeepFoolError(f"no image written: {row.message}")
    if output == "-":
        out.write(file)
    else:
        write_through(output, file)
    log.info("%s", describe(row) if output == "-" else f"{describe(row)}; wrote {output}")
    if figure:
        import numpy as np

        from ..data.decode import read
        from ..data.preprocessing import Preprocessing
        from ..report.panels import three_panels

        settings, preprocessing = run.settings, Preprocessing.from_json(run.manifest.model.preprocessing)
        before = read(item.read(rounded=True), preprocessing.channels, settings.white_level).pixels
        after = read(file, preprocessing.channels).pixels if settings.on_grid else 255 * np.load(io.BytesIO(file))
        before = preprocessing.view(before) if settings.size == "model" else before
        write_through(figure, three_panels(before, after, row, extension(figure)[1:]))
    return 0


def _checked_input(output: str, options: dict[str, Any], out: Console) -> Input:
    inputs, figure = options["inputs"], options["figure"]
    source = inputs[0] if len(inputs) == 1 else ""
    item = Finder().at(source)
    if source != "-" and (not item.exists or os.path.isdir(source) or is_dataset(source)):
        raise UsageError(f"-o {output} takes one image file, or - for stdin; for more, the output must be a folder")
    for name, flag in NEED_A_FOLDER.items():
        if options[name]:
            raise UsageError(f"{flag} needs an output folder, not -o {output}")
    if output == "-" and out.stdout_is_terminal:
        raise UsageError("will not write an image to a terminal; redirect stdout to a file or a pipe")
    if figure and extension(figure) not in FIGURE_KINDS:
        raise UsageError(f"--figure must end in one of {', '.join(FIGURE_KINDS)}")
    paths = [os.path.realpath(path) for path in (source, output, figure) if path not in (None, "-")]
    if len(set(paths)) < len(paths):
        raise UsageError("the input, the output and the figure must be different files")
    return item._replace(piped=sys.stdin.buffer.read()) if source == "-" else item

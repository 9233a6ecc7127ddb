"""A row's source and its change, as the model sees them.

The page adds the two to draw the adversarial image. The change is kept without loss, so however the source is
compressed, all that differs between the two pictures is the change.
"""

import io
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.decode import Content, file_bytes, read, to_pillow
from ..data.inputs import sha256_of
from ..data.preprocessing import Preprocessing
from ..disk import inside
from ..errors import ImageError
from ..results.rows import Row
from ..results.stored_run import StoredRun

LOSSLESS_SIDE = 64
BRIGHT_SHARE = 0.995  # the amplification takes this share of the changed values to the edge of the range


class Pictures(NamedTuple):
    source: bytes | None = None
    change: bytes | None = None  # 128 + change / step
    step: float = 0  # in grey levels
    amplification: float = 0
    output: bytes | None = None  # only where there is no change to draw it from
    note: str = ""


def pictures(run: StoredRun, image: int, data: Content | None) -> Pictures:
    """`data` is the source, if it could be read."""
    row, preprocessing = run.rows[image], Preprocessing.from_json(run.manifest.model.preprocessing)
    source, output = None, _output(run, row, preprocessing)
    is_small = output is not None and output.shape[:2] != preprocessing.crop  # an example in its file's own pixels
    output = preprocessing.view(output) if output is not None and is_small else output
    note = "The source cannot be read." if data is None else "The source has changed since the run."
    with suppress(ImageError):
        if data is not None and row.input_sha256 in (None, sha256_of(data)):
            pixels = read(data, preprocessing.channels, run.settings.white_level).pixels
            source = preprocessing.view(pixels.astype(np.float32) if is_small else pixels)
    if source is None:
        return Pictures(output=None if output is None else _webp(output), note=note)
    if output is None:
        return Pictures(_webp(source), note="The output cannot be read." if row.output else "")

    if preprocessing.preprocess and run.settings.size == "model":  # a report runs no code of the model's
        return Pictures(_webp(source), output=_webp(output), note="The change needs the model's own preprocessing.")
    change = output.astype(np.float32) - source if output.shape == source.shape else np.zeros(1)
    as_recorded = math.isclose(np.linalg.norm(change) / 255, row.l2_model or 0, rel_tol=0.01, abs_tol=1e-5)
    if not (as_recorded or (preprocessing.preprocess and change.ndim > 1)):
        return Pictures(output=_webp(output), note="The source or the output has changed since the run.")
    largest = float(np.abs(change).max())
    step = math.ceil(largest / 127) if run.settings.on_grid else largest / 127
    drawn = _webp(128 + change / (step or 1), lossless=True)
    return Pictures(_webp(source), drawn, step, amplification(change))


def amplification(change: NDArray[Any]) -> float:
    """A round factor that makes the change plain against mid-grey."""
    sizes = np.abs(change[change != 0])
    return float(f"{127 / np.quantile(sizes, BRIGHT_SHARE):.2g}") if sizes.size else 1


def _output(run: StoredRun, row: Row, preprocessing: Preprocessing) -> NDArray[Any] | None:
    if run.files is not None:
        return np.load(io.BytesIO(data)) * 255 if (data := run.files[row.input]) else None
    with suppress(OSError, ValueError, EOFError):
        if path := row.output and inside(run.folder, row.output):
            if not run.settings.on_grid:
                return np.load(path) * 255
            pixels = read(file_bytes(path), preprocessing.channels).pixels
            return preprocessing.view(pixels) if run.settings.size == "original" else pixels
    return None


def _webp(levels: NDArray[Any], lossless: bool = False) -> bytes:
    file, image = io.BytesIO(), to_pillow(np.rint(levels).clip(0, 255).astype(np.uint8))
    lossless = lossless or max(image.size) <= LOSSLESS_SIDE
    image.save(file, "WEBP", quality=25 if lossless else 85, lossless=lossless, method=1)
    return file.getvalue()

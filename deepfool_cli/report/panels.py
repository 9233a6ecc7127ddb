"""One picture to show a colleague: the source, the result and the amplified change, side by side."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..results.rows import Row
from .pictures import amplification
from .words import percent

MOST_SIDE = 1500  # a larger picture is sampled, since averaging would cancel the change out


def three_panels(source: NDArray[Any], output: NDArray[Any], row: Row, kind: str) -> bytes:
    """From grey levels, H x W x C."""
    stride = -(-max(source.shape) // MOST_SIDE)
    source, output = (pixels[::stride, ::stride].astype(np.float32) for pixels in (source, output))
    factor = amplification(output - source)
    panels = {
        f"before: {row.clean_name}, {percent(row.clean_prob)}": source,
        f"after: {row.adv_name}, {percent(row.adv_prob)}": output,
        f"the change, amplified {factor:g}×: L2 {row.l2:.3g}": 128 + factor * (output - source),
    }
    figure = Figure((12, 0.4 + 4 * min(1.5, source.shape[0] / source.shape[1])), layout="constrained")
    for axes, (title, levels) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(np.broadcast_to(levels.clip(0, 255) / 255, (*levels.shape[:2], 3)), interpolation="nearest")
        axes.set_title(title, parse_math=False)
        axes.set_axis_off()
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=110)
    return file.getvalue()

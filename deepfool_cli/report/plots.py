"""The page's charts, as SVG. They hold no text of the user's: the page draws the legend."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .figures import robust_accuracy

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")  # safe for colour blindness
STYLE: dict[Any, Any] = {"font.size": 11, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": ""}

Series = Sequence[tuple[str, list[float]]]  # for each run, its colour and its sorted distances


def charts(series: Series, norm_name: str) -> dict[str, bytes]:
    found = [[value for value in distances if 0 < value < np.inf] for _, distances in series]
    # The farthest percent would squeeze the rest into a corner.
    reach = 1.1 * max((float(np.quantile(values, 0.99)) for values in found if values), default=1)
    with matplotlib.rc_context(STYLE):
        curve, axes = _blank(f"{norm_name} radius at the model", "robust accuracy, %")
        radii = np.linspace(0, reach, 400)
        for colour, distances in series:
            if distances:
                axes.step(radii, [100 * (robust_accuracy(distances, r) or 0) for r in radii], colour, where="post")
        axes.set(xlim=(0, reach), ylim=(0, 102))

        histogram, axes = _blank(f"{norm_name} of the change at the model", "fooled images")
        edges = np.linspace(0, max((values[-1] for values in found if values), default=1) * 1.01, 31)
        for (colour, _), values in zip(series, found, strict=True):
            counts = np.histogram(values, edges)[0]
            axes.stairs(counts, edges, fill=True, facecolor=colour + "40", edgecolor=colour, linewidth=1.5)
        axes.set(xlim=(0, edges[-1]))
        axes.yaxis.get_major_locator().set_params(integer=True)
        return {"Robust accuracy against radius": _svg(curve), "Distribution of norms": _svg(histogram)}


def _blank(x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="#e8e8e8")
    return figure, axes


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()

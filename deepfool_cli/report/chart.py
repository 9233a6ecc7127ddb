"""The page's charts as coordinates from 0 to 100. The page draws them, so that they follow its colours and fonts."""

import math
from bisect import bisect_right
from statistics import fmean
from typing import Any

from ..results.stored_run import StoredRun
from . import evidence
from .words import NORM_NAMES

POINTS = 300
BINS = 30
MOST_TICKS = 5

Chart = dict[str, Any]


def charts(runs: dict[int, StoredRun], share_name: str) -> tuple[Chart, Chart]:
    """The robust share against the radius, and the distribution of distances, for runs of one norm."""
    norm = next(iter(runs.values())).settings.norm
    fooled = {
        number: sorted(evidence.distance(run, row) for row in run.rows if row.status == "fooled")
        for number, run in runs.items()
        if not run.settings.radii and not run.settings.budget
    }
    marked = [radius for run in runs.values() for radius in run.settings.radii]
    # The farthest few would squeeze the rest into a corner.
    farthest = [values[int(0.95 * len(values))] for values in fooled.values() if values]
    x_end = 1.05 * (max([*farthest, *marked], default=1) or 1)
    unit, suffix = (255, ", in 255ths") if norm == "inf" else (1, "")
    x_ticks = _ticks(x_end * unit)

    def curve(run: StoredRun) -> str:
        limits = sorted(evidence.robust_below(run, row) for row in run.rows)
        radii = (x_end * step / POINTS for step in range(POINTS + 1))
        return _steps([(r / x_end, 1 - bisect_right(limits, r * (1 + evidence.ROUNDING)) / len(limits)) for r in radii])

    def measured(run: StoredRun) -> str:
        """A search at given radii knows nothing of those in between. Each dot is a line of no length."""
        right = fmean(row.status in evidence.ATTACKED for row in run.rows)
        shares = {0: right} | {radius: fmean(evidence.are_robust(run, radius)) for radius in run.settings.radii}
        return "".join(_steps([(radius / x_end, share)] * 2) for radius, share in shares.items())

    sound = {number: run for number, run in runs.items() if not evidence.objections(run)}
    curves = {number: curve(run) for number, run in sound.items() if not run.settings.radii}
    points = {number: measured(run) for number, run in sound.items() if run.settings.radii}

    counts = {number: _histogram(values, x_end) for number, values in fooled.items()}
    tallest = 1.05 * max([4, *map(max, counts.values())])
    bars = {
        number: _steps([*((index / BINS, count / tallest) for index, count in enumerate(bins)), (1, 0)])
        for number, bins in counts.items()
    }
    name = NORM_NAMES[norm]
    return (
        {
            "title": f"{share_name.capitalize()} against the {name} radius",
            "x_label": f"{name} radius{suffix}",
            "x_ticks": x_ticks,
            "y_ticks": [(share, f"{share}%") for share in range(0, 101, 25)],
            "lines": curves,
            "points": points,
        },
        {
            "title": f"Fooled images by the {name} size of their change",
            "x_label": f"{name} size{suffix}",
            "x_ticks": x_ticks,
            "y_ticks": _ticks(tallest),
            "lines": bars,
            "points": {},
        },
    )


def _histogram(values: list[float], x_end: float) -> list[int]:
    below = [bisect_right(values, x_end * index / BINS) for index in range(BINS + 1)]
    return [below[index + 1] - below[index] for index in range(BINS)]


def _ticks(end: float) -> list[tuple[float, str]]:
    power = 10 ** math.floor(math.log10(end / MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) <= MOST_TICKS)
    return [(100 * index * step / end, f"{index * step:g}") for index in range(int(end / step) + 1)]


def _steps(points: list[tuple[float, float]]) -> str:
    """An SVG path."""
    (x, y), *rest = ((round(100 * x, 2), round(100 - 100 * y, 2)) for x, y in points)
    return f"M{x} {y}" + "".join(f"H{x}V{y}" for x, y in rest)

"""The figures as tables, for both the terminal and the page."""

import textwrap
from collections.abc import Callable, Sequence

from ..results.rows import Status
from . import words
from .figures import LISTED, Comparison, Figures
from .words import ABSENT, NORM_NAMES, images, number, radius_name, size, with_interval

Table = list[list[str]]  # the first row holds the headings
TERMINAL_CLASSES = 10
TERMINAL_WIDTH = 110
STATUS_MEANINGS: dict[Status, str] = {
    "fooled": "fooled",
    "not_fooled": "not fooled",
    "misclassified": "wrong from the start",
    "error": "errors, counted as not robust",
}


def overview(runs: Sequence[Figures]) -> Table:
    """One column a run."""
    table = [["run", *(run.folder for run in runs)]]

    def add(title: str, cell: Callable[[Figures], object]) -> None:
        table.append([title, *(str(cell(run)) for run in runs)])

    def add_each(lines: Callable[[Figures], dict[str, object]]) -> None:
        """Lines that only some of the runs may have."""
        found = list(map(lines, runs))
        for title in dict.fromkeys(title for cells in found for title in cells):
            table.append([title, *(str(cells.get(title, ABSENT)) for cells in found)])

    def add_sizes(title: str, key: str, norm: str = "2") -> None:
        add(title, lambda run: f"{size(norm, getattr(run, key).mean)}, {size(norm, getattr(run, key).median)}")

    add("model", lambda run: run.model)
    add("attack", _attack)
    add("pixels", lambda run: f"on the 8-bit grid ({run.format})" if run.on_grid else "in floats")
    add("inputs" if len(runs) == 1 else "shared inputs", lambda run: run.inputs)
    add_each(_counts)
    if any(run.clean_accuracy is not None for run in runs):
        add("clean accuracy (95% interval)", lambda run: with_interval(run.clean_accuracy, run.clean_interval))
    add_each(_robust_accuracies)
    if any(run.on_grid or run.budget for run in runs):
        add_sizes("L2 in the saved file: mean, median", "l2")
        add_sizes("L∞ in the saved file: mean, median", "linf", "inf")
    if not all(run.answers_for or run.budget for run in runs):
        add_sizes("L2 after resize and crop: mean, median", "l2_model")
        add_sizes("L∞ after resize and crop: mean, median", "linf_model", "inf")
        add("ρ_adv, the change's size over the image's", lambda run: number(run.rho_adv))
        add_sizes("steps to the boundary: mean, median", "iterations")
    add_sizes("gradients an image: mean, median", "gradients")
    return table


def _counts(run: Figures) -> dict[str, object]:
    lines: dict[str, object] = {f"  {title}": run.counts[status] for status, title in STATUS_MEANINGS.items()}
    if run.answers_for:
        del lines["  fooled"], lines["  not fooled"]
        for at in (at for at in run.robust_accuracy if not at.reason):
            where = radius_name(run.norm, at.radius)
            lines |= {f"  broken at {where}": at.broken, f"  robust at {where}": at.robust}
            if marked := run.counts["fooled"] + run.counts["not_fooled"] - (at.broken or 0) - (at.robust or 0):
                lines[f"  marked, so not robust at {where}"] = marked
    return lines


def _robust_accuracies(run: Figures) -> dict[str, object]:
    name = words.robustness_name(run)
    return {
        f"{name} at {radius_name(run.norm, at.radius)}": with_interval(at.accuracy, at.interval)
        for at in run.robust_accuracy
    }


def by_class(run: Figures) -> Table:
    """Weakest first."""
    norm = run.norm
    radii = [f"stand at {size(norm, at.radius)}" for at in run.robust_accuracy]
    median = [] if run.answers_for or run.budget else [f"median {NORM_NAMES[norm]} of the rest"]
    table = [["class", "images", "wrong from the start", *median, *radii]]
    for item in run.classes:
        standing = (ABSENT if count is None else str(count) for count in item.standing)
        counts = str(item.images), str(item.wrong_from_start) if run.clean_accuracy is not None else ABSENT
        table.append([item.name, *counts, *[size(norm, item.median_distance)] * len(median), *standing])
    return table


def findings(run: Figures) -> dict[str, list[str]]:
    """Short lists under their headings. Empty ones are left out."""
    errors = [f"{item['input']}: {item['message']}" for item in run.errors]
    lists = {
        "Commonest flips": [
            f"{item['clean_name']} -> {item['adv_name']} ({images(item['images'])})" for item in run.commonest_flips
        ],
        "Errors": errors if len(errors) <= LISTED else [*errors[:LISTED], f"and {len(errors) - LISTED} more"],
    }
    return {heading: items for heading, items in lists.items() if items}


def terminal_lines(runs: Sequence[Figures], comparisons: Sequence[Comparison]) -> list[str]:
    lines = [*words.warnings(runs), *words.answer(runs, comparisons), "", *_aligned(overview(runs))]
    for run in runs:
        whose = f" ({run.folder})" if len(runs) > 1 else ""
        if (count := len(run.classes)) and not run.budget:
            heading = "Classes, weakest first" if count <= TERMINAL_CLASSES else f"The weakest of {count} classes"
            lines += ["", heading + whose, *(f"  {line}" for line in _aligned(by_class(run)[: TERMINAL_CLASSES + 1]))]
        for heading, items in findings(run).items():
            lines += ["", heading + whose, *(f"  {item}" for item in items)]
    notes = (textwrap.wrap(note, TERMINAL_WIDTH) for note in (words.UNITS, *words.notes(runs)))
    return [*lines, "", *(line for note in notes for line in note)]


def _attack(run: Figures) -> str:
    options = [f"refine {run.refine}"] * bool(run.refine) + [f"target {run.target}"] * (run.target is not None)
    options += [f"radius {size(run.norm, run.budget)}"] * bool(run.budget)
    options += [f"survive {name}" for name in run.survive] + [f"mask {run.mask}"] * bool(run.mask)
    method = [] if run.budget or run.survive else [run.method]
    return ", ".join([*method, NORM_NAMES[run.norm], *options])


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]

"""Figures in words: units, and the sentences that open a report."""

from collections.abc import Sequence
from itertools import groupby

from .figures import Comparison, Figures

NORM_NAMES = {"2": "L2", "inf": "L∞"}
ABSENT = "-"
CAVEAT = "An attack gives an upper bound on robustness: a stronger one may find smaller changes."
UNITS = "Sizes are for pixels in [0, 1]: L2 is the change's Euclidean length, and L∞ its largest value, in 255ths."


def number(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.4g}"


def percent(value: float | None) -> str:
    if value is None:
        return ABSENT
    return ">99.9%" if 0.9995 <= value < 1 else "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}"


def with_interval(value: float | None, interval: Sequence[float] | None, label: str = "") -> str:
    return f"{percent(value)} ({label}{100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else ABSENT


def size(norm: str, value: float | None) -> str:
    return number(value) if norm == "2" or value is None else f"{255 * value:.3g}/255"


def radius_name(norm: str, radius: float) -> str:
    return f"{NORM_NAMES[norm]} {size(norm, radius)}"


def robustness_name(run: Figures) -> str:
    """Without labels, an answer that does not change may still be wrong."""
    return "robust accuracy" if run.labelled else "share of answers unchanged"


def images(count: int) -> str:
    return "1 image" if count == 1 else f"{count} images"


def warnings(runs: Sequence[Figures]) -> list[str]:
    """What a reader must know before any figure."""
    found: dict[str, list[str]] = {}
    for run in runs:
        doubts = [f"no figure for robustness: {why}" for why in run.objections] + run.warnings
        for doubt in doubts:
            found.setdefault(doubt, []).append(run.folder)
    return [f"{', '.join(folders)}: {doubt}." for doubt, folders in found.items()]


def answer(runs: Sequence[Figures], comparisons: Sequence[Comparison]) -> list[str]:
    sentences = [f"{run.folder}: {_of_run(run)}" if len(runs) > 1 else _of_run(run) for run in runs]
    for _, group in groupby(comparisons, lambda item: (item.runs, item.norm)):
        at_radii = list(group)
        # Of many radii, the one where about half stand says most. Choosing by the difference would bias the test,
        # but a radius at which every image has the same fate in both says nothing.
        telling = [item for item in at_radii if any(item.stand_only_in)] or at_radii
        middle = min(telling, key=lambda item: abs(2 * item.stand_in_both + sum(item.stand_only_in) - runs[0].inputs))
        sentences += map(_of_comparison, at_radii if len(at_radii) <= 2 else [middle])
    return sentences


def notes(runs: Sequence[Figures]) -> list[str]:
    found = [
        f"{run.folder} has {images(run.left_out)} that not every run has, which this comparison leaves out."
        for run in runs
        if run.left_out
    ]
    if any(run.on_grid and run.robust_accuracy for run in runs):
        found.append(
            "A figure on the 8-bit grid is for saved files, whose pixels move in whole levels. The figure in papers "
            "is in floats, and lower: `deepfool evaluate` gives it."
        )
    return found if all(run.budget for run in runs) else [*found, CAVEAT]


def _of_run(run: Figures) -> str:
    if run.clean_accuracy is None:
        sentences = [f"The {images(run.inputs)} have no labels.".replace("image have", "image has")]
    else:
        scope = images(run.inputs) if run.labelled else "the images that have labels"
        sentences = [f"Clean accuracy is {percent(run.clean_accuracy)} on {scope}."]
    if run.budget or run.survive or (run.mask and run.objections):
        sentences.append(_of_examples(run))
    if run.mask:
        sentences.append(f"Only the mask {run.mask} could change, so this says nothing of changes outside it.")
    known = [at for at in run.robust_accuracy if at.accuracy is not None]
    figures = [
        f"{with_interval(at.accuracy, at.interval, '' if index else '95% interval ')} "
        f"at {radius_name(run.norm, at.radius)}"
        for index, at in enumerate(known)
    ]
    if figures:
        subject = "Robust accuracy" if run.labelled else "The share of answers unchanged"
        sentences.append(f"{subject}{' of saved files' if run.on_grid else ''} is {', '.join(figures)}.")
    for at in [at for at in run.robust_accuracy if at.reason and not run.objections][:1]:
        sentences.append(f"It cannot answer for {radius_name(run.norm, at.radius)}: {at.reason}.")
    if run.median_distance is not None:
        which = "the images that it gets right" if run.labelled else "the images"
        sentences.append(f"Half of {which} fall within {radius_name(run.norm, run.median_distance)}.")
    return " ".join(sentences)


def _of_examples(run: Figures) -> str:
    """What a run shows if it was not a search for the boundary."""
    fooled, attacked = run.counts["fooled"], run.counts["fooled"] + run.counts["not_fooled"]
    sentence = f"{fooled} of the {images(attacked)} attacked {'was' if fooled == 1 else 'were'} fooled"
    if run.budget:
        sentence += f" within {radius_name(run.norm, run.budget)}"
    if run.survive:
        sentence += f", also after {' and '.join(run.survive)}"
    return sentence + f", with a median confidence of {percent(run.median_confidence)}" * bool(fooled) + "."


def _of_comparison(item: Comparison) -> str:
    where = f"At {radius_name(item.norm, item.radius)}"
    weaker, tougher = item.runs if item.difference > 0 else item.runs[::-1]
    if not item.difference:
        return f"{where}, as many images stand in {tougher} as in {weaker}, which does not show that they are alike."
    points = f"{100 * abs(item.difference):.1f} points"
    chance = "is beyond chance" if item.beyond_chance else "could be chance"
    test = f"which {chance} (paired test, p = {item.p_value:.2g})"
    if item.same_model:
        return f"{where}, the attack in {weaker} is stronger than that in {tougher} on one model, by {points}, {test}."
    fairness = "" if item.alike else " But they were not measured alike, which may be the whole difference."
    return f"{where}, {tougher} is more robust than {weaker} by {points}, {test}.{fairness}"

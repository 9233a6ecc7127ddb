"""What a run's rows can support. In doubt, an image is not shown to be robust.

`robust_below` is the rule for one image, and `objections` for a whole run. The evidence that they read, a row's
`searched` and `gradient_check`, is written by engine/outcome.py.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ..results.manifest import SEARCH_VERSION
from ..results.rows import Row
from ..results.stored_run import StoredRun
from ..settings import SAME_RADIUS

ROUNDING = 1e-6  # the CSV has seven digits, and a norm of exactly 1/255 must count as within 1/255
JUST_BEYOND, ONLY_AT_ZERO = 1 + 2 * ROUNDING, math.ulp(0)
ENOUGH_TO_TELL = 10  # images
NEAR_CHANCE = 0.15  # of the way from chance to all right
NEARLY_EVERY = 0.9
MISLEADING = 0.05  # if gradients are caught out on more than this share of the survivors, they may have misled on any
GRADIENT_CHECKS = {
    "flat": "they were flat, as behind a step with no gradient",
    "lost": "they never led to another class",
    "misled": "steps along them gained nothing, as with a wrong backward function",
    "interrupted": "they or the logits became zero or NaN before the search was done",
    "beaten": "a short search without them found a much smaller change",  # only in rows from search version 1
}
TIED = "tied"  # a mark too, but no fault of the gradients
ATTACKED = ("fooled", "not_fooled")
# All else that can move a figure, besides the model itself.
SEARCH_SETTINGS = ("method", "refine", "candidates", "overshoot", "max_iter", "format", "size", "white_level")
GEOMETRY = ("resize", "crop", "interpolation")


def objections(run: StoredRun) -> list[str]:
    """Why the run gives no robust accuracy at all. With any of these, no figure is shown and no gate passes."""
    found = []
    if run.unfinished or not run.rows:
        found.append(run.unfinished or "it has no rows")
    found += run.manifest.doubts
    found += list(filter(None, (_misled(run, radius) for radius in run.settings.radii or [0])))[:1]
    if not found and all(row.status == "error" for row in run.rows):
        found.append("none of its inputs could be read and attacked")
    if run.settings.format == "jpeg":
        found.append("the distances of JPEG files are mostly compression noise")
    if run.settings.margin:
        found.append("an attack with a margin goes well past the boundary")
    if run.settings.target is not None:
        found.append("a targeted attack misses every nearer class")
    if run.settings.budget:
        found.append("an attack at a fixed radius does not look for the least change")
    elif run.settings.survive:
        found.append("a change that must survive an upload goes well past the boundary")
    if run.settings.mask and not run.settings.evaluates:
        found.append("an attack can miss changes along its mask's edge; `deepfool evaluate --mask` allows for them")
    return found


def unknown_at(run: StoredRun, radius: float) -> str | None:
    """Why a run with no objections still has no figure at this radius."""
    return _misled(run, radius) if answers_for(run, radius) else "the search did not ask about this radius"


def outdated(run: StoredRun) -> str | None:
    """Its figures are shown, with this warning, but they pass no gate."""
    if run.manifest.search_version >= SEARCH_VERSION:
        return None
    return "it has rows from an older, weaker search, which did not test the gradients; --overwrite measures it again"


def _misled(run: StoredRun, radius: float) -> str | None:
    """The images that were broken within the radius say nothing about the gradients on those that were not."""
    survivors = [row for row in run.rows if not is_broken(run, row, radius)]
    marks = _marks(survivors)
    if marks.total() <= MISLEADING * sum(bool(row.gradient_check) or row.status in ATTACKED for row in survivors):
        return None
    return f"the model's gradients cannot be trusted ({_in_words(marks)}), so it is not shown to be robust"


def distance(run: StoredRun, row: Row) -> float:
    """The radius at which the image was broken: 0 if it was wrong from the start, infinite if it never was."""
    if row.status != "fooled":
        return 0.0 if row.status == "misclassified" else math.inf
    if row.distance is not None:
        return row.distance
    # Format 1 did not record which has fewer pixels, but that one's norm is the smaller.
    sizes = (row.l2, row.l2_model) if run.settings.norm == "2" else (row.linf, row.linf_model)
    return min((size for size in sizes if size is not None), default=0.0)


def robust_below(run: StoredRun, row: Row) -> float:
    """The image is shown to be robust at every radius below this, and at no other."""
    if row.status not in ATTACKED or row.gradient_check:  # wrong from the start, an error, or a search in doubt
        return 0.0
    if run.settings.radii and row.searched:  # it survived that very radius, though it may be `fooled` at a larger one
        return min(row.searched * JUST_BEYOND, distance(run, row))
    if row.status == "not_fooled":  # so it is robust only as far as the search went
        return row.searched or ONLY_AT_ZERO
    return distance(run, row)


def are_robust(run: StoredRun, radius: float, rows: list[Row] | None = None) -> list[bool]:
    radius = _as_measured(run, radius)
    return [not _is_within(robust_below(run, row), radius) for row in rows or run.rows]


def is_broken(run: StoredRun, row: Row, radius: float) -> bool:
    """Whether the image has an example within the radius."""
    return row.status == "fooled" and _is_within(distance(run, row), _as_measured(run, radius))


def _as_measured(run: StoredRun, radius: float) -> float:
    return next((own for own in run.settings.radii if math.isclose(radius, own, rel_tol=SAME_RADIUS)), radius)


def _is_within(size: float, radius: float) -> bool:
    return size <= radius * (1 + ROUNDING)


def answers_for(run: StoredRun, radius: float) -> bool:
    """A search that was given radii stopped short wherever they were not at stake."""
    return not run.settings.radii or _as_measured(run, radius) in run.settings.radii


def unlike(first: StoredRun, second: StoredRun) -> list[str]:
    """Differences in the measurement that could pass for differences between the models."""

    def method(run: StoredRun) -> dict[str, object]:
        steps = run.manifest.model.preprocessing
        found = {name.replace("_", "-"): getattr(run.settings, name) for name in SEARCH_SETTINGS}
        found["mask"] = run.settings.mask and run.settings.mask.name
        return found | {name: steps.get(name) for name in GEOMETRY} | {"search version": run.manifest.search_version}

    ours, theirs = method(first), method(second)
    return [f"one has {name} {ours[name]}, and the other {theirs[name]}" for name in ours if ours[name] != theirs[name]]


def same_model(first: StoredRun, second: StoredRun) -> bool:
    ours, theirs = (replace(run.manifest.model, class_names=[]) for run in (first, second))
    return ours.weights_sha256 is not None and not ours.differences(theirs)


def warnings(run: StoredRun) -> list[str]:
    """Doubts that leave the figures standing."""
    found = [suspicion(answers_of(run.rows), len(run.manifest.model.class_names)), outdated(run)]
    if (marks := _marks(run.rows)) and not objections(run):
        found.append(f"gradients could not be trusted on some images, which count as not robust: {_in_words(marks)}")
    if tied := sum(row.gradient_check == TIED for row in run.rows):
        found.append(f"on {tied} of the images, another class came too close to call, so they count as not robust")
    return [text for text in found if text]


def _marks(rows: list[Row]) -> Counter[str]:
    return Counter(row.gradient_check for row in rows if row.gradient_check not in (None, TIED))


def _in_words(marks: Counter[str]) -> str:
    return "; ".join(f"on {count}, {GRADIENT_CHECKS.get(mark, mark)}" for mark, count in marks.items())


def answers_of(rows: list[Row]) -> Counter[tuple[int | None, int]]:
    return Counter((row.label, row.clean_class) for row in rows if row.clean_class is not None)


def suspicion(answers: Mapping[tuple[int | None, int], int], class_count: int) -> str | None:
    """A sign that the model is not being fed as it was trained. `answers` counts pairs of label and clean class."""
    labels, given = Counter[int](), Counter[int]()
    for (label, answer), count in answers.items():
        given[answer] += count
        if label is not None:
            labels[label] += count
    if given.total() >= ENOUGH_TO_TELL and _is_lopsided(given) and not _is_lopsided(labels):
        return (
            f"the model gives one answer for {max(given.values())} of {given.total()} images. Unless they are all of "
            "one class, check its weights, and its resize, mean and std"
        )
    if labels.total() >= ENOUGH_TO_TELL and class_count:
        accuracy = sum(count for (label, answer), count in answers.items() if label == answer) / labels.total()
        if accuracy <= (chance := 1 / class_count) + NEAR_CHANCE * (1 - chance):
            return (
                f"clean accuracy is {accuracy:.1%}, which is near chance. Check the order of the classes (--classes), "
                "the weights, and the resize, mean and std"
            )
    return None


def _is_lopsided(counts: Counter[int]) -> bool:
    return bool(counts) and max(counts.values()) >= NEARLY_EVERY * counts.total()

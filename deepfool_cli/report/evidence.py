"""What a run's rows can support. In doubt, an image is not shown to be robust."""

import math
from collections import Counter
from collections.abc import Mapping

from ..results import Row, StoredRun

ROUNDING = 1e-6  # the CSV has seven digits, and a norm of exactly 1/255 must count as within 1/255
NORM_COLUMNS = {"2": ("l2", "l2_model"), "inf": ("linf", "linf_model")}
ENOUGH_TO_TELL = 10  # images
NEAR_CHANCE = 0.15  # of the way from chance to all right
NEARLY_EVERY = 0.9
MISLEADING = 0.05  # if gradients are caught out on more than this share, they may have misled on any of the rest
GRADIENT_CHECKS = {
    "flat": "they were flat",
    "lost": "they never led to another class",
    "beaten": "a short search without them found a much smaller change",
}


def objections(run: StoredRun) -> list[str]:
    """Why the run gives no robust accuracy at all. With any of these, no figure is shown and no gate passes."""
    found = [run.unfinished] if run.unfinished else [] if run.rows else ["it has no rows"]
    if _gradients_mislead(run):
        found.append(
            f"the model's gradients cannot be trusted ({_failed_gradient_checks(run)}), so it is not shown to be robust"
        )
    if run.settings.format == "jpeg":
        found.append("the distances of JPEG files are mostly compression noise")
    if run.settings.margin:
        found.append("an attack with a margin goes well past the boundary")
    if run.settings.target is not None:
        found.append("a targeted attack misses every nearer class")
    return found


def distance(run: StoredRun, row: Row) -> float:
    """The radius at which the image was broken: 0 if it was wrong from the start, infinite if it never was."""
    if row["status"] != "fooled":
        return 0.0 if row["status"] == "misclassified" else math.inf
    if row["distance"] is not None:
        return row["distance"]
    # Format 1 did not record which has fewer pixels, but that one's norm is the smaller.
    return min((row[name] for name in NORM_COLUMNS[run.settings.norm] if row[name] is not None), default=0.0)


def standing_radius(run: StoredRun, row: Row) -> float:
    """The image is shown to stand at every radius below this."""
    if row["status"] == "error" or row["gradient_check"]:
        return 0.0
    return row["searched"] or math.ulp(0) if row["status"] == "not_fooled" else distance(run, row)


def standing(run: StoredRun, radius: float) -> list[bool]:
    return [standing_radius(run, row) > radius * (1 + ROUNDING) for row in run.rows]


def answers_for(run: StoredRun, radius: float) -> bool:
    """A search that was given radii stopped short wherever they were not at stake."""
    return not run.settings.radii or any(math.isclose(radius, own, rel_tol=1e-5) for own in run.settings.radii)


def unlike(first: StoredRun, second: StoredRun) -> list[str]:
    """Differences in the attack that could pass for differences between the models."""
    settings = (first.settings, second.settings)
    pairs = {name: [getattr(each, name) for each in settings] for name in ("method", "refine", "format", "size")}
    return [f"one has {name} {one}, and the other {other}" for name, (one, other) in pairs.items() if one != other]


def warnings(run: StoredRun) -> list[str]:
    """Doubts that leave the figures standing."""
    found = [suspicion(answers_of(run.rows), len(run.manifest["model"].get("class_names", ())))]
    if (failed := _failed_gradient_checks(run)) and not _gradients_mislead(run):
        found.append(f"gradients could not be trusted on some images, which count as not robust: {failed}")
    if "migrated_from" in run.manifest and not run.settings.refine:
        found.append("its first rows are from an older, weaker search; --overwrite measures them again")
    return [text for text in found if text]


def _failed_gradient_checks(run: StoredRun) -> str:
    checks = Counter(row["gradient_check"] for row in run.rows if row["gradient_check"])
    return "; ".join(f"on {count}, {GRADIENT_CHECKS.get(check, check)}" for check, count in checks.items())


def _gradients_mislead(run: StoredRun) -> bool:
    attacked = [row for row in run.rows if row["gradient_check"] or row["status"] in ("fooled", "not_fooled")]
    return sum(bool(row["gradient_check"]) for row in attacked) > MISLEADING * len(attacked)


def answers_of(rows: list[Row]) -> Counter[tuple[int | None, int]]:
    return Counter((row["label"], row["clean_class"]) for row in rows if row["clean_class"] is not None)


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

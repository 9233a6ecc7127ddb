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


def objections(run: StoredRun) -> list[str]:
    """Why the run gives no robust accuracy at all. With any of these, no figure is shown and no gate passes."""
    found = [run.unfinished] if run.unfinished else []
    if run.settings.format == "jpeg":
        found.append("the distances of JPEG files are mostly compression noise")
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
    if row["status"] == "not_fooled":
        return row["searched"] or math.ulp(0)
    return 0.0 if row["status"] == "error" else distance(run, row)


def stands(run: StoredRun, row: Row, radius: float) -> bool:
    return standing_radius(run, row) > radius * (1 + ROUNDING)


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

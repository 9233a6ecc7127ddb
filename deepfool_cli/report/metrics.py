"""Every figure in a report, from the rows of results.csv, in the shape that `--json` prints."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from ..results import STATUSES, Row, StoredRun, model_title
from ..settings import Radius
from . import evidence
from .statistics import CONFIDENCE, interval, paired_p_value

DEFAULT_RADII = {"2": (0.1, 0.25, 0.5, 1.0), "inf": (1 / 255, 2 / 255, 4 / 255, 8 / 255)}
LISTED = 5

Metrics = dict[str, Any]


def radii_for(run: StoredRun, asked: Sequence[Radius]) -> list[float]:
    return list(dict.fromkeys(radius.value for radius in asked if radius.norm in (None, run.settings.norm)))


def shown_radii(run: StoredRun, asked: Sequence[Radius]) -> Sequence[float]:
    return radii_for(run, asked) or run.settings.radii or DEFAULT_RADII[run.settings.norm]


def metrics(run: StoredRun, radii: Sequence[float]) -> Metrics:
    statuses = Counter(row["status"] for row in run.rows)
    attacked = [row for row in run.rows if row["status"] in evidence.ATTACKED]
    answers = evidence.answers_of(run.rows)
    labelled = sum(count for (label, _), count in answers.items() if label is not None)
    correct = sum(count for (label, answer), count in answers.items() if label == answer)
    objections = evidence.objections(run)
    classes = _classes(run, radii)
    # A search at given radii stops at any example within them, so its sizes say nothing of the least ones.
    sized = [] if run.settings.radii else attacked
    return {
        "folder": run.title,
        "model": model_title(run.manifest),
        **{name: getattr(run.settings, name) for name in ("method", "refine", "norm", "target", "format", "on_grid")},
        "answers_for": list(run.settings.radii) or None,
        "objections": objections,
        "warnings": evidence.warnings(run),
        "inputs": len(run.rows),
        "left_out": run.left_out,
        "counts": {status: statuses[status] for status in STATUSES},
        "labelled": 0 < labelled == answers.total(),
        "clean_accuracy": correct / labelled if labelled else None,
        "clean_interval": interval(correct, labelled) if labelled else None,
        "robust_accuracy": [_robust(run, radius, objections) for radius in radii],
        "median_distance": None if objections else _median(evidence.distance(run, row) for row in sized),
        **{column: _sizes(sized, column) for column in ("l2", "linf", "l2_model", "linf_model")},
        "rho_adv": _sizes(sized, "rho")["mean"],
        **{column: _sizes(attacked, column) for column in ("iterations", "gradients")},
        "classes": classes,
        "weakest_classes": [
            {key: item[key] for key in ("class", "name", "images", "median_distance")}
            for item in classes[:LISTED]
            if _strength(item, bool(run.settings.radii)) < math.inf
        ],
        "commonest_flips": _commonest_flips(attacked),
        "errors": [{"input": row["input"], "message": row["message"]} for row in run.rows if row["status"] == "error"],
    }


def comparisons(first: StoredRun, second: StoredRun, radii: Sequence[float]) -> list[Metrics]:
    """At each radius that both can answer for. Their rows must be of the same images, in the same order."""
    if evidence.objections(first) or evidence.objections(second) or not first.rows:
        return []
    found = []
    for radius in radii:
        if not (evidence.unknown_at(first, radius) or evidence.unknown_at(second, radius)):
            fates = Counter(zip(evidence.standing(first, radius), evidence.standing(second, radius), strict=True))
            only = fates[True, False], fates[False, True]
            p_value = paired_p_value(*only)
            found.append(
                {
                    "runs": [first.title, second.title],
                    "norm": first.settings.norm,
                    "radius": radius,
                    "difference": (only[1] - only[0]) / len(first.rows),
                    "stand_only_in": only,
                    "stand_in_both": fates[True, True],
                    "p_value": p_value,
                    "beyond_chance": p_value < 1 - CONFIDENCE,
                    "alike": not evidence.unlike(first, second),
                    "same_model": evidence.same_model(first, second),
                }
            )
    return found


def class_names(run: StoredRun) -> dict[int, str]:
    """run.json's names matter only for a label that the model never gave as its answer."""
    names = dict(enumerate(run.manifest["model"].get("class_names", ())))
    for when in ("clean", "adv"):
        names |= {row[f"{when}_class"]: row[f"{when}_name"] for row in run.rows if row[f"{when}_name"]}
    return names


def _robust(run: StoredRun, radius: float, objections: list[str]) -> Metrics:
    if reason := objections[0] if objections else evidence.unknown_at(run, radius):
        return {"radius": radius, **dict.fromkeys(("accuracy", "interval", "robust", "broken")), "reason": reason}
    count, total = sum(evidence.standing(run, radius)), len(run.rows)
    return {
        "radius": radius,
        "accuracy": count / total,
        "interval": interval(count, total),
        "robust": count,
        "broken": sum(evidence.is_broken(run, row, radius) for row in run.rows),
        "reason": None,
    }


def _median(values: Iterable[float]) -> float | None:
    """None if it is beyond all that the search found."""
    middle = median(list(values) or [math.inf])
    return middle if middle < math.inf else None


def _sizes(attacked: list[Row], column: str) -> dict[str, float | None]:
    """An image that was not fooled has no size to average, but in the median it counts as far away."""
    present = [row[column] for row in attacked if row[column] is not None]
    unfooled = sum(row[column] is None and row["status"] == "not_fooled" for row in attacked)
    return {"mean": fmean(present) if present else None, "median": _median(present + [math.inf] * unfooled)}


def _classes(run: StoredRun, radii: Sequence[float]) -> list[Metrics]:
    """Weakest first, by the images that the model got right."""
    members = defaultdict(list)
    for index, row in enumerate(run.rows):
        if (true_class := row["clean_class"] if row["label"] is None else row["label"]) is not None:
            members[true_class].append(index)
    sound = not evidence.objections(run)
    standing = [evidence.standing(run, r) if sound and not evidence.unknown_at(run, r) else None for r in radii]
    names, found = class_names(run), []
    for true_class, indices in sorted(members.items()):
        rows = [run.rows[index] for index in indices]
        attacked = (row for row in rows if row["status"] in evidence.ATTACKED and not run.settings.radii)
        found.append(
            {
                "class": true_class,
                "name": names.get(true_class, str(true_class)),
                "images": len(rows),
                "wrong_from_start": sum(row["clean_class"] != true_class for row in rows),
                "median_distance": _median(evidence.distance(run, row) for row in attacked),
                "standing": [fates and sum(fates[index] for index in indices) for fates in standing],
            }
        )
    return sorted(found, key=lambda item: (_strength(item, bool(run.settings.radii)), -item["images"]))


def _strength(item: Metrics, by_share: bool) -> float:
    """A class's median distance, or the share of its right answers that stand."""
    right = item["images"] - item["wrong_from_start"]
    if by_share and right:
        return sum(filter(None, item["standing"])) / right
    return math.inf if item["median_distance"] is None else item["median_distance"]


def _commonest_flips(attacked: list[Row]) -> list[Metrics]:
    columns = ("clean_class", "clean_name", "adv_class", "adv_name")
    flips = Counter(tuple(row[column] for column in columns) for row in attacked if row["status"] == "fooled")
    return [dict(zip(columns, flip, strict=True), images=n) for flip, n in flips.most_common(LISTED) if n > 1]

"""Every figure in a report, from the rows of results.csv."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from ..errors import UsageError
from ..results import STATUSES, Row, StoredRun

DEFAULT_RADII = {"2": (0.1, 0.25, 0.5, 1.0), "inf": (1 / 255, 2 / 255, 4 / 255, 8 / 255)}
DISTANCE_COLUMN = {"2": "l2_model", "inf": "linf_model"}
ROUNDING = 1e-6  # the CSV has seven digits, and a norm of exactly 1/255 must count as within 1/255
LISTED = 5
CAVEAT = "An attack gives an upper bound on robustness: a stronger one may find smaller changes."

Figures = dict[str, Any]  # as `report --json` prints them


def on_shared_inputs(runs: Sequence[StoredRun]) -> list[StoredRun]:
    shared = set.intersection(*({row["input"] for row in run.rows} for run in runs))
    if not shared:
        raise UsageError("the runs have no input in common" if len(runs) > 1 else f"{runs[0].folder} has no rows yet")
    return [replace(run, rows=[row for row in run.rows if row["input"] in shared]) for run in runs]


def distance(run: StoredRun, row: Row) -> float:
    """The radius at which a row that is not an error is broken, on what the model sees, in the run's norm."""
    if row["status"] != "fooled":
        return math.inf if row["status"] == "not_fooled" else 0.0
    if (norm := row[column := DISTANCE_COLUMN[run.settings.norm]]) is None:
        raise UsageError(f"{run.folder}: the row for {row['input']} has no {column}")
    return norm


def sorted_distances(run: StoredRun) -> list[float]:
    return sorted(distance(run, row) for row in run.rows if row["status"] != "error")


def robust_accuracy(distances: Sequence[float], radius: float) -> float | None:
    if not distances:
        return None
    return (len(distances) - bisect_right(distances, radius * (1 + ROUNDING))) / len(distances)


def figures(run: StoredRun, radii: Sequence[float]) -> Figures:
    statuses = Counter(row["status"] for row in run.rows)
    answered = [row for row in run.rows if row["status"] != "error"]
    attacked = [row for row in answered if row["status"] != "misclassified"]
    fooled = [row for row in attacked if row["status"] == "fooled"]
    correct = [row["label"] == row["clean_class"] for row in answered if row["label"] is not None]
    distances = sorted_distances(run)
    return {
        "folder": run.folder,
        "model": run.manifest["model"]["name"],
        "method": run.settings.method,
        "refine": run.settings.refine,
        "norm": run.settings.norm,
        "target": run.settings.target,
        "format": run.settings.format,
        "on_grid": run.settings.on_grid,
        "inputs": len(run.rows),
        "counts": {status: statuses[status] for status in STATUSES},
        "clean_accuracy": fmean(correct) if correct else None,
        **{column: _centre(row[column] for row in fooled) for column in ("l2", "linf", "l2_model", "linf_model")},
        "rho_adv": _centre(row["rho"] for row in fooled)["mean"],
        **{column: _centre(row[column] for row in attacked) for column in ("iterations", "gradients")},
        "robust_accuracy": [
            {"radius": radius, "accuracy": robust_accuracy(distances, radius)}
            for radius in radii or DEFAULT_RADII[run.settings.norm]
        ],
        "weakest_classes": _weakest_classes(run, answered),
        "commonest_flips": _commonest_flips(fooled),
        "errors": [{"input": row["input"], "message": row["message"]} for row in run.rows if row["status"] == "error"],
    }


def _centre(values: Iterable[float | None]) -> dict[str, float | None]:
    present = [value for value in values if value is not None]
    return {"mean": fmean(present), "median": median(present)} if present else {"mean": None, "median": None}


def class_names(run: StoredRun) -> dict[int, str]:
    """run.json's names matter only for a label that the model never gave as its answer."""
    names = dict(enumerate(run.manifest["model"].get("class_names", ())))
    for when in ("clean", "adv"):
        names |= {row[f"{when}_class"]: row[f"{when}_name"] for row in run.rows if row[f"{when}_name"]}
    return names


def _weakest_classes(run: StoredRun, answered: list[Row]) -> list[dict[str, Any]]:
    by_class = defaultdict(list)
    for row in answered:
        true_class = row["clean_class"] if row["label"] is None else row["label"]
        already_target = row["status"] == "misclassified" and true_class == row["clean_class"]
        if not already_target:
            by_class[true_class].append(distance(run, row))
    names = class_names(run)
    ranked = sorted((median(values), -len(values), index) for index, values in by_class.items())
    return [
        {"class": index, "name": names.get(index, str(index)), "images": -fewest, "median_distance": middle}
        for middle, fewest, index in ranked[:LISTED]
        if middle < math.inf
    ]


def _commonest_flips(fooled: list[Row]) -> list[dict[str, Any]]:
    columns = ("clean_class", "clean_name", "adv_class", "adv_name")
    flips = Counter(tuple(row[column] for column in columns) for row in fooled)
    return [dict(zip(columns, flip, strict=True), images=count) for flip, count in flips.most_common(LISTED)]

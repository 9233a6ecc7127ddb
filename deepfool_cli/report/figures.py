"""Every figure in a report, from the rows of results.csv."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from ..results import STATUSES, Row, StoredRun, model_title
from .evidence import ROUNDING, answers_of, distance, objections, standing_radius, suspicion

DEFAULT_RADII = {"2": (0.1, 0.25, 0.5, 1.0), "inf": (1 / 255, 2 / 255, 4 / 255, 8 / 255)}
LISTED = 5
CAVEAT = "An attack gives an upper bound on robustness: a stronger one may find smaller changes."

Figures = dict[str, Any]  # as `report --json` prints them


def on_shared_inputs(runs: Sequence[StoredRun]) -> list[StoredRun]:
    shared = set.intersection(*({row["input"] for row in run.rows} for run in runs))
    return [replace(run, rows=[row for row in run.rows if row["input"] in shared]) for run in runs]


def sorted_distances(run: StoredRun) -> list[float]:
    return [] if objections(run) else sorted(standing_radius(run, row) for row in run.rows)


def robust_accuracy(distances: Sequence[float], radius: float) -> float | None:
    if not distances:
        return None
    return (len(distances) - bisect_right(distances, radius * (1 + ROUNDING))) / len(distances)


def figures(run: StoredRun, radii: Sequence[float]) -> Figures:
    statuses = Counter(row["status"] for row in run.rows)
    answered = [row for row in run.rows if row["status"] != "error"]
    attacked = [row for row in answered if row["status"] != "misclassified"]
    fooled = [row for row in attacked if row["status"] == "fooled"]
    correct = [row["label"] == row["clean_class"] for row in run.rows if None not in (row["label"], row["clean_class"])]
    distances = sorted_distances(run)
    return {
        "folder": run.folder,
        "model": model_title(run.manifest),
        "method": run.settings.method,
        "refine": run.settings.refine,
        "norm": run.settings.norm,
        "target": run.settings.target,
        "format": run.settings.format,
        "on_grid": run.settings.on_grid,
        "objections": objections(run),
        "suspicion": suspicion(answers_of(run.rows), len(run.manifest["model"].get("class_names", ()))),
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

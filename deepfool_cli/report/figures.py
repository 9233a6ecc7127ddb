"""Every figure in a report, from the rows of results.csv. The fields are the keys that `--json` prints."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median
from typing import Any

from ..results.rows import STATUSES, Row
from ..results.stored_run import StoredRun
from ..settings import Radius
from . import evidence

DEFAULT_RADII = {"2": (0.1, 0.25, 0.5, 1.0), "inf": (1 / 255, 2 / 255, 4 / 255, 8 / 255)}
LISTED = 5
CONFIDENCE = 0.95


@dataclass
class RobustAccuracy:
    radius: float
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    robust: int | None = None
    broken: int | None = None
    reason: str | None = None  # why there is no figure


class Sizes:
    def __init__(self, attacked: list[Row], column: str) -> None:
        """An image that was not fooled has no size to average, but in the median it counts as far away."""
        present = [getattr(row, column) for row in attacked if getattr(row, column) is not None]
        unfooled = sum(getattr(row, column) is None and row.status == "not_fooled" for row in attacked)
        self.mean = fmean(present) if present else None
        self.median = _median(present + [math.inf] * unfooled)


class OfClass:
    def __init__(self, run: StoredRun, index: int, name: str, rows: list[Row], radii: list[RobustAccuracy]) -> None:
        self.class_, self.name, self.images = index, name, len(rows)
        self.wrong_from_start = sum(row.clean_class != index for row in rows)
        self.median_distance = _median(evidence.distance(run, row) for row in _with_least_sizes(run, rows))
        self.standing = [None if at.reason else sum(evidence.are_robust(run, at.radius, rows)) for at in radii]

    def strength(self, by_share: bool) -> float:
        """Its median distance, or the share of its right answers that are robust."""
        if by_share and (right := self.images - self.wrong_from_start):
            return sum(filter(None, self.standing)) / right
        return math.inf if self.median_distance is None else self.median_distance


class Figures:
    def __init__(self, run: StoredRun, radii: Sequence[float]) -> None:
        settings, rows = run.settings, run.rows
        self.folder, self.model = run.folder, run.manifest.model_title
        self.method, self.refine, self.norm = settings.method, settings.refine, settings.norm
        self.target, self.format, self.on_grid = settings.target, settings.format, settings.on_grid
        self.budget, self.survive, self.mask = settings.budget, settings.survive, settings.mask and settings.mask.name
        self.answers_for = list(settings.radii) or None
        self.objections, self.warnings = evidence.objections(run), evidence.warnings(run)
        self.inputs, self.left_out = len(rows), run.left_out
        self.counts = {status: sum(row.status == status for row in rows) for status in STATUSES}

        answered = [row for row in rows if row.clean_class is not None]
        are_right = [row.label == row.clean_class for row in answered if row.label is not None]
        self.labelled = 0 < len(are_right) == len(answered)
        self.clean_accuracy = fmean(are_right) if are_right else None
        self.clean_interval = interval(sum(are_right), len(are_right)) if are_right else None
        self.robust_accuracy = [_robust_accuracy(run, radius, self.objections) for radius in radii]

        attacked = [row for row in rows if row.status in evidence.ATTACKED]
        sized = _with_least_sizes(run, rows)
        self.median_distance = None if self.objections else _median(evidence.distance(run, row) for row in sized)
        written = [row for row in rows if row.status == "fooled"] if settings.budget else sized
        self.l2, self.linf = Sizes(written, "l2"), Sizes(written, "linf")
        self.l2_model, self.linf_model = Sizes(sized, "l2_model"), Sizes(sized, "linf_model")
        self.rho_adv = Sizes(sized, "rho").mean
        self.iterations = Sizes(attacked, "iterations")
        self.gradients = Sizes(attacked, "gradients")
        self.median_confidence = _median(row.adv_prob for row in attacked if row.adv_prob is not None)

        self.classes = _classes(run, self.robust_accuracy)
        self.weakest_classes = [
            {"class": item.class_, "name": item.name, "images": item.images, "median_distance": item.median_distance}
            for item in self.classes[:LISTED]
            if item.strength(bool(settings.radii)) < math.inf
        ]
        self.commonest_flips = _commonest_flips(attacked)
        self.errors = [{"input": row.input, "message": row.message} for row in rows if row.status == "error"]


class Comparison:
    def __init__(self, first: StoredRun, second: StoredRun, radius: float) -> None:
        """Their rows must be of the same images, in the same order."""
        fates = Counter(zip(evidence.are_robust(first, radius), evidence.are_robust(second, radius), strict=True))
        self.runs, self.norm, self.radius = (first.folder, second.folder), first.settings.norm, radius
        self.difference = (fates[False, True] - fates[True, False]) / len(first.rows)
        self.stand_only_in, self.stand_in_both = (fates[True, False], fates[False, True]), fates[True, True]
        self.p_value = paired_p_value(*self.stand_only_in)
        self.beyond_chance = self.p_value < 1 - CONFIDENCE
        self.alike = not evidence.unlike(first, second)
        self.same_model = evidence.same_model(first, second)


def comparisons(first: StoredRun, second: StoredRun, radii: Sequence[float]) -> list[Comparison]:
    """At each radius that both can answer for."""
    if evidence.objections(first) or evidence.objections(second):
        return []
    known = (r for r in radii if not evidence.unknown_at(first, r) and not evidence.unknown_at(second, r))
    return [Comparison(first, second, radius) for radius in known]


def as_json(figures: object) -> dict[str, object]:
    return {name.removesuffix("_"): value for name, value in vars(figures).items()}


def radii_for(run: StoredRun, asked: Sequence[Radius]) -> list[float]:
    return list(dict.fromkeys(radius.value for radius in asked if radius.norm in (None, run.settings.norm)))


def shown_radii(run: StoredRun, asked: Sequence[Radius]) -> Sequence[float]:
    usual = () if run.settings.budget or run.settings.survive else DEFAULT_RADII[run.settings.norm]
    return radii_for(run, asked) or run.settings.radii or usual


def class_names(run: StoredRun) -> dict[int | None, str]:
    """run.json's names matter only for a label that the model never gave as its answer."""
    names: dict[int | None, str] = dict(enumerate(run.manifest.model.class_names))
    names |= {row.clean_class: row.clean_name for row in run.rows if row.clean_name}
    return names | {row.adv_class: row.adv_name for row in run.rows if row.adv_name}


def _robust_accuracy(run: StoredRun, radius: float, objections: list[str]) -> RobustAccuracy:
    if reason := objections[0] if objections else evidence.unknown_at(run, radius):
        return RobustAccuracy(radius, reason=reason)
    count, total = sum(evidence.are_robust(run, radius)), len(run.rows)
    broken = sum(evidence.is_broken(run, row, radius) for row in run.rows)
    return RobustAccuracy(radius, count / total, interval(count, total), count, broken)


def _with_least_sizes(run: StoredRun, rows: list[Row]) -> list[Row]:
    """A search at a radius does not look for the least change, so its sizes say nothing of that."""
    at_a_radius = run.settings.radii or run.settings.budget
    return [] if at_a_radius else [row for row in rows if row.status in evidence.ATTACKED]


def _median(values: Iterable[float]) -> float | None:
    """None if it is beyond all that the search found."""
    middle = median(list(values) or [math.inf])
    return middle if middle < math.inf else None


def _classes(run: StoredRun, radii: list[RobustAccuracy]) -> list[OfClass]:
    """Weakest first, by the images that the model got right."""
    members, names = defaultdict(list), class_names(run)
    for row in run.rows:
        if (true_class := row.clean_class if row.label is None else row.label) is not None:
            members[true_class].append(row)
    found = [OfClass(run, index, names.get(index, str(index)), rows, radii) for index, rows in members.items()]
    return sorted(found, key=lambda item: (item.strength(bool(run.settings.radii)), -item.images, item.class_))


def _commonest_flips(attacked: list[Row]) -> list[dict[str, Any]]:
    columns = ("clean_class", "clean_name", "adv_class", "adv_name")
    flips = Counter(tuple(getattr(row, column) for column in columns) for row in attacked if row.status == "fooled")
    return [dict(zip(columns, flip, strict=True), images=n) for flip, n in flips.most_common(LISTED) if n > 1]


def interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's score interval for the share count / total."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = count + z * z / 2
    half = z * math.sqrt(count * (total - count) / total + z * z / 4)
    return max(0, (centre - half) / (total + z * z)), min(1, (centre + half) / (total + z * z))


def paired_p_value(only_first: int, only_second: int) -> float:
    """McNemar's exact test, two-sided, from the images that stand in one run and fall in the other."""
    n = only_first + only_second

    def log_probability(k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)

    return min(1, 2 * math.fsum(math.exp(log_probability(k)) for k in range(min(only_first, only_second) + 1)))

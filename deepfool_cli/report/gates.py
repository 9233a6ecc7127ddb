"""Why a run fails a CI gate. It passes only on evidence, and is judged on all its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..results.stored_run import StoredRun
from ..settings import Radius
from . import evidence
from .figures import Figures, radii_for, shown_radii
from .matching import first_like, on_shared_inputs
from .words import NORM_NAMES, images, percent, radius_name, robustness_name

LEAST_SHARED = 0.5  # of the baseline's inputs
SLACK = 1e-9  # a drop of exactly --max-drop passes


def without_a_figure(run: StoredRun) -> list[str]:
    return [f"{run.folder} gives no robust accuracy: {why}" for why in evidence.objections(run)]


def lacking_evidence(run: StoredRun, allows_unlabelled: bool) -> Iterator[str]:
    """What any gate needs, beyond a figure."""
    if why := evidence.outdated(run):
        yield f"{run.folder} cannot pass a gate: {why}"
    unlabelled = sum(row.label is None and row.clean_class is not None for row in run.rows)
    if unlabelled and not allows_unlabelled:
        yield (
            f"{run.folder} has {images(unlabelled)} with no label, so a model that is always wrong could pass. "
            "Give --labels, or --allow-unlabelled to judge them by whether their answer changes"
        )


def under_threshold(run: StoredRun, asked: Sequence[Radius], threshold: float) -> Iterator[str]:
    figures = Figures(run, radii_for(run, asked))
    yield from without_a_figure(run)
    for at in [] if figures.objections else figures.robust_accuracy:
        subject = f"{run.folder}: {robustness_name(figures)} at {radius_name(run.settings.norm, at.radius)}"
        if at.reason:
            yield f"{subject} is unknown: {at.reason}"
        elif (at.accuracy or 0) < threshold:
            yield f"{subject} is {percent(at.accuracy)}, which does not meet {percent(threshold)}"


def below_baselines(
    runs: Sequence[StoredRun], baselines: Sequence[StoredRun], asked: Sequence[Radius], max_drop: float
) -> Iterator[str]:
    for baseline in baselines:
        if first_like(baseline, runs) is None:
            yield f"the baseline {baseline.folder} is in {NORM_NAMES[baseline.settings.norm]}, and no run is"
    for run in runs:
        if partner := first_like(run, baselines):
            yield from _below_baseline(run, partner, asked, max_drop)
        else:
            yield f"{run.folder} is in {NORM_NAMES[run.settings.norm]}, and the baseline is not"


def _below_baseline(run: StoredRun, baseline: StoredRun, asked: Sequence[Radius], max_drop: float) -> Iterator[str]:
    # The baseline's errors would count as fallen, and so hide as many real falls.
    before, now = on_shared_inputs([replace(baseline, rows=[r for r in baseline.rows if r.status != "error"]), run])
    doubts = [*without_a_figure(baseline), *without_a_figure(run)]
    doubts += [f"{run.folder} cannot be compared with the baseline: {why}" for why in evidence.unlike(baseline, run)]
    doubts += [
        f"{run.folder} was not measured at {radius_name(run.settings.norm, radius)}, as the baseline was"
        for radius in baseline.settings.radii
        if not evidence.answers_for(run, radius)
    ]
    if len(now.rows) < max(1, LEAST_SHARED * len(baseline.rows)):
        doubts.append(f"{run.folder} has only {len(now.rows)} of the baseline's {len(baseline.rows)} inputs")
    if doubts:
        yield from doubts
        return

    old, new = (Figures(each, shown_radii(run, asked)) for each in (before, now))
    figures: list[tuple[str, float | None, float | None]] = []
    if (old.clean_accuracy, new.clean_accuracy) != (None, None):
        figures.append(("clean accuracy", old.clean_accuracy, new.clean_accuracy))
    for was, at in zip(old.robust_accuracy, new.robust_accuracy, strict=True):
        name = f"{robustness_name(new)} at {radius_name(run.settings.norm, at.radius)}"
        figures.append((name, was.accuracy, at.accuracy))
    for name, earlier, later in figures:
        if earlier is None or later is None:
            yield f"{run.folder}: {name} is not known for both it and the baseline"
        elif earlier - later > max_drop + SLACK:
            fall = f"from {percent(earlier)} to {percent(later)}"
            yield f"{run.folder}: {name} fell {fall}, on {len(now.rows)} shared inputs"

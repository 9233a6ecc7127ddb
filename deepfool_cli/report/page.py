"""The report as one self-contained page."""

from collections.abc import Sequence

import jinja2

from ..results.stored_run import StoredRun
from . import table, words
from .chart import charts
from .figures import Comparison, Figures
from .gallery import gallery


def page(runs: Sequence[StoredRun], figures: Sequence[Figures], comparisons: Sequence[Comparison]) -> bytes:
    drawn = []
    for norm in words.NORM_NAMES:
        if alike := {number: run for number, run in enumerate(runs) if run.settings.norm == norm}:
            name = words.robustness_name(min((figures[number] for number in alike), key=lambda run: run.labelled))
            drawn.append(charts(alike, name))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "template"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    html = environment.get_template("page.html").render(
        runs=[{**vars(run), "by_class": table.by_class(run), "findings": table.findings(run)} for run in figures],
        warnings=words.warnings(figures),
        answer=words.answer(figures, comparisons),
        notes=[words.UNITS, *words.notes(figures)],
        overview=table.overview(figures),
        curves=[curve for curve, _ in drawn if curve["lines"] or curve["points"]],
        histograms=[histogram for _, histogram in drawn if histogram["lines"]],
        gallery=gallery(runs),
    )
    return html.encode(errors="backslashreplace")

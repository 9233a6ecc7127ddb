"""From the options that `report` and `evaluate` share to a printed report and an exit code."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

from ..errors import UsageError
from ..report import gates, table, words
from ..report.figures import Figures, as_json, comparisons, radii_for, shown_radii
from ..report.matching import first_like, on_shared_inputs
from ..results.stored_run import StoredRun, read_runs
from ..settings import Radius
from .streams import Console, is_stdout, one_line, write_through

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reporter:
    radii: list[Radius]
    as_json: bool
    html: str | None
    page_to_stdout: bool
    fail_under: float | None
    baselines: list[StoredRun]
    max_drop: float
    allows_unlabelled: bool
    quiet: bool

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "Reporter":
        """Call before any work, so that a mistake costs nothing, and before the console is taken."""
        radii, html, fail_under, baseline, max_drop = map(
            options.get, ("radii", "html", "fail_under", "baseline", "max_drop")
        )
        if fail_under is not None and not (radii and 0 <= fail_under <= 1):
            raise UsageError("--fail-under takes a fraction from 0 to 1, and needs a --radius to measure at")
        if max_drop is not None and not (baseline and 0 <= max_drop <= 1):
            raise UsageError("--max-drop takes a fraction from 0 to 1, and needs a --baseline")
        page_to_stdout = html is not None and is_stdout(html)
        if page_to_stdout and options["as_json"]:
            raise UsageError("the page and --json cannot both go to standard output")
        return cls(
            radii=list(radii or ()),
            as_json=options["as_json"],
            html=html,
            page_to_stdout=page_to_stdout,
            fail_under=fail_under,
            baselines=read_runs(baseline) if baseline else [],
            max_drop=max_drop or 0,
            allows_unlabelled=options["allow_unlabelled"],
            quiet=options["quiet"],
        )

    @property
    def pictured_rows(self) -> int:
        if not self.html:
            return 0
        from ..report.gallery import PICTURED_ROWS

        return PICTURED_ROWS

    @property
    def gates(self) -> bool:
        return self.fail_under is not None or bool(self.baselines)

    def __call__(self, runs: list[StoredRun], out: Console) -> int:
        norms = {run.settings.norm for run in runs}
        if unused := [radius for radius in self.radii if radius.norm not in (None, *norms)]:
            raise UsageError(
                f"no run is in {words.NORM_NAMES[unused[0].norm or '']}, so that --radius cannot be measured"
            )
        self._show(runs, out)
        failures: list[str] = []
        for run in runs:
            if self.gates:
                failures += gates.lacking_evidence(run, self.allows_unlabelled)
            elif self.quiet and not self.as_json:
                for why in gates.without_a_figure(run):
                    log.warning("%s", why)
            if self.fail_under is not None and radii_for(run, self.radii):
                failures += gates.under_threshold(run, self.radii, self.fail_under)
        if self.baselines:
            failures += gates.below_baselines(runs, self.baselines, self.radii, self.max_drop)
        for failure in failures:
            log.error("%s", failure)
        return 3 if failures else 0

    def _show(self, runs: list[StoredRun], out: Console) -> None:
        shown = _side_by_side(runs)
        if len(runs) > 1 and not shown[0].rows and not self.gates:
            raise UsageError("the runs have no input in common")
        figures = [Figures(run, shown_radii(run, self.radii)) for run in shown]
        compared = []
        for run in shown:
            if (first := first_like(run, self.baselines or shown)) and first is not run:
                before, after = on_shared_inputs([first, run])
                compared += comparisons(before, after, shown_radii(run, self.radii))
        if self.html:
            from ..report.page import page

            if self.page_to_stdout:
                out.write(page(shown, figures, compared))
            else:
                write_through(self.html, page(shown, figures, compared))
                log.info("wrote %s", self.html)
        if self.as_json:
            answer = words.warnings(figures) + words.answer(figures, compared)
            whole = {"answer": answer, "runs": figures, "comparisons": compared, "note": " ".join(words.notes(figures))}
            out.write(json.dumps(whole, indent=2, default=as_json) + "\n")
        elif not self.quiet and not self.page_to_stdout:
            out.write("".join(one_line(line) + "\n" for line in table.terminal_lines(figures, compared)))


def _side_by_side(runs: list[StoredRun]) -> list[StoredRun]:
    shared = on_shared_inputs(runs)
    return [replace(part, left_out=len(run.rows) - len(part.rows)) for run, part in zip(runs, shared, strict=True)]

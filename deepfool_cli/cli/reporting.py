"""From the options that `report` and `evaluate` share to a printed report and an exit code."""

import json
import logging
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..report import gates, table, words
from ..report.figures import Figures, as_json, comparisons, radii_for, shown_radii
from ..report.matching import first_like, on_shared_inputs
from ..results.stored_run import StoredRun, read_runs
from ..settings import Radius
from .streams import Console, is_stdout, one_line, write_through

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, options: dict[str, Any]) -> None:
        """Call before any work, so that a mistake costs nothing, and before the console is taken."""
        self.radii: list[Radius] = list(options["radii"])
        self.as_json, self.html, self.quiet = options["as_json"], options["html"], options["quiet"]
        self.fail_under, self.max_drop = options["fail_under"], options["max_drop"]
        self.allows_unlabelled = options["allow_unlabelled"]
        self.page_to_stdout = self.html is not None and is_stdout(self.html)
        if self.fail_under is not None and not (self.radii and 0 <= self.fail_under <= 1):
            raise UsageError("--fail-under takes a fraction from 0 to 1, and needs a --radius to measure at")
        if self.max_drop is not None and not (options["baseline"] and 0 <= self.max_drop <= 1):
            raise UsageError("--max-drop takes a fraction from 0 to 1, and needs a --baseline")
        if self.page_to_stdout and self.as_json:
            raise UsageError("the page and --json cannot both go to standard output")
        self.baselines = read_runs(options["baseline"]) if options["baseline"] else []
        self.gates = self.fail_under is not None or bool(self.baselines)

    @property
    def pictured_rows(self) -> int:
        if not self.html:
            return 0
        from ..report.gallery import PICTURED_ROWS

        return PICTURED_ROWS

    def __call__(self, runs: list[StoredRun], out: Console) -> int:
        norms = {run.settings.norm for run in runs}
        if unused := [radius for radius in self.radii if radius.norm not in (None, *norms)]:
            norm = words.NORM_NAMES[unused[0].norm or ""]
            raise UsageError(f"no run is in {norm}, so that --radius cannot be measured")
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
            failures += gates.below_baselines(runs, self.baselines, self.radii, self.max_drop or 0)
        for failure in failures:
            log.error("%s", failure)
        return 3 if failures else 0

    def _show(self, runs: list[StoredRun], out: Console) -> None:
        pairs = zip(runs, on_shared_inputs(runs), strict=True)
        shown = [replace(shared, left_out=len(run.rows) - len(shared.rows)) for run, shared in pairs]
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

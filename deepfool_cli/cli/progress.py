"""Telling the user, and the next program in a pipe, about a run's rows."""

import json
import logging
import os
from collections import Counter

from ..errors import some_of
from ..report.evidence import suspicion
from ..report.words import percent, size
from ..results.rows import RESULTS, STATUSES, Row, csv_header, csv_line
from ..run.job import Job, Listener
from .streams import Console

log = logging.getLogger(__name__)

HANDFUL = 8  # so few inputs always get a line each


def describe(row: Row) -> str:
    if row.status != "fooled":
        return f"{row.input}: {row.message}"
    before = f"{row.clean_name} ({percent(row.clean_prob)})"
    after = f"{row.adv_name} ({percent(row.adv_prob)})"
    return f"{row.input}: {before} -> {after}, L2 {row.l2:.4g}, L∞ {size('inf', row.linf)}"


class RowPrinter(Listener):
    """Prints each row once it is on disk."""

    def __init__(self, out: Console, style: str | None = None, null: bool = False, folder: str | None = None) -> None:
        self._out, self._style, self._folder = out, style, folder
        self._path_end = "\0" if null else "\n"
        self._flat_rows = 0

    def start(self, total: int | None) -> None:
        self._level = logging.INFO if total and total <= HANDFUL else logging.DEBUG
        if self._style == "csv":
            self._out.write(csv_header())
        if total != 0:
            self._out.start_progress(total)

    def row(self, row: Row) -> None:
        self._out.advance()
        self._flat_rows += (is_flat := row.gradient_check == "flat")
        is_news = row.status == "error" and not (is_flat and self._flat_rows > 1)  # that fault is the model's
        log.log(logging.WARNING if is_news else logging.DEBUG if is_flat else self._level, "%s", describe(row))
        if self._folder and row.output:
            row = row._replace(output=os.path.join(self._folder, row.output))
        if self._style == "csv":
            self._out.write(csv_line(row))
        elif self._style == "jsonl":
            self._out.write(json.dumps(row._asdict()) + "\n")
        elif self._style == "path" and row.output:
            self._out.write(os.fsencode(row.output + self._path_end))

    def summarise(self, job: Job, passed_over: Counter[str]) -> None:
        summary, shard = job.summary, job.shard
        self._out.end_progress()
        if doubt := suspicion(summary.answers, summary.class_count):
            labelled = any(label is not None for label, _ in summary.answers)
            log.log(logging.WARNING if labelled else logging.INFO, "%s", doubt)
        counts = [f"{summary.statuses[s]} {s.replace('_', ' ')}" for s in STATUSES if summary.statuses[s]]
        if summary.already_done:
            counts.append(f"{summary.already_done} already done")
        facts = [", ".join(counts) or "no images in this shard"]
        if shard.total > 1:
            share = summary.statuses.total() + summary.already_done
            facts.insert(0, f"shard {shard.number}/{shard.total}: {share} of {len(job.listing.met)}")
        if passed_over:
            facts.append("passed over " + some_of((f"{count} {kind}" for kind, count in passed_over.most_common()), 8))
        if fooled := summary.statuses["fooled"]:
            facts.append(f"mean l2 {summary.l2_sum / fooled:.4g}")
        if total := summary.statuses.total():
            facts.append(f"{summary.seconds:.1f} s, {total / summary.seconds:.3g} images/s")
        if unlabelled := job.listing.unlabelled:
            log.warning("there is no label for %d of the inputs, such as %s", len(unlabelled), unlabelled[0])
        if self._folder:
            facts.append(f"results in {os.path.join(self._folder, RESULTS)}")
        log.info("%s", "; ".join(facts))

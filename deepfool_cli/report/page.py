"""The report as one self-contained page."""

import base64
import itertools
import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jinja2

from ..machine import cores
from ..results import Row, StoredRun, printable
from . import table
from .evidence import distance
from .figures import CAVEAT, Figures, class_names, sorted_distances
from .plots import COLOURS, charts
from .thumbnails import pixel_count, thumbnails

# These keep the page under 10 MB, and quick to build, however large the runs are.
ROW_BYTES = 5_000_000
PICTURE_BYTES = 4_000_000
PICTURED_ROWS = 240
PICTURED_PIXELS = 300_000_000

T = TypeVar("T")


def page(runs: Sequence[StoredRun], figures: Sequence[Figures]) -> bytes:
    colours = list(itertools.islice(itertools.cycle(COLOURS), len(runs)))
    plots: list[tuple[str, str | None]] = []
    for norm, name in table.NORM_NAMES.items():
        series = [(c, sorted_distances(run)) for c, run in zip(colours, runs, strict=True) if run.settings.norm == norm]
        if series:
            plots += [(title, _data_url("svg+xml", svg)) for title, svg in charts(series, name).items()]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "template"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    html = environment.get_template("page.html").render(
        runs=[{**run, "colour": c, "findings": table.findings(run)} for c, run in zip(colours, figures, strict=True)],
        headlines=table.headline_rows(figures),
        plots=plots,
        caveat=CAVEAT,
        warnings=table.warnings(figures),
        gallery=_gallery(runs, colours),
    )
    return html.encode(errors="backslashreplace")


def _gallery(runs: Sequence[StoredRun], colours: list[str]) -> dict[str, Any]:
    """The rows as compact lists, in the order that gallery.js unpacks them."""
    root = os.path.commonpath({os.path.dirname(os.path.abspath(row["input"])) for row in runs[0].rows})

    def size(number: int, row: Row) -> float:
        return math.inf if row["status"] == "error" else distance(runs[number], row)

    def cells(number: int, row: Row) -> list[Any]:
        figures = (row["clean_prob"], row["adv_prob"], size(number, row) if row["status"] == "fooled" else None)
        return [
            *(number, printable(row["input"].removeprefix(root).lstrip(os.sep)), row["status"]),
            *(row["clean_class"], row["adv_class"], row["label"], row["iterations"], row["message"] or ""),
            *(value and float(f"{value:.4g}") for value in figures),
        ]

    everything = [(number, row) for number, run in enumerate(runs) for row in run.rows]
    everything.sort(key=lambda item: (item[1]["status"] != "fooled", size(*item)))
    listed = [(number, row, cells(number, row)) for number, row in everything]
    # Markup characters take six bytes each in the page.
    weight = len(jinja2.utils.htmlsafe_json_dumps([item[2] for item in listed], json.dumps, separators=(",", ":")))
    listed = _selection(listed, len(listed) * ROW_BYTES // weight)

    candidates = [item for item in listed if item[1]["status"] != "error"]
    chosen = _selection(candidates, PICTURED_ROWS)
    chosen = _selection(chosen, len(chosen) * PICTURED_PIXELS // (sum(pixel_count(row) for _, row, _ in chosen) or 1))
    room = PICTURE_BYTES
    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        for item, pictures in zip(
            chosen, pool.map(lambda item: thumbnails(runs[item[0]], item[1]), chosen), strict=True
        ):
            urls = [_data_url("webp", picture) for picture in pictures]
            if any(urls) and (room := room - sum(len(url or "") for url in urls)) > 0:
                item[2].append(urls)
    return {
        "runs": [
            {
                "name": run.folder,
                "colour": colour,
                "norm": table.NORM_NAMES[run.settings.norm],
                "classes": class_names(run),
            }
            for run, colour in zip(runs, colours, strict=True)
        ],
        "rows": [item[2] for item in listed],
        "total": len(everything),
    }


def _selection(items: list[T], count: int) -> list[T]:
    """At most `count`: the first ones, which are the weakest, and an even spread of the rest."""
    if len(items) <= count:
        return items
    rest, wanted = items[count // 2 :], count - count // 2
    return items[: count // 2] + [rest[index * len(rest) // wanted] for index in range(wanted)]


def _data_url(kind: str, data: bytes | None) -> str | None:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}" if data else None

"""The page's gallery, as compact data for gallery.js. An image is listed, or pictured, in every run or in none."""

import base64
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jinja2

from ..data.decode import Content, pixel_count
from ..data.find import Finder
from ..data.inputs import Input
from ..errors import ImageError
from ..machine import cores
from ..results.rows import STATUSES, Row, printable
from ..results.stored_run import StoredRun
from .evidence import ATTACKED, are_robust, distance, is_broken, objections
from .figures import class_names
from .matching import common_folder, names
from .pictures import pictures
from .words import radius_name

# These keep the page under 10 MB, and quick to build, however large the runs are.
PAGE_BYTES = 9_300_000
ROW_BYTES = 4_000_000
PICTURED_ROWS = 400
PICTURED_PIXELS = 300_000_000
UNDECIDED = "not shown to be robust"


def gallery(runs: Sequence[StoredRun]) -> dict[str, Any]:
    """The runs' rows must be of the same images, in the same order."""
    listed: dict[int, list[Any]] = {}
    room = PAGE_BYTES
    titles = names(runs[0])
    roots = [os.path.join(common_folder(run), "") for run in runs]
    vouching = [not objections(run) for run in runs]
    for image in sorted(_by_interest(runs), key=lambda image: not _has_files(runs, image)):
        in_runs = [_cells(run, image, roots[n], vouching[n], titles[image]) for n, run in enumerate(runs)]
        cells = [printable(titles[image]), in_runs]
        # Markup characters take six bytes each in the page.
        room -= len(jinja2.utils.htmlsafe_json_dumps(cells, json.dumps, separators=(",", ":")))
        if room < PAGE_BYTES - ROW_BYTES:
            break
        listed[image] = cells

    urls: dict[bytes, int] = {}  # runs with the same preprocessing share a source
    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        sources = _sources_to_picture(runs, list(listed))
        drawn = pool.map(lambda image: [pictures(run, image, sources[image][n]) for n, run in enumerate(runs)], sources)
        for image, in_each_run in zip(sources, drawn, strict=True):
            files = {item for found in in_each_run for item in found if isinstance(item, bytes)} - urls.keys()
            if (room := room - sum(150 + len(file) * 4 // 3 for file in files)) < 0:
                pool.shutdown(cancel_futures=True)
                break
            for row, found in zip(listed[image][1], in_each_run, strict=True):
                row.append([urls.setdefault(item, len(urls)) if isinstance(item, bytes) else item for item in found])
    return {
        "runs": [
            {"name": run.folder, "norm": run.settings.norm, "classes": class_names(run), "root": printable(root)}
            for run, root in zip(runs, roots, strict=True)
        ],
        "filters": _filters(runs),
        "images": list(listed.values()),
        "files": [f"data:image/webp;base64,{base64.b64encode(file).decode()}" for file in urls],
        "total": sum(len(run.rows) for run in runs),
    }


def _cells(run: StoredRun, image: int, root: str, vouches: bool, title: str) -> list[Any]:
    """In the order that gallery.js unpacks them. A path that the title already gives is left empty."""
    row = run.rows[image]
    path = row.input.removeprefix(root)
    radii = run.settings.radii if row.status in ATTACKED else ()
    return [
        *("" if path == title else printable(path), row.status, row.message or "", row.iterations),
        *(row.label, row.clean_class, row.adv_class, row.clean_prob, row.adv_prob),
        distance(run, row) if row.status == "fooled" else None,
        [f"{_fate(run, row, radius, vouches)} at {radius_name(run.settings.norm, radius)}" for radius in radii],
    ]


def _fate(run: StoredRun, row: Row, radius: float, vouches: bool) -> str:
    if is_broken(run, row, radius):
        return "broken"
    return "robust" if vouches and all(are_robust(run, radius, [row])) else UNDECIDED


def _filters(runs: Sequence[StoredRun]) -> dict[str, str]:
    """What the rows can be filtered by, with its words: a fate at a radius, or else a status."""
    fates = (
        f"{fate} at {radius_name(run.settings.norm, radius)}"
        for run in runs
        for radius in run.settings.radii
        for fate in ("broken", "robust", UNDECIDED)
    )
    statuses = (status for status in STATUSES for run in runs if not (run.settings.radii and status in ATTACKED))
    return {value: value.replace("_", " ") for value in (*fates, *statuses)}


def _has_files(runs: Sequence[StoredRun], image: int) -> bool:
    return all(run.files is None or run.rows[image].input in run.files for run in runs)


def _by_interest(runs: Sequence[StoredRun]) -> Iterator[int]:
    """In turn: each run's weakest image, and one from an even spread. So any first part is a fair selection."""

    def weakest_first(run: StoredRun) -> list[int]:
        sizes = [distance(run, row) if row.status == "fooled" else math.inf for row in run.rows]
        return sorted(range(len(sizes)), key=sizes.__getitem__)

    orders = [weakest_first(run) for run in runs]
    golden = (math.sqrt(5) - 1) / 2
    spread = [orders[0][rank] for rank in sorted(range(len(orders[0])), key=lambda rank: rank * golden % 1)]
    return iter(dict.fromkeys(itertools.chain.from_iterable(zip(*orders, spread, strict=True))))


def _sources_to_picture(runs: Sequence[StoredRun], images: list[int]) -> dict[int, list[Content | None]]:
    """For each image that gets pictures, its source in each run, if that can still be read."""
    readable = (image for image in images if any(run.rows[image].status != "error" for run in runs))
    chosen = [image for image in readable if _has_files(runs, image)][: PICTURED_ROWS // len(runs)]
    finder, pixels, sources = Finder(), 0, dict[int, list[Content | None]]()
    if chosen and finder.at(runs[0].rows[chosen[0]].input).member:
        chosen.sort()  # a compressed data set can only be read forwards
    for image in chosen:
        sources[image] = [_source(finder.at(run.rows[image].input), run.rounds_inputs) for run in runs]
        pixels += sum(pixel_count(source) for source in sources[image] if source is not None)
        if pixels > PICTURED_PIXELS:
            break
    return {image: sources[image] for image in images if image in sources}


def _source(item: Input, rounded: bool) -> Content | None:
    with suppress(ImageError):
        return item.read(rounded)
    return None

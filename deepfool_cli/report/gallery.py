"""The page's gallery, as compact data for gallery.js. An image is listed, or pictured, in every run or in none."""

import base64
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jinja2

from .. import datasets
from ..images.decode import pixel_count
from ..machine import cores
from ..results import Row, StoredRun, printable
from .evidence import distance
from .matching import common_folder, names
from .metrics import class_names
from .pictures import Pictures, pictures, source_file

# These keep the page under 10 MB, and quick to build, however large the runs are.
PAGE_BYTES = 9_300_000
ROW_BYTES = 4_000_000
PICTURED_ROWS = 400
PICTURED_PIXELS = 300_000_000


def gallery(runs: Sequence[StoredRun]) -> dict[str, Any]:
    """The runs' rows must be of the same images, in the same order."""
    listed: dict[int, list[Any]] = {}
    room = PAGE_BYTES
    titles = names(runs[0])
    roots = [os.path.join(common_folder(run), "") for run in runs]
    for image in _by_interest(runs):
        cells = [
            printable(titles[image]),
            [_cells(run, image, root, titles[image]) for run, root in zip(runs, roots, strict=True)],
        ]
        # Markup characters take six bytes each in the page.
        room -= len(jinja2.utils.htmlsafe_json_dumps(cells, json.dumps, separators=(",", ":")))
        if room < PAGE_BYTES - ROW_BYTES:
            break
        listed[image] = cells

    urls: dict[bytes, int] = {}  # runs with the same preprocessing share a source
    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        chosen = _to_picture(runs, list(listed))
        # A data set can only be read forwards, so its members are fetched first, in order.
        paths = (run.rows[image]["input"] for run in runs for image in sorted(chosen))
        members = {path: source_file(path) for path in dict.fromkeys(paths) if datasets.split(path)}

        def draw(run: StoredRun, row: Row) -> Pictures:
            return pictures(run, row, members.get(row["input"]) or source_file(row["input"]))

        drawn = pool.map(lambda image: [draw(run, run.rows[image]) for run in runs], chosen)
        for image, in_each_run in zip(chosen, drawn, strict=True):
            files = {item for found in in_each_run for item in found if isinstance(item, bytes)} - urls.keys()
            if (room := room - sum(150 + len(file) * 4 // 3 for file in files)) < 0:
                pool.shutdown(cancel_futures=True)
                break
            for row, found in zip(listed[image][1], in_each_run, strict=True):
                row.append([urls.setdefault(item, len(urls)) if isinstance(item, bytes) else item for item in found])
    return {
        "runs": [
            {"name": run.title, "norm": run.settings.norm, "classes": class_names(run), "root": printable(root)}
            for run, root in zip(runs, roots, strict=True)
        ],
        "images": list(listed.values()),
        "files": [f"data:image/webp;base64,{base64.b64encode(file).decode()}" for file in urls],
        "total": sum(len(run.rows) for run in runs),
    }


def _cells(run: StoredRun, image: int, root: str, title: str) -> list[Any]:
    """In the order that gallery.js unpacks them. A path that the title already gives is left empty."""
    row = run.rows[image]
    path = row["input"].removeprefix(root)
    return [
        *("" if path == title else printable(path), row["status"], row["message"] or "", row["iterations"]),
        *(row["label"], row["clean_class"], row["adv_class"], row["clean_prob"], row["adv_prob"]),
        distance(run, row) if row["status"] == "fooled" else None,
    ]


def _by_interest(runs: Sequence[StoredRun]) -> Iterator[int]:
    """In turn: each run's weakest image, and one from an even spread. So any first part is a fair selection."""

    def weakest_first(run: StoredRun) -> list[int]:
        sizes = [distance(run, row) if row["status"] == "fooled" else math.inf for row in run.rows]
        return sorted(range(len(sizes)), key=sizes.__getitem__)

    orders = [weakest_first(run) for run in runs]
    golden = (math.sqrt(5) - 1) / 2
    spread = [orders[0][rank] for rank in sorted(range(len(orders[0])), key=lambda rank: rank * golden % 1)]
    return iter(dict.fromkeys(itertools.chain.from_iterable(zip(*orders, spread, strict=True))))


def _to_picture(runs: Sequence[StoredRun], images: list[int]) -> list[int]:
    readable = [image for image in images if any(run.rows[image]["status"] != "error" for run in runs)]
    chosen = readable[: PICTURED_ROWS // len(runs)]
    totals = itertools.accumulate(len(runs) * pixel_count(runs[0].rows[image]["input"]) for image in chosen)
    return [image for image, total in zip(chosen, totals, strict=True) if total <= PICTURED_PIXELS] or chosen[:1]

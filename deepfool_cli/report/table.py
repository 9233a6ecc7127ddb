"""The figures in words, one column a run, for both the terminal and the page."""

from collections.abc import Callable, Sequence

from .figures import CAVEAT, LISTED, Figures

NORM_NAMES = {"2": "L2", "inf": "L∞"}
ABSENT = "-"


def number(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.4g}"


def percent(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1%}"


def radius_name(norm: str, radius: float) -> str:
    levels = round(radius * 255, 6)
    return f"{NORM_NAMES[norm]} " + (f"{levels:.0f}/255" if norm == "inf" and levels.is_integer() else f"{radius:g}")


def _attack(run: Figures) -> str:
    parts = [run["method"], NORM_NAMES[run["norm"]]]
    parts += [f"refine {run['refine']}"] * bool(run["refine"]) + [f"target {run['target']}"] * (
        run["target"] is not None
    )
    return ", ".join(parts)


def headline_rows(runs: Sequence[Figures]) -> list[tuple[str, list[str]]]:
    rows: list[tuple[str, list[str]]] = []

    def add(title: str, cell: Callable[[Figures], object]) -> None:
        rows.append((title, [str(cell(run)) for run in runs]))

    def add_centre(title: str, key: str) -> None:
        add(f"{title}, mean / median", lambda run: f"{number(run[key]['mean'])} / {number(run[key]['median'])}")

    add("model", lambda run: run["model"])
    add("attack", _attack)
    add("pixels", lambda run: f"on the 8-bit grid ({run['format']})" if run["on_grid"] else "in floats (npy)")
    add("inputs" if len(runs) == 1 else "shared inputs", lambda run: run["inputs"])
    rows += [(f"  {key.replace('_', ' ')}", [str(run["counts"][key]) for run in runs]) for key in runs[0]["counts"]]
    if any(run["clean_accuracy"] is not None for run in runs):
        add("clean accuracy", lambda run: percent(run["clean_accuracy"]))
    add_centre("L2 in the file", "l2")
    add_centre("L∞ in the file", "linf")
    add_centre("L2 at the model", "l2_model")
    add_centre("L∞ at the model", "linf_model")
    add("ρ_adv", lambda run: number(run["rho_adv"]))
    add_centre("iterations", "iterations")
    add_centre("gradients", "gradients")

    accuracies = [
        {radius_name(run["norm"], at["radius"]): at["accuracy"] for at in run["robust_accuracy"]} for run in runs
    ]
    for name in dict.fromkeys(name for by_name in accuracies for name in by_name):
        rows.append((f"robust accuracy at {name}", [percent(by_name.get(name)) for by_name in accuracies]))
    return rows


def findings(run: Figures) -> dict[str, list[str]]:
    """Short lists under their headings. Empty ones are left out."""
    errors = run["errors"]
    lists = {
        f"Weakest classes, by median {NORM_NAMES[run['norm']]} at the model": [
            f"{item['name']}: {number(item['median_distance'])} ({_images(item['images'])})"
            for item in run["weakest_classes"]
        ],
        "Commonest flips": [
            f"{item['clean_name']} -> {item['adv_name']} ({_images(item['images'])})" for item in run["commonest_flips"]
        ],
        "Errors, counted as not robust": [f"{item['input']}: {item['message']}" for item in errors[:LISTED]]
        + [f"and {len(errors) - LISTED} more"] * (len(errors) > LISTED),
    }
    return {heading: items for heading, items in lists.items() if items}


def _images(count: int) -> str:
    return f"{count} image{'s' * (count != 1)}"


def warnings(runs: Sequence[Figures]) -> list[str]:
    found = [f"{run['folder']}: {run['suspicion']}" for run in runs if run["suspicion"]]
    found += [f"{run['folder']} gives no robust accuracy: {why}" for run in runs for why in run["objections"]]
    return found + [
        f"{run['folder']}: {run['left_out']} rows that the others lack are left out" for run in runs if run["left_out"]
    ]


def terminal_lines(runs: Sequence[Figures]) -> list[str]:
    table = [("run", *(run["folder"] for run in runs)), *((title, *cells) for title, cells in headline_rows(runs))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = warnings(runs) + ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    for run in runs:
        for heading, items in findings(run).items():
            lines += ["", heading + (f" ({run['folder']})" if len(runs) > 1 else ""), *(f"  {item}" for item in items)]
    return [*lines, "", CAVEAT]

"""Networks that are hard to attack, beside the strongest peers."""

import json
import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import peers
from .contest import Contest, Score

NORMS = {"2": "L2", "inf": "L∞"}


class Network(NamedTuple):
    name: str
    contest: Contest
    labels: Tensor
    known: dict[str, dict]  # by norm, its entry in peers.json


def networks(folder: Path, device: str) -> Iterator[Network]:
    """Each card DATA_NAME.toml, with the images in DATA.npz."""
    known = json.loads((folder / "peers.json").read_text()) if (folder / "peers.json").exists() else {}
    for card in sorted(folder.glob("*.toml")):
        arrays = np.load(folder / f"{card.stem.partition('_')[0]}.npz")
        images = torch.from_numpy(arrays["images"])
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()
        contest = Contest(str(card), None, device, images)
        yield Network(card.stem, contest, torch.from_numpy(arrays["labels"]).long(), known.get(card.stem, {}))


def hardened(arguments: Namespace) -> None:
    """Sizes in floats, as multiples of the least that any peer found, in this run or in peers.json."""
    for norm, norm_name in NORMS.items():
        print(f"\n{norm_name}: times the best known distance (images not fooled)")
        results: defaultdict[str, list[tuple[float, int, Score]]] = defaultdict(list)
        for name, contest, _, known in networks(arguments.hardened, arguments.device):
            theirs = _peers(contest, norm)
            recorded = [[distance or math.inf for distance in known[norm]["best"]]] if known else []
            found = [score.norms.nan_to_num(math.inf) for score in theirs.values()]
            best = torch.stack([*found, *map(torch.tensor, recorded)]).amin(0)
            contest.api(norm=norm, format="npy", max_iter=1)  # warm-up, as the peers get
            ours = {"default": contest.api(norm=norm, format="npy")}
            ours["--refine 100"] = contest.api(norm=norm, format="npy", refine=100)
            for attack, score in (theirs | ours).items():
                ratio = float((score.norms / best)[best.isfinite()].log().nanmean().exp())
                results[attack].append((ratio, int(score.norms.isnan().sum()), score))
            saved, floats = contest.api(norm=norm), ours["default"]
            levels = 255 * float((saved.norms - floats.norms).nanmedian())
            cost = f"{saved.size_against(floats):.3f}x" if norm == "2" else f"{levels:+.2f} levels at the median"
            cells = (f"{attack} {rows[-1][0]:.3f} ({rows[-1][1]})" for attack, rows in results.items())
            print(f"  {name:18}", *cells, f"as PNG {cost}", sep="  ", flush=True)

        print(f"{'':20}{'over all':>10}{'worst':>8}{'not fooled':>12}{'gradients':>11}{'seconds':>9}")
        for attack, rows in results.items():
            ratios, failures, scores = zip(*rows, strict=True)
            gradients, seconds = fmean(s.gradients for s in scores), sum(len(s.norms) / s.per_second for s in scores)
            sizes = f"{geometric_mean(ratios):10.3f}{max(ratios):8.3f}"
            print(f"{attack:20}{sizes}{sum(failures):12}{gradients:11.1f}{seconds:9.1f}")


def _peers(contest: Contest, norm: str) -> dict[str, Score]:
    attacks = {
        "Foolbox": peers.deepfool_l2 if norm == "2" else peers.deepfool_linf,
        "FMN": partial(peers.fmn, norm=float(norm), steps=1000),
        "FAB": partial(peers.fab, norm=float(norm)),
    }
    return {name: contest.peer(name, attack, len(contest.crops), float(norm))[0] for name, attack in attacks.items()}

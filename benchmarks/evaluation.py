"""`deepfool evaluate` beside the attacks that robust accuracy is usually measured with."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from . import peers
from .contest import Contest
from .hardened import NORMS, networks

HEADER = f"{'peer, then ours':28}{'standing':>14}{'seconds':>16}{'forward passes':>18}"


def autoattack(arguments: Namespace) -> None:
    print(f"\nAutoAttack, standard\n{HEADER}")
    totals = np.zeros((2, 3))
    for name, contest, labels, known in networks(arguments.hardened, arguments.device):
        for norm, case in known.items():
            peer = partial(peers.autoattack, norm=norm, radius=case["radius"])
            results = contest.bounded_peer(peer, labels, len(labels)), contest.evaluate(norm, case["radius"], labels)
            _show(f"{name} {NORMS[norm]} {case['radius']:.3g}", *results)
            totals += results
    _show("total", *totals)


def apgd(arguments: Namespace) -> None:
    """The photos' folders must name their classes."""
    contest = Contest(arguments.model, arguments.weights, arguments.device, arguments.paths)
    labels = torch.tensor([contest.classifier.classes.find(Path(path).parent.name) for path in arguments.paths])
    print(f"\nAPGD, 100 steps; {contest.classifier.name}, {len(labels)} photos\n{HEADER}")
    for norm, radius in (("2", 0.25), ("inf", 0.5 / 255)):
        theirs = contest.bounded_peer(partial(peers.apgd, norm=norm, radius=radius), labels, max(arguments.peer_batch))
        _show(f"{NORMS[norm]} {radius:.3g}", theirs, contest.evaluate(norm, radius, labels))


def _show(case: str, theirs: tuple[float, ...], ours: tuple[float, ...]) -> None:
    standing, seconds, passes = zip(theirs, ours, strict=True)
    cells = "{:7.0f}{:7.0f}{:9.1f}{:7.1f}{:10.0f}{:8.1f}".format(*standing, *seconds, *passes)
    print(f"{case:28}{cells}   {seconds[0] / seconds[1]:.1f}x speed", flush=True)

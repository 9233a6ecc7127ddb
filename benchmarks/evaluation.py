"""`deepfool evaluate` beside published answers, and beside the attacks that robust accuracy is measured with."""

import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from deepfool_cli import evaluation
from deepfool_cli.data.find import Finder
from deepfool_cli.models.card import model_options
from deepfool_cli.report.figures import Figures
from deepfool_cli.run.job import Job
from deepfool_cli.settings import FOLDERS, Radius, Request, Settings

from . import peers
from .contest import Contest
from .hardened import NORMS, networks
from .tally import model_passes

# For each card: its L∞ radius, and the lowest robust accuracy that has been published for it.
PUBLISHED = {"exact_02": (0.2, "63.67, exact"), "exact_04": (0.4, "16.83, exact"), "trades": (0.3, "92.46, best known")}
TIMED_DIGITS = 100  # AutoAttack would need hours for them all
PEERS = {"AutoAttack": peers.autoattack, "minimum-margin": peers.minimum_margin}


class Measured(NamedTuple):
    robust: int
    seconds: float
    forward_passes: float  # an image
    gradients: float = np.nan

    def __str__(self) -> str:
        return f"{self.robust:8.0f} robust{self.seconds:8.1f} s{self.forward_passes:8.1f} forward passes"


def published(arguments: Namespace) -> None:
    digits = arguments.mnist / "mnist_test.npz"
    arrays = np.load(digits)
    print(f"\nAll {len(arrays['labels'])} digits, with --refine {arguments.refine}")
    for name, (radius, known) in PUBLISHED.items():
        card = model_options(str(arguments.published / f"{name}.toml"))
        found = _ours(Request(_settings("inf", radius, arguments.refine), card), arguments.device, [str(digits)])
        share = f"{100 * found.robust / len(arrays['labels']):.2f}"
        print(f"  {name:10}L∞ {radius}  {share} ({known}){found.gradients:7.1f} gradients{found}", flush=True)


def beside_published(arguments: Namespace) -> None:
    arrays = np.load(arguments.mnist / "mnist_test.npz")
    images, labels = torch.from_numpy(arrays["images"][:TIMED_DIGITS, None]), arrays["labels"][:TIMED_DIGITS]
    print(f"\nThe first {TIMED_DIGITS} digits")
    for name, (radius, _) in PUBLISHED.items():
        contest = Contest(str(arguments.published / f"{name}.toml"), None, arguments.device, images)
        _show(f"{name} L∞ {radius}", _contest(contest, torch.from_numpy(labels).long(), "inf", radius))


def autoattack(arguments: Namespace) -> None:
    print("\nThe hardened networks")
    cases = []
    for name, contest, labels, known in networks(arguments.hardened, arguments.device):
        for norm, case in known.items():
            cases.append(_contest(contest, labels, norm, case["radius"]))
            _show(f"{name} {NORMS[norm]} {case['radius']:.3g}", cases[-1])
    totals = {attack: np.sum([case[attack] for case in cases], 0) / (1, 1, len(cases), 1) for attack in cases[0]}
    _show("all", {attack: Measured(*total) for attack, total in totals.items()})


def apgd(arguments: Namespace) -> None:
    """The photos' folders must name their classes."""
    contest = Contest(arguments.model, arguments.weights, arguments.device, arguments.paths)
    labels = torch.tensor([contest.classifier.classes.find(Path(path).parent.name) for path in arguments.paths])
    print(f"\n{contest.classifier.name}, {len(labels)} photos")
    for norm, radius in (("2", 0.25), ("inf", 0.5 / 255)):
        theirs = contest.bounded_peer(partial(peers.apgd, norm=norm, radius=radius), labels, max(arguments.peer_batch))
        request = Request(_settings(norm, radius), model_options(arguments.model, arguments.weights), FOLDERS)
        found = {"APGD, 100 steps": Measured(*theirs), "evaluate": _ours(request, arguments.device, arguments.paths)}
        _show(f"{NORMS[norm]} {radius:.3g}", found)


def _contest(contest: Contest, labels: torch.Tensor, norm: str, radius: float) -> dict[str, Measured]:
    found = {
        name: Measured(*contest.bounded_peer(partial(peer, norm=norm, radius=radius), labels, len(labels)))
        for name, peer in PEERS.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/images.npz", images=contest.crops.numpy(), labels=labels.numpy())
        request = Request(_settings(norm, radius), model_options(contest.model))
        return found | {"evaluate": _ours(request, contest.device, [path])}


def _settings(norm: str, radius: float, refine: int = 0) -> Settings:
    (settings,) = evaluation.plan([Radius(norm, radius)], refine).values()
    return settings


def _ours(request: Request, device: str, paths: list[str]) -> Measured:
    """As the command runs it. The time includes loading, checking and tuning the model, and reading the files."""
    with model_passes() as (passes, _):
        started = time.perf_counter()
        run = evaluation.of_files(Job(request, device=device), list(Finder().named(paths)), None)
        seconds = time.perf_counter() - started
    (at,) = Figures(run, run.settings.radii).robust_accuracy
    assert not at.reason, at.reason
    gradients = sum(row.gradients for row in run.rows)
    return Measured(at.robust, seconds, passes.total / len(run.rows), gradients / len(run.rows))


def _show(case: str, found: dict[str, Measured]) -> None:
    print(f"  {case}")
    for attack, measured in found.items():
        print(f"    {attack:16}{measured}{measured.seconds / found['evaluate'].seconds:7.1f}x our time", flush=True)

"""Speed and size beside the peers."""

import random
from argparse import Namespace
from typing import Any

import numpy as np
import torch

import deepfool_cli
from deepfool_cli.machine import cores

from . import peers
from .contest import HEADER, Contest, Score
from .tally import model_passes


def _photos(arguments: Namespace) -> Contest:
    contest = Contest(arguments.model, arguments.weights, arguments.device, arguments.paths)
    print(f"\n{contest.classifier.name}, {len(arguments.paths)} photos\n{HEADER}")
    return contest


def _shown(score: Score, **against: Score) -> Score:
    notes = []
    if peer := against.get("speed"):
        notes.append(f"{score.per_second / peer.per_second:.1f}x speed")
    if peer := against.get("size"):
        notes.append(f"{score.size_against(peer):.3f}x size")
    if peer := against.get("match"):
        notes.append(f"{score.share_within_one_percent_of(peer):.1%} within 1%")
    print(score, ", ".join(notes), sep="   ", flush=True)
    return score


def foolbox(arguments: Namespace) -> None:
    contest = _photos(arguments)
    batch_size = contest.best_batch_size(peers.deepfool_l2, arguments.peer_batch)
    peer, adversarials = contest.peer("Foolbox", peers.deepfool_l2, batch_size)
    _shown(peer)
    rescaled = _shown(contest.rescaled(peer, adversarials))
    _shown(contest.command(size="model"), speed=peer, size=rescaled)
    _shown(contest.api(), speed=peer, size=rescaled)
    _shown(contest.command(), speed=peer)
    _shown(contest.command(method="paper", format="npy"), speed=peer, match=peer)


def refine(arguments: Namespace) -> None:
    contest = _photos(arguments)
    ddn = _shown(contest.peer("DDN, 8-bit, 100 steps", peers.ddn_8bit, max(arguments.peer_batch))[0])
    for steps in (20, 100):
        _shown(contest.command(size="model", refine=steps), speed=ddn, size=ddn)


def floats(arguments: Namespace) -> None:
    contest = _photos(arguments)
    ours = _shown(contest.command(format="npy", refine=20))
    for name, peer in (("DDN, float", peers.ddn_float), ("FMN", peers.fmn), ("SuperDeepFool", peers.sdf)):
        score, _ = contest.peer(f"{name}, 100 steps", peer, max(arguments.peer_batch))
        print(score, f"ours is {ours.size_against(score):.3f}x size", sep="   ", flush=True)


def linf(arguments: Namespace) -> None:
    contest = _photos(arguments)
    peer = _shown(contest.peer("Foolbox L∞", peers.deepfool_linf, min(arguments.peer_batch), order=np.inf)[0])
    _shown(contest.command(norm="inf", format="npy", method="paper"), speed=peer, match=peer)
    _shown(contest.command(norm="inf", format="npy", method="paper", refine=20), size=peer)
    _shown(contest.command(norm="inf", format="npy"), speed=peer, size=peer)
    _shown(contest.command(norm="inf", size="model"), speed=peer)


def options(arguments: Namespace) -> None:
    """The options that have no peer: JPEG, FGSM and random targets."""
    contest = _photos(arguments)
    for quality in (75, 90):
        for size in ("model", "original"):
            _shown(contest.command(format="jpeg", quality=quality, size=size))
    _shown(contest.command(method="fgsm", size="model"))

    rng, reached, gradients = random.Random(0), 0, 0
    for crop, clean in zip(contest.crops, contest.classes.tolist(), strict=True):
        target = rng.choice([index for index in range(len(contest.classifier.class_names)) if index != clean])
        result = deepfool_cli.attack(contest.classifier, crop[None], target=target, device=arguments.device)
        reached += int(contest.answers(result.images[0][None] / 255)) == target
        gradients += int(result.gradients)
    print(f"random targets: {reached} of {len(contest.crops)} reached, {gradients / len(contest.crops):.1f} gradients")


def mnist(arguments: Namespace) -> None:
    digits = np.load(arguments.mnist / "mnist_test.npz")
    images, labels = torch.from_numpy(digits["images"])[:, None], torch.from_numpy(digits["labels"])
    contest = Contest(
        "models/lenet.toml", str(arguments.mnist / "lenet.safetensors"), arguments.device, images[: arguments.count]
    )
    print(f"\nLeNet, {len(contest.crops)} digits\n{HEADER}")
    batch_size = contest.best_batch_size(peers.deepfool_l2, (25, 100, 500))
    peer = _shown(contest.peer("Foolbox", peers.deepfool_l2, batch_size)[0])
    _shown(contest.api(), speed=peer, size=peer)
    fours = deepfool_cli.attack(contest.classifier, images[labels == 4], target=3, device=arguments.device)
    assert isinstance(fours.images, torch.Tensor)
    print(f"4s that became 3s: {int((contest.answers(fours.images / 255) == 3).sum())} of {len(fours.images)}")


def rho(arguments: Namespace) -> None:
    """The paper's robustness figure on the first 2,000 digits, with both denominators."""
    images = torch.from_numpy(np.load(arguments.mnist / "mnist_test.npz")["images"][:2000])[:, None] / 255
    lenet = deepfool_cli.load_model("models/lenet.toml", weights=arguments.mnist / "lenet.safetensors")
    centred = (images - lenet.module.get_buffer("module.mean") / 255).flatten(1)
    print(f"\n{'':24}{'mean norm':>10}{'rho':>8}{'rho, centred':>14}")
    norms: tuple[Any, ...] = (2, "inf")
    for norm in norms:
        for method, steps in (("paper", 0), ("fast", 0), ("fast", 20), ("fgsm", 0)):
            result = deepfool_cli.attack(lenet, images, method=method, refine=steps, norm=norm, format="npy")
            sizes = result.l2 if norm == 2 else result.linf
            figures = (sizes, result.rho, sizes / centred.norm(float(norm), dim=1))
            name = f"L{norm} {method}" + f" --refine {steps}" * bool(steps)
            print("{:24}{:10.4f}{:8.3f}{:14.3f}".format(name, *(column.nanmean() for column in figures)), flush=True)


def share(arguments: Namespace) -> None:
    """How much of the workers' time goes to the model's own forward and backward passes."""
    contest = _photos(arguments)
    for size in ("model", "original"):
        with model_passes() as (passes, spent):
            score = contest.command(size=size, verified=False)
        in_model = spent.total * score.per_second / len(contest.crops) / cores()
        print(score, f"{passes.total / len(contest.crops):.1f} forward passes, {in_model:.0%} in the model", sep="   ")

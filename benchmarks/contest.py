"""Timing one attack on one set of crops, and judging what it made with the plain float32 model."""

import copy
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import deepfool_cli
from deepfool_cli.data.decode import file_bytes, read
from deepfool_cli.data.find import Finder
from deepfool_cli.models.card import model_options
from deepfool_cli.results.rows import Row
from deepfool_cli.results.stored_run import StoredRun
from deepfool_cli.run.job import Job
from deepfool_cli.run.verify import Verifier
from deepfool_cli.settings import Request, Service, Settings

from . import peers


@dataclass(frozen=True)
class Score:
    name: str
    per_second: float
    gradients: float
    norms: Tensor  # of what the model sees; NaN where the attack failed
    holds: float | None  # the share that fools the model once saved as 8-bit pixels

    def size(self) -> float:
        return float(self.norms.log().nanmean().exp())

    def size_against(self, other: Score) -> float:
        return float((self.norms / other.norms).log().nanmean().exp())

    def share_within_one_percent_of(self, other: Score) -> float:
        return float(((self.norms / other.norms - 1).abs() <= 0.01).float().mean())

    def __str__(self) -> str:
        holds = "-" if self.holds is None else f"{self.holds:.0%}"
        return f"{self.name:52}{self.per_second:10.3g}{self.gradients:11.1f}{self.size():10.4g}{holds:>15}"


HEADER = f"{'':52}{'images/s':>10}{'gradients':>11}{'size':>10}{'holds on disk':>15}"


class Contest:
    def __init__(self, model: str, weights: str | None, device: str, images: Sequence[str] | Tensor) -> None:
        self.model, self.weights, self.device = model, weights, device
        self.classifier = deepfool_cli.load_model(model, weights=weights)
        self.paths = [] if isinstance(images, Tensor) else list(images)
        view, channels = self.classifier.preprocessing.view, self.classifier.preprocessing.channels
        if not isinstance(images, Tensor):
            images = torch.from_numpy(np.stack([view(read(file_bytes(path), channels).pixels) for path in self.paths]))
            images = images.permute(0, 3, 1, 2).contiguous()
            images = images.round().byte() if images.is_floating_point() else images
        self.crops = images
        self.plain: nn.Module = copy.deepcopy(self.classifier.module).to(device).eval().requires_grad_(False)
        self.classes = self.answers(images / 255)

    @torch.no_grad()
    def answers(self, images: Tensor) -> Tensor:
        return torch.cat([self.classifier.module(part).argmax(1) for part in images.cpu().split(8)])

    def best_batch_size(self, peer: peers.Peer, choices: Sequence[int]) -> int:
        trial = slice(max(choices))
        speeds = {size: self._run(peer, size, trial)[1] for size in choices} if len(choices) > 1 else {choices[0]: 0}
        return min(speeds, key=speeds.__getitem__)

    def peer(self, name: str, peer: peers.Peer, batch_size: int, order: float = 2) -> tuple[Score, Tensor]:
        adversarials, seconds, gradients = self._run(peer, batch_size, slice(None))
        return self._score(f"{name}, batch {batch_size}", adversarials, seconds, gradients, order), adversarials

    def rescaled(self, score: Score, adversarials: Tensor) -> Score:
        started = time.perf_counter()
        parts = zip(*(t.to(self.device).split(8) for t in (self.crops / 255, self.classes, adversarials)), strict=True)
        enlarged = torch.cat([peers.rescaled(self.plain, *part).cpu() for part in parts])
        seconds = time.perf_counter() - started + len(enlarged) / score.per_second
        return self._score("Foolbox, rescaled until it holds", enlarged, seconds, score.gradients, 2)

    def api(self, **options: Any) -> Score:
        """Crops in memory. The time includes tuning the model."""
        started = time.perf_counter()
        result = deepfool_cli.attack(self.classifier, self.crops, device=self.device, **options)
        seconds = time.perf_counter() - started
        assert isinstance(result.images, Tensor)
        images = result.images if result.images.is_floating_point() else result.images / 255
        order = float(options.get("norm", 2))
        return self._score(f"API {_flags(options)}", images, seconds, float(result.gradients.float().mean()), order)

    def command(self, verified: bool = True, **options: Any) -> Score:
        """Files to files, as `deepfool attack` runs it. The time leaves out only start-up."""
        settings = Settings.from_options(**options)
        job = Job(Request(settings, model_options(self.model, self.weights)), device=self.device)
        with tempfile.TemporaryDirectory() as folder:
            job.run(Finder().named(self.paths), folder)
            run = StoredRun.read(folder)
            held = verified and sum(_holds(Verifier(run, self.classifier, True), row) for row in run.rows)
        norms = [(row.l2_model if settings.norm == "2" else row.linf_model) or np.nan for row in run.rows]
        gradients = float(np.mean([row.gradients or 0 for row in run.rows]))
        count = len(run.rows)
        holds = held / count if settings.on_grid and verified else None
        return Score(f"deepfool {_flags(options)}", count / job.summary.seconds, gradients, torch.tensor(norms), holds)

    def bounded_peer(self, peer: peers.Peer, labels: Tensor, batch_size: int) -> tuple[int, float, float]:
        """How many images a peer leaves robust, the seconds, and the forward passes an image. It gets only the images
        that the model has right."""
        right, passes = self.classes == labels, []
        images, labels = (self.crops[right] / 255).to(self.device), labels[right].to(self.device)
        with self.plain.register_forward_hook(lambda module, inputs, logits: passes.append(len(logits))):
            started = time.perf_counter()
            parts = zip(images.split(batch_size), labels.split(batch_size), strict=True)
            adversarials = torch.cat([peer(self.plain, *part).detach().cpu() for part in parts])
            seconds = time.perf_counter() - started
        return int((self.answers(adversarials) == labels.cpu()).sum()), seconds, sum(passes) / len(right)

    def _run(self, peer: peers.Peer, batch_size: int, chosen: slice) -> tuple[Tensor, float, float]:
        images, classes = (self.crops[chosen] / 255).to(self.device), self.classes[chosen].to(self.device)
        backward_rows: list[int] = []

        def count(module: nn.Module, inputs: object, logits: Tensor) -> None:
            if logits.requires_grad:
                logits.register_hook(lambda gradient: backward_rows.append(len(gradient)))

        self.plain(images[:batch_size].clone().requires_grad_()).sum().backward()  # warm-up
        with self.plain.register_forward_hook(count):
            started = time.perf_counter()
            parts = zip(images.split(batch_size), classes.split(batch_size), strict=True)
            adversarials = torch.cat([peer(self.plain, *part).detach().cpu() for part in parts])
            return adversarials, time.perf_counter() - started, sum(backward_rows) / len(images)

    def _score(self, name: str, adversarials: Tensor, seconds: float, gradients: float, order: float) -> Score:
        norms = (adversarials - self.crops / 255).flatten(1).norm(order, dim=1)
        holds = float((self.answers(peers.rounded(adversarials)) != self.classes).float().mean())
        fooled = self.answers(adversarials) != self.classes
        return Score(name, len(norms) / seconds, gradients, norms.where(fooled, torch.nan), holds)


def _holds(verifier: Verifier, row: Row) -> bool:
    return row.status == "fooled" and not verifier.finding(row, Service()).fault


def _flags(options: dict[str, Any]) -> str:
    return " ".join(f"--{name} {value}" for name, value in options.items()) or "(defaults)"

"""How busy a fast GPU would be kept, from a stand-in model that only sleeps."""

import threading
import time
from argparse import Namespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from deepfool_cli.engine.lanes import GPU_LANES, Lanes
from deepfool_cli.network.passes import Network, Pass

from .contest import Contest

BATCH_SIZE = 16
SECONDS_A_PASS = (0.0003, 0.003, 0.03)  # for one image; an H100 takes the first for ResNet-50 in float32


def busy(arguments: Namespace) -> None:
    """Unlike on a GPU, the steps' own arithmetic is left on the CPU here, so this is a lower bound."""
    contest, card = Contest("resnet18", None, "cpu", arguments.paths), threading.Lock()
    weight = torch.randn(10, 3 * 56 * 56, generator=torch.Generator().manual_seed(0)) / 255
    print()
    for seconds in SECONDS_A_PASS:
        slept: list[float] = []

        def sleep(images: int, seconds: float = seconds, slept: list[float] = slept) -> None:
            with card:
                time.sleep(images * seconds)
                slept.append(images * seconds)

        def run(network: Network, levels: Tensor, sleep: Any = sleep) -> Pass:
            def gradient(seed: Tensor, widths: Tensor | None) -> Tensor:
                sleep(len(levels))
                w = torch.zeros_like(levels)
                w[:, :, ::4, ::4] = (seed[:, :10] @ weight).view(-1, 3, 56, 56)
                return w

            sleep(len(levels))
            logits = (levels[:, :, ::4, ::4].flatten(1) - 128) @ weight.T
            return Pass(levels, torch.nn.functional.pad(logits, (0, 990), value=-100), [], gradient)

        with patch.object(Network, "run", run), patch.object(Lanes, "fit", lambda *_: Lanes(GPU_LANES, BATCH_SIZE, 1)):
            shares = []
            for size in ("model", "original"):
                slept.clear()
                score = contest.command(size=size, verified=False)
                shares.append(f"{sum(slept) * score.per_second / len(arguments.paths):.0%} with --size {size}")
        print(f"{1000 * seconds:g} ms a pass: busy", ", ".join(shares), flush=True)

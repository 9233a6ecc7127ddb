"""Draws the pictures in the README and in method.md: make figures"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import deepfool_cli

DOCS = Path(__file__).parent


def before_and_after(photo: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = ("-o", f"{folder}/cat.png", "--target", "tiger", "--figure", DOCS / "example.jpg")
        subprocess.run([sys.executable, "-m", "deepfool_cli", "attack", photo, *options], check=True)


class TwoPixels(torch.nn.Module):
    """Three classes on a plane. At the start, class 2 is the runner-up, but class 1's boundary is nearer."""

    def __init__(self) -> None:
        super().__init__()
        self.visited: list[list[float]] = []

    def __deepcopy__(self, memo: object) -> None:
        raise TypeError("a tuned copy would keep its visits to itself")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        self.visited.append(image.flatten()[:2].tolist())
        a, b = image.flatten(1).T
        return torch.stack([0 * a, 1 - 14 * (a - 0.55) ** 2 - 7 * (b - 0.95) ** 2, a - 0.9], 1)


def steps() -> None:
    model, start = TwoPixels(), torch.tensor([0.25, 0.3]).view(1, 1, 1, 2)
    result = deepfool_cli.attack(model, start, method="paper", format="npy", batch_size=1)
    path = np.array(model.visited[-int(result.iterations) - 1 :])
    a, b = torch.meshgrid(*[torch.linspace(0, 1, 600)] * 2, indexing="xy")
    classes = model(torch.stack([a, b], 2).view(-1, 2)).argmax(1).view_as(a)

    figure = Figure((10, 4.2), layout="constrained")
    plane, grid = figure.subplots(1, 2, width_ratios=(1, 1.3))
    plane.contourf(a, b, classes, [-0.5, 0.5, 1.5, 2.5], colors=["#f4f6f8", "#bcdcf0", "#f6d3bb"])
    plane.plot(*path.T, "o-", color="#1c2128", markersize=4)
    labels = {"x": (0.2, 0.27), "class 0": (0.45, 0.1), "class 1:\nnearest": (0.47, 0.8)}
    for text, place in labels.items():
        plane.text(*place, text)
    plane.text(0.93, 0.25, "class 2: runner-up", rotation=90)
    plane.set(title="Steps to the nearest boundary", xlabel="pixel 1", ylabel="pixel 2", aspect="equal")

    weights = torch.randn(40, generator=torch.Generator().manual_seed(0)).abs().square().sort(descending=True).values
    layer = torch.nn.Linear(40, 1)
    layer.weight.data[0], layer.bias.data[0] = weights, -(128 * weights.sum() + 0.75 * weights[:5].sum()) / 255
    linear, grey = torch.nn.Sequential(torch.nn.Flatten(), layer), torch.full((1, 1, 1, 40), 128 / 255)
    floats, levels = (deepfool_cli.attack(linear, grey, format=form).images[0] - grey for form in ("npy", "png"))
    grid.bar(range(40), 255 * levels.flatten(), color="#bcdcf0", label="on the grid")
    grid.plot(255 * floats.flatten(), ".", color="#1c2128", label="in floats")
    grid.axhline(0.5, color="#d55e00", linewidth=1, label="rounding erases what is below")
    grid.set(title="One step, value by value", xlabel="values, by gradient", ylabel="change, grey levels")
    grid.legend(frameon=False)
    figure.savefig(DOCS / "method.png", dpi=100)


before_and_after(sys.argv[1])
steps()

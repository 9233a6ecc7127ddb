"""The DeepFool paper's fine-tuning experiment: five more epochs on DeepFool's examples make LeNet more robust.

python examples/fine_tune_mnist.py digits.npz    # `images`, N x 28 x 28 uint8, and `labels`
"""

import sys

import numpy as np
import torch
from torch import nn

import deepfool_cli

torch.manual_seed(0)
digits = np.load(sys.argv[1])
images, labels = torch.from_numpy(digits["images"])[:, None] / 255, torch.from_numpy(digits["labels"]).long()
held_out = len(images) // 10
model = nn.Sequential(
    *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
)


def train(epochs: int, learning_rate: float, adversarial: bool) -> None:
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    for _ in range(epochs):
        for rows in (held_out + torch.randperm(len(images) - held_out)).split(100):
            x, y = images[rows], labels[rows]
            if adversarial:  # an image that the model gets wrong comes back unchanged
                x = deepfool_cli.attack(
                    model, x, labels=y, method="paper", candidates=3, max_iter=10, format="npy"
                ).images
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


def measure(when: str) -> None:
    result = deepfool_cli.attack(model, images[:held_out], format="npy")
    accuracy = (result.clean_class == labels[:held_out]).float().mean()
    print(f"{when}: accuracy {accuracy:.1%}, rho_adv {result.rho.nanmean():.3f}")


train(10, 0.02, adversarial=False)
measure("before")
train(5, 0.01, adversarial=True)
measure("after")

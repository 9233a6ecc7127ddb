"""The MNIST LeNet published with the DeepFool paper, as an example of a model in your own code."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, 28, 28))
        self.conv1 = nn.Conv2d(1, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.conv3 = nn.Conv2d(50, 500, 4)
        self.conv4 = nn.Conv2d(500, 10, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = max_pool2d(self.conv1(255 * x - self.mean), 2)
        x = max_pool2d(self.conv2(x), 2)
        return self.conv4(relu(self.conv3(x))).flatten(1)

import torch


def net():
    layer = torch.nn.Linear(192, 3, bias=False)
    layer.weight.data = torch.arange(576.0).square().remainder(17).view(3, 192) / 8 - 1
    return torch.nn.Sequential(torch.nn.Flatten(), layer)

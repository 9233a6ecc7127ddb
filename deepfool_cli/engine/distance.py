"""The size by which a result is reported and compared with a radius."""

import torch
from torch import Tensor

from .batch import Clean, Point
from .norms import Norm


def distance(clean: Clean, point: Point, norm: Norm) -> Tensor:
    """With pixels in [0, 1], on whichever of the file and the model's input has fewer pixels."""
    at_model = norm.of((point.seen - clean.x).double())
    enlargement = at_model.new_tensor([source.enlargement for source in clean.sources])
    # Where only the enlarged crop was perturbed, take the same change a pixel.
    per_pixel = at_model / enlargement ** (1 / norm.order)
    return torch.where(clean.resized & (enlargement > 1), norm.size(point, on_grid=False), per_pixel) / 255

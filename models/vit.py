"""A model from another library, as an example of a function that loads its own weights."""

from torch import nn
from transformers import ViTForImageClassification


def vit_base() -> nn.Module:
    return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

"""Random patterns that are the same in every run and every batch, and leave torch's random state alone."""

from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=16)
def uniform(shape: torch.Size, device: torch.device, seed: int = 0) -> Tensor:
    """From −1 to 1."""
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32)
    return (2 * noise - 1).to(device)

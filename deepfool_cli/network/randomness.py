"""Refusing a model that answers at random. No single pass can say whether an image fools it."""

import pickle
import random

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import UsageError
from .precision import agree

REPEATS_AFTER_A_DRAW = 300  # a draw alone proves nothing, since some layers make one that they use only in training
REPEATED_VALUES, REPEATS = 1 << 17, range(2, 25)  # a generator of the model's own cannot be watched


@torch.no_grad()
def refuse_randomness(module: nn.Module, image: Tensor) -> Tensor:
    """Returns the logits, if they are the same each time."""
    before, logits = _generator_states(image.device), module(image)
    repeats = min(max(REPEATED_VALUES // image.numel(), REPEATS[0]), REPEATS[-1])
    if _generator_states(image.device) != before:
        repeats = REPEATS_AFTER_A_DRAW
    if not all(agree(module(image), logits) for _ in range(repeats)):
        raise UsageError("the model answers the same image differently each time; turn its dropout or noise off")
    return logits


def _generator_states(device: torch.device) -> bytes:
    of_torch = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in of_torch]))

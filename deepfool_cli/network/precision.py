"""How finely a model's float32 logits can be told apart."""

import torch
from torch import Tensor

MAX_LOGIT_ERROR = 1e-4  # of the logits' scale
LAST_PLACES = 2 * torch.finfo(torch.float32).eps
MOST_SCALE_OVER_RANGE = 16  # logits that are larger than this have a constant added


def competing(logits: Tensor) -> Tensor:
    """The size of each image's two highest logits. A class that is masked to -1e9 has no say."""
    return logits.topk(2).values.abs().amax(1).nan_to_num(0, 0)


def scale(logits: Tensor) -> Tensor:
    """The size of the sums behind each image's logits, whose rounding moves them."""
    return competing(logits).minimum(MOST_SCALE_OVER_RANGE * (logits.amax(1) - logits.amin(1)).nan_to_num())


def error(logits: Tensor, expected: Tensor) -> float:
    """The largest difference beyond float32's last places, as a share of the scale."""
    if logits.shape != expected.shape or not torch.equal(logits.isfinite(), expected.isfinite()):
        return torch.inf
    beyond = ((logits - expected).abs() - LAST_PLACES * expected.abs()).nan_to_num(0).clamp_min(0)
    return float((beyond.amax(1) / scale(expected)).nan_to_num(0).max())


def agree(logits: Tensor, expected: Tensor) -> bool:
    return error(logits, expected) <= MAX_LOGIT_ERROR

"""What logits must show for an image to count as fooled, and the loss that leads there."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..settings import Settings
from .batch import Batch
from .records import pick

SURE = 8  # logits of lead, which is a confidence of 99% unless thirty other classes are level
BUDGET_GRADIENTS = 39  # after these, an image that is fooled within its budget is done; a step may take one more


def lead_of(batch: Batch, logits: Tensor, settings: Settings) -> Tensor:
    """How far past the boundary, and any margin, the logits are."""
    own = batch.clean.top_class
    if settings.target is None and not settings.margin:
        return without(logits, own).amax(1) - pick(logits, own)
    new = without(logits, own).argmax(1) if settings.target is None else batch.rivals.classes[:, 0]
    return pick(logits, new) - without(logits, new).amax(1) - settings.margin


def loss_weights(batch: Batch, logits: Tensor, settings: Settings) -> Tensor:
    """The cross-entropy's gradient in the logits, divided by 1 − p so that it cannot underflow."""

    def towards(classes: Tensor) -> Tensor:
        return one_hot(classes, logits.shape[1]) - without(logits, classes).softmax(1)

    if settings.target is not None:
        return towards(batch.rivals.classes[:, 0])
    own, winner = batch.clean.top_class, logits.argmax(1)
    needs_a_margin = (winner != own) & (settings.margin > 0)
    return torch.where(needs_a_margin[:, None], towards(winner), -towards(own))


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)

"""The tuned copy of a model, and the check that it still is that model."""

import copy
import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import reason
from ..machine import memory
from ..models.logits import Logits
from .folding import fold_batch_norms, is_plain, replace_layers
from .layers import Convolution, Linear, PackedConvolution, has_onednn
from .precision import agree, error

log = logging.getLogger(__name__)

MIN_GRADIENT_COSINE = 0.98
PACKING_MEMORY_SHARE = 1 / 20  # packing keeps up to five more copies of the weights, so large models go without


class Plan(NamedTuple):
    folded: bool
    convolution: type[Convolution] | None  # None keeps torch's own layers
    gradient_dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        layout = {Convolution: "channels-last", PackedConvolution: "packed", None: "plain layers"}[self.convolution]
        parts = ["folded" if self.folded else "not folded", layout]
        return f"{', '.join(parts)}, {str(self.gradient_dtype).removeprefix('torch.')} gradients"


@dataclass(frozen=True)
class Tuning:
    module: Logits
    logit_error: float = 0.0  # against the original: see `precision.error`
    plan: Plan | None = None  # None for the original itself


class Answer(NamedTuple):
    logits: Tensor
    gradient: Tensor  # of the gap between the first and the last class

    def matches(self, expected: "Answer") -> bool:
        """A model can be flat at the test image, and then its copy must be too."""
        ours, theirs = self.gradient.flatten().double(), expected.gradient.flatten().double()
        aligned = ours @ theirs >= MIN_GRADIENT_COSINE * ours.norm() * theirs.norm()
        return agree(self.logits, expected.logits) and bool(aligned and ours.any() == theirs.any())


def tune(original: Logits, image: Tensor, half: bool) -> Tuning:
    """The fastest copy that agrees with `original` on `image`, or else `original` itself."""
    expected = _answer(original, image)
    for plan in _plans(original, half):
        try:
            module = _tuned_copy(original, plan, image)
            answer = _answer(module, image)
            if answer.matches(expected):
                return Tuning(module, error(answer.logits, expected.logits), plan)
            log.debug("not %s: it disagrees", plan)
        except Exception as failure:  # copying runs the user's code, which can raise anything
            log.debug("not %s: %s", plan, reason(failure))
    return Tuning(original)


def light_copy(module: Logits) -> Logits:
    """Layers of its own, around the same weights. Nothing here writes to those."""
    shared: dict[int, object] = {id(w): nn.Parameter(w.detach(), requires_grad=False) for w in module.parameters()}
    shared |= {id(layer): layer for layer in module.modules() if isinstance(layer, Convolution | Linear)}
    return copy.deepcopy(module, shared)


def _plans(original: Logits, half: bool) -> list[Plan]:
    """Fastest first."""
    convolution: type[Convolution] | None = Convolution
    if original.mean.is_cpu and not has_onednn():
        convolution = None  # without oneDNN, channels-last is the slower layout
    elif original.mean.is_cpu and sum(w.nbytes for w in original.parameters()) < PACKING_MEMORY_SHARE * memory():
        convolution = PackedConvolution
    dtypes = [torch.bfloat16, torch.float32] if half and convolution else [torch.float32]
    best = [Plan(True, convolution, dtype) for dtype in dtypes]
    return list(dict.fromkeys([*best, Plan(False, convolution, dtypes[0]), Plan(True, None), Plan(False, None)]))


def _answer(module: nn.Module, image: Tensor) -> Answer:
    image = image.clone().requires_grad_()
    with torch.enable_grad():
        logits = module(image)
        gap = logits[0, 0] - logits[0, -1] + 0 * image.sum()  # a model may ignore its input
    return Answer(logits.detach(), torch.autograd.grad(gap, image)[0])


def _tuned_copy(original: Logits, plan: Plan, image: Tensor) -> Logits:
    tuned = light_copy(original)
    if plan.folded:
        fold_batch_norms(tuned, image)
    new: dict[nn.Module, nn.Module] = {}
    for layer in tuned.modules() if plan.convolution else ():
        if isinstance(layer, nn.Conv2d) and is_plain(layer, nn.Conv2d) and plan.convolution:
            if layer.padding_mode == "zeros" and isinstance(layer.padding, tuple):
                new[layer] = plan.convolution(layer, plan.gradient_dtype)
        elif isinstance(layer, nn.Linear) and is_plain(layer, nn.Linear):
            new[layer] = Linear(layer, plan.gradient_dtype)
        elif plan.folded and getattr(layer, "inplace", False):
            layer.inplace = False  # type: ignore[assignment]  # smoothing needs the input, and would copy it
    replace_layers(tuned, new)
    return tuned

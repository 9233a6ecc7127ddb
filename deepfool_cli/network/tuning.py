"""The tuned copy of a model, and the check that it still is that model."""

import copy
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import reason
from ..machine import memory
from ..models.logits import Logits
from .folding import fold_batch_norms, is_plain, replace_layers
from .layers import Convolution, Linear, PackedConvolution
from .precision import agree, error

log = logging.getLogger(__name__)

MIN_GRADIENT_COSINE = 0.98
PACKING_MEMORY_SHARE = 1 / 20  # packing keeps up to five more copies of the weights, so large models go without


class Tuning(NamedTuple):
    module: Logits
    logit_error: float = 0.0  # against the original: see `precision.error`
    description: str = "untuned"


class Answer(NamedTuple):
    logits: Tensor
    gradient: Tensor  # of the gap between the first and the last class

    def matches(self, expected: Answer) -> bool:
        """A model can be flat at the test image, and then its copy must be too."""
        ours, theirs = self.gradient.flatten().double(), expected.gradient.flatten().double()
        aligned = ours @ theirs >= MIN_GRADIENT_COSINE * ours.norm() * theirs.norm()
        return agree(self.logits, expected.logits) and bool(aligned and ours.any() == theirs.any())


def tune(original: Logits, image: Tensor, half: bool) -> Tuning:
    """The fastest copy that agrees with `original` on `image`, or else `original` itself."""
    expected = _answer(original, image)
    for gradient_dtype in [torch.bfloat16] * half + [torch.float32, None]:
        description = f"tuned, with {gradient_dtype} gradients".replace("torch.", "") if gradient_dtype else "copied"
        try:
            module = light_copy(original)
            if gradient_dtype:
                fold_batch_norms(module, image)
                _replace_frozen_layers(module, gradient_dtype)
            answer = _answer(module, image)
            if answer.matches(expected):
                return Tuning(module, error(answer.logits, expected.logits), description)
            log.debug("not %s: it disagrees", description)
        except Exception as failure:  # copying runs the user's code, which can raise anything
            log.debug("not %s: %s", description, reason(failure))
    return Tuning(original)


def light_copy(module: Logits) -> Logits:
    """Layers of its own, around the same weights. Nothing here writes to those."""
    shared: dict[int, object] = {id(w): nn.Parameter(w.detach(), requires_grad=False) for w in module.parameters()}
    shared |= {id(layer): layer for layer in module.modules() if isinstance(layer, Convolution | Linear)}
    return copy.deepcopy(module, shared)


def _answer(module: nn.Module, image: Tensor) -> Answer:
    image = image.clone().requires_grad_()
    with torch.enable_grad():
        logits = module(image)
        gap = logits[0, 0] - logits[0, -1] + 0 * image.sum()  # a model may ignore its input
    return Answer(logits.detach(), torch.autograd.grad(gap, image)[0])


def _replace_frozen_layers(model: Logits, gradient_dtype: torch.dtype) -> None:
    if model.mean.is_cpu and not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return  # without oneDNN, channels-last is the slower layout
    packs = model.mean.is_cpu and sum(weight.nbytes for weight in model.parameters()) < PACKING_MEMORY_SHARE * memory()
    new: dict[nn.Module, nn.Module] = {}
    layer: Any
    for layer in model.modules():
        if is_plain(layer, nn.Conv2d) and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple):
            new[layer] = (PackedConvolution if packs else Convolution)(layer, gradient_dtype)
        elif is_plain(layer, nn.Linear) and gradient_dtype != torch.float32:
            new[layer] = Linear(layer, gradient_dtype)
        elif getattr(layer, "inplace", False):
            layer.inplace = False  # smoothing needs the input, and would copy it
    replace_layers(model, new)

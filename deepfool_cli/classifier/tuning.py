"""The tuned copy of a model, and the check that it still is that model."""

import copy
import logging
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..errors import UsageError, reason
from ..machine import memory
from .outputs import Logits
from .tuned_layers import CHANNELS_LAST, Convolution, Linear, PackedConvolution

log = logging.getLogger(__name__)

MAX_LOGIT_ERROR = 1e-4  # relative to the largest logit
MIN_GRADIENT_COSINE = 0.98
PACKING_MEMORY_SHARE = 1 / 20  # packing keeps up to five more copies of the weights, so large models go without


@dataclass(frozen=True)
class Tuning:
    module: Logits
    logit_scale: float  # the largest logit on the test image
    logit_error: float = 0.0  # against the original, relative to that
    traced: bool = False  # a traced graph keeps no state, so threads can share it
    description: str = "untuned"


def tune(original: Logits, image: Tensor, half: bool) -> Tuning:
    """The fastest copy that agrees with `original` on `image`, or else `original` itself."""
    expected_logits, expected_gradient = _answer(original, image)
    scale = float(expected_logits.abs().max().nan_to_num(0, 0))
    plans = [(True, torch.bfloat16)] * half + [
        (True, torch.float32),
        (False, torch.bfloat16 if half else torch.float32),
    ]
    for traced, dtype in plans:
        description = f"{'folded, ' * traced}channels-last, {str(dtype).removeprefix('torch.')} gradients"
        try:
            module = _tuned_copy(original, traced, dtype)
            logits, gradient = _answer(module, image)
        except Exception as error:  # copying and tracing run the user's code, which can raise anything
            log.debug("not %s: %s", description, reason(error))
            continue
        logit_error = float((logits - expected_logits).abs().max() / scale)
        cosine = float(gradient @ expected_gradient / (gradient.norm() * expected_gradient.norm()))
        if agree(logits, expected_logits) and cosine >= MIN_GRADIENT_COSINE:
            return Tuning(module, scale, logit_error, traced, description)
        log.debug("not %s: logits differ by %.1e, gradient cosine is %.3f", description, logit_error, cosine)
    return untuned(original, image)


@torch.no_grad()
def untuned(original: Logits, image: Tensor) -> Tuning:
    if not agree(logits := original(image), original(image)):
        raise UsageError("the model answers the same image differently each time; turn its dropout or noise off")
    return Tuning(original, float(logits.abs().max().nan_to_num(0, 0)))


def agree(logits: Tensor, expected: Tensor) -> bool:
    tolerance = MAX_LOGIT_ERROR * float(expected.abs().max().nan_to_num(0, 0))
    return logits.shape == expected.shape and torch.allclose(logits, expected, 0, tolerance, equal_nan=True)


def _answer(module: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the gradient of the gap between the first and last class."""
    image = image.clone().requires_grad_()
    with torch.enable_grad():
        logits = module(image)[0]
        gap = logits[0] - logits[-1] + 0 * image.sum()  # a model may ignore its input
    return logits.detach(), torch.autograd.grad(gap, image)[0].flatten().double()


def _tuned_copy(original: Logits, traced: bool, gradient_dtype: torch.dtype) -> Logits:
    # The copy gets parameters of its own that share the original's memory; nothing below writes to them.
    shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in original.parameters()}
    tuned = copy.deepcopy(original, shared)
    if traced:
        tuned.module = _fold_batch_norms(fx.symbolic_trace(tuned.module))
    has_room = sum(weight.nbytes for weight in original.parameters()) < PACKING_MEMORY_SHARE * memory()
    packed = tuned.mean.is_cpu and torch.backends.mkldnn.is_available() and has_room
    for name, layer in list(tuned.named_modules()):
        if _is_plain(layer, nn.Conv2d) and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple):
            assert isinstance(layer, nn.Conv2d)
            layer.to(memory_format=CHANNELS_LAST)
            tuned.set_submodule(name, (PackedConvolution if packed else Convolution)(layer, gradient_dtype))
        elif _is_plain(layer, nn.Linear) and gradient_dtype != torch.float32:
            assert isinstance(layer, nn.Linear)
            tuned.set_submodule(name, Linear(layer, gradient_dtype))
    return tuned


def _is_plain(layer: nn.Module, kind: type) -> bool:
    return type(layer) is kind and not layer._forward_hooks and not layer._forward_pre_hooks


def _fold_batch_norms(model: fx.GraphModule) -> fx.GraphModule:
    calls = Counter(node.target for node in model.graph.nodes if node.op == "call_module")
    for node in list(model.graph.nodes):
        if (statistics := _batch_norm_statistics(model, node)) is None:
            continue
        source = node.args[0]
        # Asking a tensor for its shape, as timm's assertions do, does not use its values.
        readers = [user for user in source.users if user.target is not getattr]
        if source.op != "call_module" or calls[source.target] > 1 or readers != [node]:
            continue
        if _is_plain(conv := model.get_submodule(source.target), nn.Conv2d):
            assert isinstance(conv, nn.Conv2d)
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            node.replace_all_uses_with(source)
            model.graph.erase_node(node)
    model.recompile()
    return model


def _batch_norm_statistics(
    model: fx.GraphModule, node: fx.Node
) -> tuple[Tensor, Tensor, float, Tensor | None, Tensor | None] | None:
    """Mean, variance, epsilon, scale and shift, if `node` is a batch norm with running statistics."""
    if node.op == "call_module" and _is_plain(layer := model.get_submodule(str(node.target)), nn.BatchNorm2d):
        values: dict[str, Any] = vars(layer) | layer._buffers | layer._parameters
    elif node.target is nn.functional.batch_norm:  # what a subclass, such as timm's, is traced down to
        values = dict(zip(("input", "running_mean", "running_var"), node.args, strict=False)) | node.kwargs
        values = {
            key: attrgetter(str(value.target))(model) if getattr(value, "op", "") == "get_attr" else value
            for key, value in values.items()
        }
    else:
        return None
    if not isinstance(values["running_mean"], Tensor) or values["training"]:
        return None
    return values["running_mean"], values["running_var"], values["eps"], values["weight"], values["bias"]

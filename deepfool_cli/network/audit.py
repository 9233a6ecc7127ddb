"""Trying a model before its robustness is measured, for what would make any attack overstate it.

Only the made-up image is used, so every shard and every resumed run comes to the same finding.
"""

import copy
import pickle
import random
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from .. import noise
from ..errors import ImageError, UsageError
from ..models.classifier import Classifier
from ..models.logits import made_up_image
from ..models.own_preprocessing import keeps_levels
from . import precision
from .passes import Network
from .probe import Probe
from .slopes import Call, plain_name
from .unblocking import LEAVING_TORCH

# Steps in random directions: their size in grey levels, and the side of the patches that move together.
TINY_STEP, TINY_DIRECTIONS = (0.01, 2), 5
STEPS, DIRECTIONS = ((4, 1), (16, 1), (16, 3), (64, 3)), 12
# Before those comes a small one. It takes a few values across any rounding, however many values there are.
SMALL_STEP_TIMES_VALUES, LEAST_SMALL_STEP = 400, 0.02
# The least correlation between what the gradient promises for those steps, and what they gain.
EXACT, LINEAR, WITHOUT_JUMPS, WITH_JUMPS = 0.998, 0.99, 0.98, 0.6
JUMPING = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floordiv", "floor_divide", "topk")

REPEATS_AFTER_A_DRAW = 300  # a draw alone proves nothing, since some layers make one that they use only in training
REPEATED_VALUES, REPEATS = 1 << 17, range(2, 25)  # a generator of the model's own cannot be watched

UNKNOWN_LEVELS = (
    "preprocess does not keep grey levels in proportion, so a radius would not be in the picture's own units; "
    "move its scaling or colour curve into the model"
)
BATCH_STATISTICS = (
    "a batch norm in the model has no running statistics, or is in training mode, so an image by itself does not "
    "get the answer that it would in a batch"
)


@torch.no_grad()
def refuse_randomness(classifier: Classifier, device: torch.device) -> None:
    """No single pass can say whether an image fools a model that answers at random."""
    module = classifier.module.to(device)
    image = made_up_image(classifier.preprocessing).to(device)
    before = _generator_states(device)
    logits = module(image)
    repeats = min(max(REPEATED_VALUES // image.numel(), REPEATS[0]), REPEATS[-1])
    if _generator_states(device) != before:
        repeats = REPEATS_AFTER_A_DRAW
    if not all(precision.agree(module(image), logits) for _ in range(repeats)):
        raise UsageError("the model answers the same image differently each time; turn its dropout or noise off")


@torch.no_grad()
def refuse_dependence_on_the_device(classifier: Classifier, device: torch.device) -> None:
    """A file must fool the model on a CPU too."""
    module, image = classifier.module, made_up_image(classifier.preprocessing)
    at_home = {id(weight): nn.Parameter(weight.cpu(), requires_grad=False) for weight in module.parameters()}
    try:
        expected = copy.deepcopy(module, at_home).cpu()(image)
    except Exception:  # a function, or a model that runs only on its GPU, has no other answer
        return
    if not precision.agree(module(image.to(device)).cpu(), expected):
        raise UsageError(
            f"the model gives other logits on {device} than on the CPU, as it does if it turns autocast on itself. "
            "Leave it in float32, or use --device cpu"
        )


def _generator_states(device: torch.device) -> bytes:
    of_torch = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps((random.getstate(), np.random.get_state(), [state.numpy() for state in of_torch]))


def doubts(classifier: Classifier, network: Network) -> list[str]:
    """Why the model can have no robust accuracy."""
    image = made_up_image(classifier.preprocessing).to(network.device)
    with torch.no_grad(), _Observer() as seen:
        classifier.module(image)
    found = [] if keeps_levels(classifier.preprocessing) else [UNKNOWN_LEVELS]
    found += [BATCH_STATISTICS] * seen.uses_batch_statistics
    with suppress(ImageError):  # a model that fails here has `error` rows
        if not _gradient_holds(classifier, network, 255 * image, seen):
            scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in classifier.module.modules())
            cause = "a custom backward function, a hook, or a step that has no gradient"
            cause = "a step inside TorchScript that has no gradient; try torch.export" if scripted else cause
            cause = "a step outside PyTorch, as in NumPy or Pillow" if seen.leaves_torch else cause
            found.append(
                f"the model's gradients cannot be trusted, since steps do not gain what they promise. "
                f"The likely cause is {cause}"
            )
    return found


def _gradient_holds(classifier: Classifier, network: Network, levels: Tensor, seen: _Observer) -> bool:
    """At any size of step. Where there are jumps, only large steps show the slope, and only roughly."""
    jumps = seen.jumps
    if not seen.leaves_torch:  # outside it, rounding could hide a whole branch from so small a step
        tiny = _try(network, levels, *TINY_STEP, TINY_DIRECTIONS, smoothed=False)
        if _correlation(*tiny) >= EXACT:
            return True
        jumps |= not tiny.gained.any()
    # Untuned, so that half-precision gradients of our own are not held against the model.
    network = Network(classifier, network.device, network.exact_gradients, tuned=False)
    small = max(SMALL_STEP_TIMES_VALUES / levels.numel(), LEAST_SMALL_STEP)
    least, answered = WITH_JUMPS if jumps and not seen.leaves_torch else WITHOUT_JUMPS, False
    for size, patch in ((small, 1), *STEPS):
        smoothed = not network.exact_gradients
        forth, back = (_try(network, levels, sign * size, patch, DIRECTIONS, smoothed) for sign in (1, -1))
        found = _correlation(forth.promised - back.promised, forth.gained - back.gained)
        if not jumps and size == small and _correlation(forth.gained, -back.gained) >= LINEAR:  # so there is no excuse
            return found >= LINEAR
        if found >= least:
            return True
        answered |= bool(forth.gained.any())
    return not answered


class _Steps(NamedTuple):
    """In logits, by which each closes the gap to the runner-up."""

    promised: Tensor
    gained: Tensor


def _try(network: Network, levels: Tensor, size: float, patch: int, count: int, smoothed: bool) -> _Steps:
    _, channels, *sides = levels.shape
    shape = torch.Size((count, channels, *(-(-side // patch) for side in sides)))
    directions = interpolate(noise.uniform(shape, levels.device, seed=1).sign(), sides, mode="bilinear")
    points = (levels + size * directions).clamp(0, 255)
    # One at a time, since an answer may depend on the batch.
    # Each graph is let go before the next is made, so this needs no more memory than one image does.
    passes = (attrgetter("logits", "activations")(Probe.at(network, point)) for point in points.split(1))
    logits, activations = map(torch.cat, zip(*passes, strict=True))
    probe = Probe.at(network, levels)
    leader, rival = probe.logits.topk(2).indices.T
    widths = (activations - probe.activations).square().mean((0, 2))[None].sqrt() / 2 + 1e-9
    w = probe.gap_gradient(rival, leader, widths if smoothed else None)
    change = logits.double() - probe.logits
    gained = (change[:, rival] - change[:, leader])[:, 0]
    resolution = precision.LAST_PLACES * precision.competing(probe.logits)
    return _Steps(((points - levels).double() * w).sum((1, 2, 3)), gained * (gained.abs() > resolution))


def _correlation(first: Tensor, second: Tensor) -> float:
    return float((first @ second / first.norm() / second.norm()).nan_to_num())


class _Observer(TorchFunctionMode):
    jumps = leaves_torch = uses_batch_statistics = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = plain_name(getattr(func, "__name__", ""))
        call = Call(func, args[1:], kwargs or {})
        result = func(*args, **call.kwargs)
        coarse = isinstance(result, Tensor) and result.ndim > 1 and result.dtype not in (torch.float32, torch.float64)
        self.jumps |= coarse or name in JUMPING or "quantize" in name or bool(call.kwargs.get("rounding_mode"))
        self.leaves_torch |= name in LEAVING_TORCH and args[0].is_floating_point()
        self.uses_batch_statistics |= name == "batch_norm" and bool(call.argument(4, "training"))
        return result

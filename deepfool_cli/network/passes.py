"""The model as the attack uses it: grey levels in; logits and gradients out."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .. import noise
from ..errors import DeepFoolError, ImageError, reason
from ..models.classifier import Classifier
from ..models.logits import Logits, made_up_image
from . import precision
from .devices import has_bfloat16, is_out_of_memory
from .precision import agree
from .smoothing import Smoothing
from .tuning import Tuning, light_copy, tune
from .unblocking import Unblocking

log = logging.getLogger(__name__)

# A class must win by this share of the logits' scale, since another batch size, kernel or device
# moves float32 logits slightly, and the verdict has to survive that.
TOLERANCE = {"cpu": 2e-5, "cuda": 1e-4}
DEEP_LAYERS = 8
MASKED = -1e30  # in place of -inf, for a class that the model rules out


class Pass(NamedTuple):
    levels: Tensor
    logits: Tensor
    watched: list[Tensor]  # see `Smoothing`
    gradient: Callable[[Tensor, Tensor | None], Tensor]  # from the weights of the logits, and τ


class Network:
    def __init__(
        self,
        classifier: Classifier,
        device: torch.device,
        exact_gradients: bool,
        tuned: bool = True,
        smooths_pooling: bool = False,
    ) -> None:
        """Smoothing max-pooling can add half to the time of a pass, which pays only in a thorough search."""
        original = classifier.module.to(device)
        test_image = made_up_image(classifier.preprocessing).to(device)
        matrices = [weight.detach() for weight in original.parameters() if weight.ndim > 1]
        deep = len(matrices) >= DEEP_LAYERS
        half = deep and not exact_gradients and has_bfloat16(device)
        with torch.no_grad():
            test_logits = original(test_image)
        needs_unblocking, leaves_torch = _try_unblocking(original, test_image, test_logits)
        self._unblocks = needs_unblocking and not exact_gradients
        # A tuned copy has gradients of its own making, which `Unblocking` cannot reach.
        tuning = tune(original, test_image, half) if tuned and not self._unblocks else Tuning(original)
        log.debug("%s on %s: %s", classifier.name, device, tuning.description)

        self.device, self.in_half, self.exact_gradients = device, classifier.in_half, exact_gradients
        self.class_count, self.fixed_batch_size = original.class_count, original.fixed_batch_size
        self.input_values = test_image.numel()
        # Each worker gets its own layers, but a hook may write to something that they would share.
        hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in tuning.module.modules())
        self.can_be_shared = tuning.module is not original and not hooked
        # Other libraries may rely on threads of their own, which a forked process does not have.
        self.can_be_forked = not leaves_torch and not classifier.preprocessing.own_view
        # Behind a deep network, rows of the last layer that lie far apart have gradients that do too.
        heads = [weight for weight in matrices if len(weight) == original.class_count]
        self.head = heads[-1].flatten(1) if heads and deep else None
        self._module, self._own, self._test_image = tuning.module, threading.local(), test_image
        self._tolerance = max(TOLERANCE[device.type], 4 * tuning.logit_error)
        self._usual_scale, self._smooths_pooling = float(precision.scale(test_logits)), smooths_pooling
        self.refuse_several_answers = original.refuse_several_answers
        self.has_gradient = False  # until one reaches the image, even if it is zero
        self.activation_count = len(self._try_both_passes().watched)

    def run(self, levels: Tensor) -> Pass:
        """A forward pass that can be followed by backward ones."""
        levels = levels.detach().requires_grad_()
        smoothing = Smoothing(self.fixed_batch_size or len(levels), self._smooths_pooling)
        with torch.enable_grad(), smoothing, Unblocking(self._module) if self._unblocks else nullcontext():
            logits = self._forward(levels)

        def gradient(seed: Tensor, widths: Tensor | None) -> Tensor:
            found = None
            if logits.requires_grad:
                smoothing.use(widths)
                with _blaming_the_image("the model's backward pass"):
                    (found,) = torch.autograd.grad(logits, levels, seed, retain_graph=True, allow_unused=True)
            self.has_gradient |= found is not None
            return torch.zeros_like(levels) if found is None else found

        return Pass(levels.detach(), logits.detach().clamp_min(MASKED), smoothing.watched, gradient)

    @torch.no_grad()
    def logits(self, levels: Tensor) -> Tensor:
        return self._forward(levels).clamp_min(MASKED)

    def give_thread_own_layers(self) -> None:
        """A model may keep values on itself between the steps of a forward pass."""
        self._own.module = light_copy(self._module)

    @torch.no_grad()
    def takes_batches(self) -> bool:
        """Whether an image gets the same answer beside another. Some models assume a batch of one, or scale their
        input by the whole batch's range or mean."""
        dull = self._test_image.flip(3) / 2 + self._test_image.mean() / 4  # another least, greatest and mean value
        pair = torch.cat([self._test_image, dull])
        with suppress(Exception):  # the user's model can raise anything
            return all(map(agree, self._module(pair).split(1), map(self._module, pair.split(1)), strict=True))
        return False

    def tolerance(self, logits: Tensor) -> Tensor:
        from_sums = self._tolerance * precision.scale(logits).clamp_min(self._usual_scale)
        return from_sums.maximum(precision.LAST_PLACES * precision.competing(logits))

    def stop_if_broken(self, cause: Exception) -> None:
        """After a failure. Some, such as a GPU's, make all later work fail, and no image is to blame for that."""
        try:
            self._try_both_passes().logits.tolist()
        except Exception as error:
            if not is_out_of_memory(error):
                raise DeepFoolError(f"stopping, since every image would now fail: {reason(cause)}") from cause

    def _try_both_passes(self) -> Pass:
        tried = self.run(255 * self._test_image)
        tried.gradient(torch.ones_like(tried.logits), None)
        return tried

    def _forward(self, levels: Tensor) -> Tensor:
        with _blaming_the_image("the model"):
            return getattr(self._own, "module", self._module)(levels / 255)


@contextmanager
def _blaming_the_image(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's model can raise anything
        if is_out_of_memory(error):
            raise
        raise ImageError(f"{what} fails: {type(error).__name__}: {reason(error)}") from error


def _try_unblocking(module: Logits, image: Tensor, expected: Tensor) -> tuple[bool, bool]:
    """Whether the model gains by it, and whether it leaves torch. If it does, or is left flat, its `detach` may be
    what lends that step a gradient."""
    image, mode = image.clone().requires_grad_(), Unblocking(module)
    with suppress(Exception):  # the user's model can raise anything, and is then run as it is
        with torch.enable_grad(), Smoothing(module.fixed_batch_size or 1) as smoothing, mode:
            logits = module(image)
        if mode.was_needed and not mode.left_torch and agree(logits.detach(), expected):
            smoothing.use(image.new_ones(1, len(smoothing.watched)))
            (gradient,) = torch.autograd.grad(logits, image, noise.uniform(logits.shape, logits.device))
            return bool(gradient.isfinite().all() and gradient.any()), False
    return False, mode.left_torch

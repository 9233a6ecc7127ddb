"""The model as the attack uses it: grey levels in; logits and gradients out."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .. import noise
from ..errors import ImageError, reason
from ..models.classifier import Classifier
from ..models.logits import Logits, made_up_image, padded
from . import precision
from .devices import has_bfloat16, is_out_of_memory
from .precision import agree
from .randomness import refuse_randomness
from .smoothing import Smoothing
from .tuning import Tuning, light_copy, tune
from .unblocking import Unblocking

log = logging.getLogger(__name__)

# A class must win by this share of the logits' scale, since another batch size, kernel or device
# moves float32 logits slightly, and the verdict has to survive that.
TOLERANCE = {"cpu": 2e-5, "cuda": 1e-4}
DEEP_LAYERS = 8
MEASURED_IMAGES = 4
MASKED = -1e30  # in place of -inf, for a class that the model rules out
BATCH_MULTIPLE = {"cpu": 1, "cuda": 16}  # cuDNN plans each new batch size afresh, so keep the sizes few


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
        test_logits = refuse_randomness(original, test_image)
        self._unblocks = not exact_gradients and _gains_by_unblocking(original, test_image, test_logits)
        # A tuned copy has gradients of its own making, which `Unblocking` cannot reach.
        tuning = tune(original, test_image, half) if tuned and not self._unblocks else Tuning(original)
        log.debug(
            "%s on %s: %s", classifier.name, device, f"{tuning.plan or 'untuned'}{', taped' if tuning.tape else ''}"
        )

        self.device, self.in_half, self.exact_gradients = device, classifier.in_half, exact_gradients
        self.class_count = original.class_count
        self.input_values = test_image.numel()
        # Each thread gets its own layers, but a hook may write to something that they would share.
        hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in tuning.module.modules())
        self.thread_safe = tuning.plan is not None and not hooked
        makers = {type(layer).__module__.partition(".")[0] for layer in tuning.module.modules()}
        self._is_from_libraries = makers <= {"torch", "torchvision", "timm", "deepfool_cli"}
        self._own = threading.local()
        self.fixed_batch_size = original.fixed_batch_size
        # Behind a deep network, rows of the last layer that lie far apart have gradients that do too.
        heads = [weight for weight in matrices if len(weight) == original.class_count]
        self.head = heads[-1].flatten(1) if heads and deep else None
        self._module, self._test_image = tuning.module, test_image
        self._tolerance = max(TOLERANCE[device.type], 4 * tuning.logit_error)
        self._usual_scale = float(precision.scale(test_logits))
        self._smooths_pooling, self.tape = smooths_pooling, tuning.tape
        self.activation_count = len(self.run(255 * test_image).watched)
        if self.tape and smooths_pooling:  # which a tape cannot
            self.tape, count = None, self.activation_count
            self.activation_count = len(self.run(255 * test_image).watched)
            self.tape = tuning.tape if count == self.activation_count else None

    @property
    def fork_safe(self) -> bool:
        """A model's own code may rely on threads or open files, which a forked process does not have."""
        return self.device.type == "cpu" and (self.tape is not None or self._is_from_libraries)

    def run(self, levels: Tensor) -> Pass:
        """A forward pass that can be followed by backward ones."""
        try:
            done = self._run(levels)
            return done._replace(logits=done.logits.clamp_min(MASKED))
        except Exception as error:  # the user's model can raise anything
            if is_out_of_memory(error):
                raise
            raise ImageError(f"the model fails: {type(error).__name__}: {reason(error)}") from error

    def _run(self, levels: Tensor) -> Pass:
        if self.tape:
            played = self.tape.play(levels / 255)
            return Pass(levels, played.logits, played.watched, lambda seed, widths: played.gradient(seed / 255, widths))
        levels = levels.detach().requires_grad_()
        unblocking = Unblocking(self._module) if self._unblocks else nullcontext()
        with (
            torch.enable_grad(),
            Smoothing(self.padded_size(len(levels)), self._smooths_pooling) as smoothing,
            unblocking,
        ):
            logits = self._logits(levels)

        def gradient(seed: Tensor, widths: Tensor | None) -> Tensor:
            if not logits.requires_grad:
                return torch.zeros_like(levels)
            smoothing.use(widths)
            return torch.autograd.grad(logits, levels, seed, retain_graph=True, materialize_grads=True)[0]

        return Pass(levels.detach(), logits.detach(), smoothing.watched, gradient)

    def padded_size(self, count: int) -> int:
        multiple = BATCH_MULTIPLE[self.device.type]
        return self.fixed_batch_size or (count + -count % multiple if count > multiple else count)

    def _logits(self, levels: Tensor) -> Tensor:
        module = getattr(self._own, "module", self._module)
        return module(padded(levels, self.padded_size(len(levels))) / 255)[: len(levels)]

    def give_thread_own_layers(self) -> None:
        """A model may keep values on itself between the steps of a forward pass."""
        self._own.module = light_copy(self._module)

    def bytes_per_image(self) -> int:
        """What a forward and a backward pass take on a GPU, by trying them."""
        count, before = self.fixed_batch_size or MEASURED_IMAGES, torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        self.warm_up(count)
        return (torch.cuda.max_memory_allocated(self.device) - before) // count

    @torch.no_grad()
    def try_batches(self) -> bool:
        """Whether an image gets the same answer beside another. Some models assume a batch of one, or scale their
        input by the whole batch's range or mean.

        So may a tape, which was recorded with one image. It is then dropped.
        """
        dull = self._test_image.flip(3) / 2 + self._test_image.mean() / 4  # another least, greatest and mean value
        pair = torch.cat([self._test_image, dull])
        try:
            logits = self._module(pair)
            if not all(map(agree, logits.split(1), map(self._module, pair.split(1)))):
                return False
        except Exception:  # the user's model can raise anything
            return False
        with suppress(RuntimeError, IndexError):
            if self.tape and agree(self.tape.play(pair).logits, logits):
                return True
        self.tape = None
        return True

    def warm_up(self, count: int) -> None:
        done = self.run((255 * self._test_image).repeat(count, 1, 1, 1))
        done.gradient(done.logits, None)

    def tolerance(self, logits: Tensor) -> Tensor:
        from_sums = self._tolerance * precision.scale(logits).clamp_min(self._usual_scale)
        return from_sums.maximum(precision.LAST_PLACES * precision.competing(logits))


def _gains_by_unblocking(module: Logits, image: Tensor, expected: Tensor) -> bool:
    """Not if the model leaves torch, or is left flat: its `detach` may then be what lends that step a gradient."""
    image = image.clone().requires_grad_()
    with suppress(Exception):  # the user's model can raise anything, and is then run as it is
        with torch.enable_grad(), Smoothing(module.fixed_batch_size or 1) as smoothing, Unblocking(module) as mode:
            logits = module(image)
        if mode.was_needed and not mode.left_torch and agree(logits.detach(), expected):
            smoothing.use(image.new_ones(1, len(smoothing.watched)))
            (gradient,) = torch.autograd.grad(logits, image, noise.uniform(logits.shape, logits.device))
            return bool(gradient.isfinite().all() and gradient.any())
    return False

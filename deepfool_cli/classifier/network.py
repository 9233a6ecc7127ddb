"""The model as the attack uses it: grey levels in; logits and gradients out."""

import logging

import torch
from torch import Tensor

from .device import has_bfloat16
from .model import Classifier
from .outputs import made_up_image
from .smoothing import Smoothing
from .tuning import agree, tune, untuned

log = logging.getLogger(__name__)

# A class must win by this share of the logits' scale, since another batch size, kernel or device
# moves float32 logits slightly, and the verdict has to survive that.
TOLERANCE = {"cpu": 2e-5, "cuda": 1e-4}
DEEP_LAYERS = 8
BATCH_MULTIPLE = {"cpu": 1, "cuda": 16}  # cuDNN plans each new batch size afresh, so keep the sizes few


class Network:
    def __init__(self, classifier: Classifier, device: torch.device, exact_gradients: bool, tuned: bool = True) -> None:
        original = classifier.module.to(device)
        test_image = made_up_image(classifier.preprocessing).to(device)
        matrices = [weight.detach() for weight in original.parameters() if weight.ndim > 1]
        deep = len(matrices) >= DEEP_LAYERS
        half = deep and not exact_gradients and has_bfloat16(device)
        tuning = tune(original, test_image, half) if tuned else untuned(original, test_image)
        log.debug("%s on %s: %s", classifier.name, device, tuning.description)

        self.device = device
        self.class_count = original.class_count
        self.input_values = test_image.numel()
        self.thread_safe = tuning.traced
        self.fixed_batch_size = original.fixed_batch_size
        # Behind a deep network, rows of the last layer that lie far apart have gradients that do too.
        heads = [weight for weight in matrices if len(weight) == original.class_count]
        self.head = heads[-1].flatten(1) if heads and deep else None
        self._module, self._test_image = tuning.module, test_image
        self._tolerance = max(TOLERANCE[device.type], 4 * tuning.logit_error)
        self._usual_scale = tuning.logit_scale
        with torch.enable_grad(), Smoothing(self.padded_size(1)) as smoothing:
            self((255 * test_image).requires_grad_())
        self.activation_count = len(smoothing.watched)

    def padded_size(self, count: int) -> int:
        multiple = BATCH_MULTIPLE[self.device.type]
        return self.fixed_batch_size or (count + -count % multiple if count > multiple else count)

    def __call__(self, levels: Tensor) -> Tensor:
        count = len(levels)
        if spare := self.padded_size(count) - count:
            levels = torch.cat([levels, levels.new_zeros(spare, *levels.shape[1:])])
        return self._module(levels / 255)[:count]

    @torch.no_grad()
    def takes_batches(self) -> bool:
        """Whether an image gets the same answer beside another. Some models assume a batch of one."""
        try:
            beside_another = self._module(torch.cat([self._test_image, self._test_image.flip(3) / 2]))
        except (RuntimeError, ValueError, AssertionError):
            return False
        return agree(beside_another[:1], self._module(self._test_image))

    def tolerance(self, logits: Tensor) -> Tensor:
        return self._tolerance * logits.abs().amax(1).clamp_min(self._usual_scale)

"""The model as the attack uses it: grey levels in; logits and gradients out."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .device import has_bfloat16
from .model import Classifier
from .outputs import made_up_image
from .tuning import agree, tune

log = logging.getLogger(__name__)

# A class must win by this share of the logits' scale, since another batch size, kernel or device
# moves float32 logits slightly, and the verdict has to survive that.
TOLERANCE = {"cpu": 2e-5, "cuda": 1e-4}
DEEP_LAYERS = 8
BATCH_MULTIPLE = {"cpu": 1, "cuda": 16}  # cuDNN plans each new batch size afresh, so keep the sizes few


class Network:
    def __init__(self, classifier: Classifier, device: torch.device, exact_gradients: bool) -> None:
        original = classifier.module.to(device)
        test_image = made_up_image(classifier.preprocessing).to(device)
        matrices = [weight.detach() for weight in original.parameters() if weight.ndim > 1]
        deep = len(matrices) >= DEEP_LAYERS
        tuning = tune(original, test_image, half=deep and not exact_gradients and has_bfloat16(device))
        log.debug("%s on %s: %s", classifier.name, device, tuning.description)

        self.device = device
        self.class_count = original.class_count
        self.input_values = test_image.numel()
        self.thread_safe = tuning.traced
        self.batch_multiple = BATCH_MULTIPLE[device.type]
        # Behind a deep network, rows of the last layer that lie far apart have gradients that do too.
        heads = [weight for weight in matrices if len(weight) == original.class_count]
        self.head = heads[-1].flatten(1) if heads and deep else None
        self._module, self._test_image = tuning.module, test_image
        self._tolerance = max(TOLERANCE[device.type], 4 * tuning.logit_error)
        self._usual_scale = tuning.logit_scale

    def __call__(self, levels: Tensor) -> Tensor:
        count = len(levels)
        if count > self.batch_multiple and (spare := -count % self.batch_multiple):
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

    def probe(self, levels: Tensor) -> "Probe":
        graph = _Graph.of(self, levels)
        rows = torch.arange(len(levels), device=self.device)
        return Probe(self, graph.logits.detach(), graph, rows, torch.zeros_like(rows), rows)


@dataclass(frozen=True)
class _Graph:
    levels: Tensor
    logits: Tensor

    @classmethod
    def of(cls, network: Network, levels: Tensor) -> "_Graph":
        levels = levels.detach().requires_grad_()
        with torch.enable_grad():
            return cls(levels, network(levels))


@dataclass
class Probe:
    """One forward pass: its logits now, and gradients for whichever images turn out to need them."""

    network: Network
    logits: Tensor
    _graph: _Graph
    _rows: Tensor  # this probe's images within the graph
    _counts: Tensor  # gradients taken for each image of the whole pass
    _images: Tensor  # and this probe's images among those

    def __getitem__(self, rows: Tensor) -> "Probe":
        return Probe(self.network, self.logits[rows], self._graph, self._rows[rows], self._counts, self._images[rows])

    @property
    def gradients_taken(self) -> Tensor:
        return self._counts[self._images]

    def gap_gradient(self, rival: Tensor, leader: Tensor) -> Tensor:
        """∇(f_rival − f_leader), for one pair of classes an image."""
        class_count = self.logits.shape[1]
        return self.gradient((one_hot(rival, class_count) - one_hot(leader, class_count)).float())

    def gradient(self, class_weights: Tensor) -> Tensor:
        """For each image, the gradient of its logits' weighted sum."""
        self._counts[self._images] += 1
        if 2 * len(self._rows) <= len(self._graph.levels):
            # A backward pass covers its whole graph, so a few images are better off with a new one.
            self._graph = _Graph.of(self.network, self._graph.levels[self._rows])
            self._rows = torch.arange(len(self._rows), device=self._rows.device)
        levels, logits = self._graph.levels, self._graph.logits
        if not logits.requires_grad:
            return torch.zeros_like(levels)[self._rows]
        seed = torch.zeros_like(logits).index_copy_(0, self._rows, class_weights)
        (gradient,) = torch.autograd.grad(logits, levels, seed, retain_graph=True, materialize_grads=True)
        return (gradient if len(self._rows) == len(levels) else gradient[self._rows]).contiguous()

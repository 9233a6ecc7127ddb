"""One forward pass: its logits now, and gradients for whichever images turn out to need them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .network import Network
from .smoothing import WATCHED_UNITS, Smoothing


@dataclass(frozen=True)
class _Graph:
    levels: Tensor
    logits: Tensor
    smoothing: Smoothing

    @classmethod
    def of(cls, network: Network, levels: Tensor) -> "_Graph":
        levels = levels.detach().requires_grad_()
        with torch.enable_grad(), Smoothing(network.padded_size(len(levels))) as smoothing:
            return cls(levels, network(levels), smoothing)


@dataclass
class Probe:
    network: Network
    logits: Tensor
    activations: Tensor  # [N, layers, units]: a subset of each activation's input
    _graph: _Graph
    _rows: Tensor  # this probe's images within the graph
    _counts: Tensor  # the gradients taken for each image of the whole pass ...
    _images: Tensor  # ... and this probe's images among those

    @classmethod
    def at(cls, network: Network, levels: Tensor) -> "Probe":
        graph, rows = _Graph.of(network, levels), torch.arange(len(levels), device=levels.device)
        # A model that branches may call more activations than it did on the test image, or fewer.
        activations = levels.new_zeros(len(levels), network.activation_count, WATCHED_UNITS)
        if watched := graph.smoothing.watched[: network.activation_count]:
            activations[:, : len(watched)] = torch.stack(watched, 1)[: len(levels)]
        return cls(network, graph.logits.detach(), activations, graph, rows, torch.zeros_like(rows), rows)

    def __getitem__(self, rows: Tensor) -> "Probe":
        if len(rows) == len(self._rows):
            return self
        own = (self.logits[rows], self.activations[rows], self._graph, self._rows[rows])
        return Probe(self.network, *own, self._counts, self._images[rows])

    @property
    def gradients_taken(self) -> Tensor:
        return self._counts[self._images]

    def shifted(self, shift: Tensor) -> "Probe":
        """A pass at a nearby point, whose gradients count as this one's."""
        levels = (self._graph.levels.detach()[self._rows] + shift).abs()  # reflected at black, and then at white
        nearby = Probe.at(self.network, 255 - (255 - levels).abs())
        return replace(nearby, _counts=self._counts, _images=self._images)

    def gap_gradient(self, rival: Tensor, leader: Tensor, widths: Tensor | None = None) -> Tensor:
        """∇(f_rival − f_leader), for one pair of classes an image."""
        class_count = self.logits.shape[1]
        return self.gradient((one_hot(rival, class_count) - one_hot(leader, class_count)).float(), widths)

    def gradient(self, class_weights: Tensor, widths: Tensor | None = None) -> Tensor:
        """For each image, the gradient of its logits' weighted sum, smoothed by `widths`, [N, layers], if given."""
        self._counts[self._images] += 1
        if 2 * len(self._rows) <= len(self._graph.levels):
            # A backward pass covers its whole graph, so a few images are better off with a new one.
            self._graph = _Graph.of(self.network, self._graph.levels[self._rows])
            self._rows = torch.arange(len(self._rows), device=self._rows.device)
        levels, logits = self._graph.levels, self._graph.logits
        if not logits.requires_grad:
            return torch.zeros_like(levels)[self._rows]
        if widths is not None:
            everyones = widths.new_ones(self.network.padded_size(len(levels)), widths.shape[1])
            widths = everyones.index_copy_(0, self._rows, widths)
        self._graph.smoothing.widths = widths
        seed = torch.zeros_like(logits).index_copy_(0, self._rows, class_weights)
        (gradient,) = torch.autograd.grad(logits, levels, seed, retain_graph=True, materialize_grads=True)
        return (gradient if len(self._rows) == len(levels) else gradient[self._rows]).contiguous()

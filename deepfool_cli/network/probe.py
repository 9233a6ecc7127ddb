"""One forward pass: its logits now, and gradients for whichever images turn out to need them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .passes import Network, Pass
from .smoothing import WATCHED_UNITS


@dataclass
class Probe:
    network: Network
    logits: Tensor
    activations: Tensor  # [N, layers, units]: a subset of each activation's input
    _graph: Pass
    _rows: Tensor  # this probe's images within the graph
    _counts: Tensor  # the gradients taken for each image of the whole pass ...
    _images: Tensor  # ... and this probe's images among those
    _region: Tensor | None = None  # of each image of the whole pass; gradients are zero outside it

    @classmethod
    def at(cls, network: Network, levels: Tensor, region: Tensor | None = None) -> Probe:
        graph, rows = network.run(levels), torch.arange(len(levels), device=levels.device)
        # A model that branches may call more activations than it did on the test image, or fewer.
        activations = levels.new_zeros(len(levels), network.activation_count, WATCHED_UNITS)
        if watched := graph.watched[: network.activation_count]:
            activations[:, : len(watched)] = torch.stack(watched, 1)[: len(levels)]
        return cls(network, graph.logits, activations, graph, rows, torch.zeros_like(rows), rows, region)

    def __getitem__(self, rows: list[int]) -> Probe:
        if len(rows) == len(self._rows):
            return self
        own = (self.logits[rows], self.activations[rows], self._graph, self._rows[rows])
        return Probe(self.network, *own, self._counts, self._images[rows], self._region)

    @property
    def gradients_taken(self) -> Tensor:
        return self._counts[self._images]

    def shifted(self, shift: Tensor) -> Probe:
        """A pass at a nearby point."""
        levels = (self._graph.levels[self._rows] + shift).abs()  # reflected at black, and then at white
        return replace(self.moved_to(255 - (255 - levels).abs()), _region=self._region)

    def moved_to(self, levels: Tensor) -> Probe:
        """A pass at any other picture, whose gradients count as this one's."""
        return replace(Probe.at(self.network, levels), _counts=self._counts, _images=self._images)

    def gap_gradient(self, rival: Tensor, leader: Tensor, widths: Tensor | None = None) -> Tensor:
        """∇(f_rival − f_leader), for one pair of classes an image."""
        return self.gradient(self.gap_weights(rival, leader), widths)

    def gap_weights(self, rival: Tensor, leader: Tensor) -> Tensor:
        class_count = self.logits.shape[1]
        return (one_hot(rival, class_count) - one_hot(leader, class_count)).float()

    def gradient(self, class_weights: Tensor, widths: Tensor | None = None) -> Tensor:
        """For each image, the gradient of its logits' weighted sum, smoothed by `widths`, [N, layers], if given."""
        self._counts[self._images] += 1
        if 2 * len(self._rows) <= len(self._graph.levels):
            # A backward pass covers its whole graph, so a few images are better off with a new one.
            self._graph = self.network.run(self._graph.levels[self._rows])
            self._rows = torch.arange(len(self._rows), device=self._rows.device)
        levels, logits = self._graph.levels, self._graph.logits
        if widths is not None:
            everyones = widths.new_ones(self.network.fixed_batch_size or len(levels), widths.shape[1])
            widths = everyones.index_copy_(0, self._rows, widths)
        gradient = self._graph.gradient(torch.zeros_like(logits).index_copy_(0, self._rows, class_weights), widths)
        gradient = (gradient if len(self._rows) == len(levels) else gradient[self._rows]).contiguous()
        return gradient if self._region is None else gradient * self._region[self._images]

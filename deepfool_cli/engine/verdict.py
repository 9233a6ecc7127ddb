"""Reading the float32 logits: who each image's rivals are, whether it is fooled, and its best point so far."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..classifier.network import Network
from ..settings import Settings
from .batch import Batch, Fault, per_image, pick, where_true
from .files.render import Spread


@dataclass(frozen=True)
class Judge:
    network: Network
    settings: Settings
    target: int | None
    spread: Spread

    @property
    def rival_count(self) -> int:
        classes, candidates = self.network.class_count, self.settings.candidates
        return 1 if self.target is not None else min(classes, classes if candidates == "all" else candidates) - 1

    def __call__(self, batch: Batch, logits: Tensor, writable: Tensor) -> None:
        """`writable` marks the images whose current point is one that the output file can hold."""
        batch.fail(~logits.isfinite().all(1), Fault.BAD_LOGITS)
        if len(newcomers := where_true(arriving := batch.clean_class < 0)):
            self._meet(batch, newcomers, logits[newcomers])

        lead = self._lead(batch.clean_class, logits)
        first, second = logits.topk(2).values.T
        batch.fooled = (lead.minimum(first - second) > batch.margin) & (batch.fault == Fault.NONE)
        improved = batch.fooled & writable & self._smaller(batch)
        if improved.any():
            self._check_tensor_route(batch, improved, lead)
            self._keep(batch, improved & batch.fooled, logits)

        batch.leader = batch.clean_class if self.target is None else _without(logits, batch.rivals[:, 0]).argmax(1)
        batch.gaps = (pick(logits, batch.leader) + batch.lag)[:, None] - logits.gather(1, batch.rivals)
        batch.clean_gaps = torch.where(arriving[:, None], batch.gaps, batch.clean_gaps)

    def _meet(self, batch: Batch, rows: Tensor, logits: Tensor) -> None:
        clean = logits.argmax(1)
        rivals = _without(logits, clean).topk(self.rival_count).indices
        if self.target is not None:
            rivals = torch.full_like(rivals, self.target)
        head = self.network.head
        if head is None:
            batch.slopes[rows] = 1.0
        else:  # one rank at a time, since `--candidates all` would otherwise copy the head for each image
            batch.slopes[rows] = torch.stack([(head[rival] - head[clean]).norm(dim=1) for rival in rivals.T], 1)
        batch.clean_class[rows], batch.rivals[rows] = clean, rivals
        batch.clean_prob[rows] = logits.softmax(1).amax(1)
        batch.margin[rows] = self.network.margin(logits)
        batch.fail((batch.label >= 0) & (batch.label != batch.clean_class), Fault.WRONG_LABEL)
        if self.target is not None:
            batch.fail(batch.clean_class == self.target, Fault.ALREADY_TARGET)

    def _lead(self, clean_class: Tensor, logits: Tensor) -> Tensor:
        """How far past the boundary the logits are."""
        if self.target is None:
            return _without(logits, clean_class).amax(1) - pick(logits, clean_class)
        target = torch.full_like(clean_class, self.target)
        return pick(logits, target) - _without(logits, target).amax(1)

    def _smaller(self, batch: Batch) -> Tensor:
        if self.settings.norm == "2":
            return batch.l2 < batch.best_l2
        return (batch.linf < batch.best_linf) | ((batch.linf == batch.best_linf) & (batch.l2 < batch.best_l2))

    def _check_tensor_route(self, batch: Batch, candidates: Tensor, lead: Tensor) -> None:
        """A resized file must also fool the model when it is loaded as a tensor rather than by Pillow."""
        files = {
            row: (canvas, rendering.pixels)
            for row in where_true(candidates).tolist()
            if (canvas := batch.sources[row].canvas) and canvas.resizes and (rendering := batch.renderings[row])
        }
        if not (rows := list(files)):
            return
        views = torch.stack(list(self.spread(lambda file: file[0].tensor_view(file[1]), files.values())))
        with torch.no_grad():
            tensor_lead = self._lead(batch.clean_class[rows], self.network(views.to(lead.device)))
        batch.fooled[rows] = tensor_lead > batch.margin[rows]
        batch.lag[rows] = (lead[rows] - tensor_lead).nan_to_num(0).clamp_min(0)

    def _keep(self, batch: Batch, improved: Tensor, logits: Tensor) -> None:
        batch.best_seen = torch.where(per_image(improved), batch.seen, batch.best_seen)
        batch.best_l2 = torch.where(improved, batch.l2, batch.best_l2)
        batch.best_linf = torch.where(improved, batch.linf, batch.best_linf)
        batch.best_class = torch.where(improved, logits.argmax(1), batch.best_class)
        batch.best_prob = torch.where(improved, logits.softmax(1).amax(1), batch.best_prob)
        for row in where_true(improved).tolist():
            batch.best_renderings[row] = batch.renderings[row]


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)

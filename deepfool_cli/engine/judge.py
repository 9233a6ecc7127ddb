"""Reading the float32 logits: who each image's rivals are, whether it is fooled, and its best point so far."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..data.decode import to_pillow
from ..network.passes import Network
from ..settings import Settings
from .batch import Batch, Best, Clean, Cost, Fault, Point, Rivals, Survey, Verdict
from .files.render import Spread
from .files.source import Source
from .files.subset import stacked
from .gains import Gains
from .norms import NORMS
from .records import pick, where_true
from .step_size import NO_CAP

OUT_OF_THE_RACE = 1e3  # logits


@dataclass(frozen=True)
class Judge:
    network: Network
    settings: Settings
    target: int | None
    spread: Spread

    def meet(self, sources: list[Source], x: Tensor, logits: Tensor, activations: Tensor) -> Batch:
        """New images, from their clean logits."""
        top_class, zero = logits.argmax(1), logits.new_zeros(len(x))
        no, count = zero.bool(), zero.long()
        subsets = None
        if self.settings.size == "original" or self.settings.evaluates:
            subsets = stacked([source.pixel_subset.pixels for source in sources], x.device)
        canvases = [source.canvas for source in sources]
        resized = no.new_tensor([bool(canvas and canvas.resizes) for canvas in canvases])
        in_half = self.network.in_half is not None and self.settings.size == "original"
        two_routes = no.new_tensor([bool(canvas and (canvas.has_tensor_route or in_half)) for canvas in canvases])
        tolerance = self.network.tolerance(logits)
        answer = (logits, top_class, _confidence(logits), tolerance)
        clean = Clean(sources, x, activations, subsets, resized, two_routes, *answer)

        classes = self._rival_classes(sources, top_class, logits)
        leader, gaps = self._gaps(top_class, classes, logits, zero)
        labels = count.new_tensor([-1 if source.label is None else source.label for source in sources])
        fault = _note(count, ~logits.isfinite().all(1), Fault.BAD_LOGITS)
        fault = _note(fault, (labels >= 0) & (labels != top_class), Fault.WRONG_LABEL)
        fault = fault if self.target is None else _note(fault, top_class == classes[:, 0], Fault.ALREADY_TARGET)

        point = Point(torch.zeros_like(x), zero + NO_CAP, x, [None] * len(x), zero, zero, no)
        return Batch(
            clean,
            Rivals(classes, gaps),
            Survey(self._estimated_slopes(top_class, classes), no),
            point,
            Verdict(logits, leader, gaps, -gaps.amin(1), no, zero + torch.inf, zero, fault),
            Best(replace(point, l2=zero + torch.inf, linf=zero + torch.inf), count - 1, zero, zero),
            Cost(count, count, zero.double()),
            Gains.none(zero),
        )

    def __call__(self, batch: Batch, logits: Tensor, stuck: Tensor) -> Batch:
        """The batch with the verdict on its current point. `stuck` marks the images that could not take a step."""
        clean, point, best, norm = batch.clean, batch.point, batch.best, NORMS[self.settings.norm]
        fault = _note(
            _note(batch.verdict.fault, stuck, Fault.BAD_GRADIENT), ~logits.isfinite().all(1), Fault.BAD_LOGITS
        )
        lead, (first, second) = self._lead(batch, logits), logits.topk(2).values.T
        fooled = (lead.minimum(first - second) > clean.tolerance) & (fault == Fault.NONE)
        route_gap = batch.verdict.route_gap

        improved = fooled & point.writable & norm.smaller(point, best.point)
        if self.settings.size == "original" and (rows := where_true(improved & clean.has_second_route)):
            second_lead = self._lead_by_second_route(batch[rows])
            fooled[rows], route_gap = second_lead > clean.tolerance[rows], route_gap.clone()
            route_gap[rows] = (lead[rows] - second_lead).nan_to_num(0).clamp_min(0)
        if any(flags := (improved := improved & fooled).tolist()):
            new = Best(point, logits.argmax(1), _confidence(logits), lead - route_gap)
            best = new if all(flags) else new.where(improved, best)

        leader, gaps = self._gaps(clean.top_class, batch.rivals.classes, logits, route_gap)
        least_tie = batch.verdict.least_tie.minimum(norm.size(point, on_grid=False).where(lead >= 0, torch.inf))
        verdict = Verdict(logits, leader, gaps, lead - route_gap, fooled, least_tie, route_gap, fault)
        return replace(batch, verdict=verdict, best=best, gains=batch.gains.after(logits, clean.tolerance))

    def retires(self, batch: Batch) -> Tensor:
        """The images that need nothing more, whatever their stage: they have a fault, or fall at every radius."""
        failed = batch.verdict.fault != Fault.NONE
        if not self.settings.radii:
            return failed
        found = NORMS[self.settings.norm].size(batch.best.point, on_grid=False)
        return failed | ((found / 255).double() <= self.settings.radii[0])

    def _rival_classes(self, sources: list[Source], top_class: Tensor, logits: Tensor) -> Tensor:
        if self.target is not None:
            return top_class.new_tensor([[self.target if s.target is None else s.target] for s in sources])
        classes = self.network.class_count
        return _without(logits, top_class).topk(min(classes, self.settings.most_candidates or classes) - 1)[1]

    def _estimated_slopes(self, top_class: Tensor, rivals: Tensor) -> Tensor:
        """‖W_k − W_c‖ from the last layer, which is right up to a factor that all of an image's rivals share."""
        if (head := self.network.head) is None:
            return torch.ones_like(rivals, dtype=torch.float32)
        return torch.cdist(head[top_class], head, compute_mode="donot_use_mm_for_euclid_dist").gather(1, rivals)

    def _gaps(self, top_class: Tensor, rivals: Tensor, logits: Tensor, route_gap: Tensor) -> tuple[Tensor, Tensor]:
        """The class to beat, and how far each rival is behind it."""
        scores, ahead = logits.gather(1, rivals), (route_gap + self.settings.margin)[:, None]
        if self.target is None and not self.settings.margin:
            return top_class, pick(logits, top_class)[:, None] + ahead - scores
        # A target, or a class that must lead by a margin, has to beat whichever other class is highest.
        front = scores.argmax(1, keepdim=True)
        leader = logits.scatter(1, rivals.gather(1, front), -torch.inf).argmax(1)
        gaps = pick(logits, leader)[:, None] + ahead - scores
        has_won = (scores.amax(1) > pick(logits, top_class))[:, None]  # the other rivals are then out of the race
        return leader, torch.where(has_won, (gaps + OUT_OF_THE_RACE).scatter(1, front, gaps.gather(1, front)), gaps)

    def _lead(self, batch: Batch, logits: Tensor) -> Tensor:
        """How far past the boundary, and any margin, the logits are."""
        if self.target is None and not self.settings.margin:
            return _without(logits, batch.clean.top_class).amax(1) - pick(logits, batch.clean.top_class)
        new = _without(logits, batch.clean.top_class).argmax(1) if self.target is None else batch.rivals.classes[:, 0]
        return pick(logits, new) - _without(logits, new).amax(1) - self.settings.margin

    def _lead_by_second_route(self, batch: Batch) -> Tensor:
        """A resized file must also fool the model when it is loaded as a tensor rather than by Pillow. For a
        transformers model that was saved in half precision, it must also fool that."""
        files, in_half = zip(batch.clean.sources, batch.point.renderings, strict=True), self.network.in_half

        def second(file: Any) -> Tensor:
            canvas, pixels = file[0].canvas, file[1].pixels
            if in_half:
                return in_half(canvas.preprocessing.own_view.model_input(to_pillow(pixels)))
            return canvas.tensor_view(pixels)

        found = torch.stack(list(self.spread(second, files))).to(self.network.device)
        return self._lead(batch, found if in_half else self.network.run(found).logits)


def _note(faults: Tensor, happened: Tensor, fault: Fault) -> Tensor:
    """An image keeps its first fault."""
    return torch.where(happened & (faults == Fault.NONE), int(fault), faults)


def _confidence(logits: Tensor) -> Tensor:
    return logits.softmax(1).amax(1)


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)

"""Reading the float32 logits: who each image's rivals are, whether it is fooled, and its best point so far."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..network.passes import Network
from ..settings import Settings
from .batch import Batch, Best, Clean, Cost, Fault, Gains, Point, Rivals, Survey, Verdict
from .goal import BUDGET_GRADIENTS, SURE, lead_of, without
from .norms import NORMS
from .records import pick, where_true
from .spaces.budget import budget_space
from .spaces.source import Source
from .spaces.space import Map, space_for
from .spaces.step_size import NO_CAP
from .views import View, views_of

OUT_OF_THE_RACE = 1e3  # logits
UPLOAD_SPREADS = 1.7  # the least mean lead after an upload, in standard deviations


class Judge:
    def __init__(
        self, network: Network, settings: Settings, target: int | None, class_names: Sequence[str], run_each: Map
    ) -> None:
        self.network, self.settings, self.target = network, settings, target
        self.class_names, self.run_each = class_names, run_each
        self.norm, self.space = NORMS[settings.norm], space_for(settings)
        self._limit = budget_space(settings, settings.budget).limit if settings.budget else torch.inf
        self._views = views_of(network, settings.service) if self.space.on_grid else []

    def meet(self, sources: list[Source], x: Tensor, region: Tensor, logits: Tensor, activations: Tensor) -> Batch:
        """New images, from their clean logits."""
        self.network.refuse_several_answers(logits)
        top_class, zero = logits.argmax(1), logits.new_zeros(len(x))
        no, count, far = zero.bool(), zero.long(), zero + torch.inf
        resized = no.new_tensor([bool(source.canvas and source.canvas.resizes) for source in sources])
        has_views = no.new_tensor([any(_applies(view, source) for view in self._views) for source in sources])
        probability, tolerance = _confidence(logits), self.network.tolerance(logits)
        clean = Clean(sources, x, region, activations, resized, has_views, logits, top_class, probability, tolerance)

        classes = self._rival_classes(sources, top_class, logits)
        leader, gaps = self._gaps(top_class, classes, logits, zero)
        labels = count.new_tensor([-1 if source.label is None else source.label for source in sources])
        fault = _note(count, ~logits.isfinite().all(1), Fault.BAD_LOGITS)
        fault = _note(fault, (labels >= 0) & (labels != top_class), Fault.WRONG_LABEL)
        fault = fault if self.target is None else _note(fault, top_class == classes[:, 0], Fault.ALREADY_TARGET)

        point = Point(torch.zeros_like(x), zero + NO_CAP, x, [None] * len(x), zero, zero, zero, no)
        return Batch(
            clean,
            Rivals(classes, gaps),
            Survey(self._estimated_slopes(top_class, classes), no),
            point,
            Verdict(logits, leader, gaps, -gaps.amin(1), no, far, zero, fault),
            Best(replace(point, l2=far, linf=far, size=far), count - 1, zero, zero),
            Cost(count, count, zero.double()),
            Gains.none(zero),
        )

    def __call__(self, batch: Batch, logits: Tensor, stuck: Tensor) -> Batch:
        """The batch with the verdict on its current point. `stuck` marks the images that could not take a step."""
        clean, point, best = batch.clean, batch.point, batch.best
        fault = _note(batch.verdict.fault, stuck, Fault.BAD_GRADIENT)
        fault = _note(fault, ~logits.isfinite().all(1), Fault.BAD_LOGITS)
        lead = lead_of(batch, logits, self.settings)
        first, second = logits.topk(2).values.T
        fooled = (lead.minimum(first - second) > clean.tolerance) & (fault == Fault.NONE)
        view_lag = batch.verdict.view_lag

        improved = fooled & point.writable & self._is_better(point, lead, best)
        if rows := where_true(improved & clean.has_views):
            least_lead = self._least_lead_in_views(batch[rows])
            fooled[rows], view_lag = least_lead > clean.tolerance[rows], view_lag.clone()
            view_lag[rows] = (lead[rows] - least_lead).nan_to_num(0).clamp_min(0)
        improved = improved & fooled
        if any(flags := improved.tolist()):
            new = Best(point, logits.argmax(1), _confidence(logits), lead - view_lag)
            best = new if all(flags) else new.where(improved, best)

        leader, gaps = self._gaps(clean.top_class, batch.rivals.classes, logits, view_lag)
        least_tie = batch.verdict.least_tie.minimum(point.size.where(lead >= 0, torch.inf))
        verdict = Verdict(logits, leader, gaps, lead - view_lag, fooled, least_tie, view_lag, fault)
        return replace(batch, verdict=verdict, best=best, gains=batch.gains.after(logits, clean.tolerance))

    def retires(self, batch: Batch) -> Tensor:
        """The images that need nothing more, whatever their stage: they have a fault, or fall at every radius, or
        have fallen within their budget and had its gradients."""
        failed = batch.verdict.fault != Fault.NONE
        if self.settings.budget:
            return failed | (self.is_result(batch.best) & (batch.cost.gradients >= BUDGET_GRADIENTS))
        if not self.settings.radii:
            return failed
        return failed | ((batch.best.point.size / 255).double() <= self.settings.radii[0])

    def is_result(self, best: Best) -> Tensor:
        """One beyond the budget is only a start for the search."""
        return best.found & (best.point.size <= self._limit)

    def _is_better(self, point: Point, lead: Tensor, best: Best) -> Tensor:
        """Within a budget, size counts for nothing. Once the model is sure, the last point transfers best."""
        smaller = self.norm.smaller(point, best.point)
        if not self.settings.budget:
            return smaller
        stronger = (point.size <= self._limit) & (lead >= best.lead.clamp_max(SURE))
        return torch.where(self.is_result(best), stronger, smaller)

    def _rival_classes(self, sources: list[Source], top_class: Tensor, logits: Tensor) -> Tensor:
        if self.target is not None:
            return top_class.new_tensor([[self.target if s.target is None else s.target] for s in sources])
        classes = self.network.class_count
        return without(logits, top_class).topk(min(classes, self.settings.most_candidates or classes) - 1)[1]

    def _estimated_slopes(self, top_class: Tensor, rivals: Tensor) -> Tensor:
        """‖W_k − W_c‖ from the last layer, which is right up to a factor that all of an image's rivals share."""
        if (head := self.network.head) is None:
            return torch.ones_like(rivals, dtype=torch.float32)
        return torch.cdist(head[top_class], head, compute_mode="donot_use_mm_for_euclid_dist").gather(1, rivals)

    def _gaps(self, top_class: Tensor, rivals: Tensor, logits: Tensor, view_lag: Tensor) -> tuple[Tensor, Tensor]:
        """The class to beat, and how far each rival is behind it."""
        scores, ahead = logits.gather(1, rivals), (view_lag + self.settings.margin)[:, None]
        if self.target is None and not self.settings.margin:
            return top_class, pick(logits, top_class)[:, None] + ahead - scores
        # A target, or a class that must lead by a margin, has to beat whichever other class is highest.
        front = scores.argmax(1, keepdim=True)
        leader = logits.scatter(1, rivals.gather(1, front), -torch.inf).argmax(1)
        gaps = pick(logits, leader)[:, None] + ahead - scores
        has_won = (scores.amax(1) > pick(logits, top_class))[:, None]  # the other rivals are then out of the race
        return leader, torch.where(has_won, (gaps + OUT_OF_THE_RACE).scatter(1, front, gaps.gather(1, front)), gaps)

    def _least_lead_in_views(self, batch: Batch) -> Tensor:
        """With uploads, it leaves room for those that are not among the views, by how much the views differ."""
        leads, sources = batch.point.cap.new_full((len(self._views), len(batch)), torch.inf), batch.clean.sources
        for of_view, view in zip(leads, self._views, strict=True):
            if rows := [row for row, source in enumerate(sources) if _applies(view, source)]:
                canvases = [sources[row].canvas for row in rows]
                seen = self.run_each(view.of_file, canvases, [batch.point.renderings[row] for row in rows])
                logits = view.logits(torch.stack(list(seen)).to(leads.device))
                of_view[rows] = lead_of(batch[rows], logits, self.settings)
        uploads = leads[[view.is_upload for view in self._views]]
        if len(uploads) > 1:
            leads = torch.cat([leads, (uploads.mean(0) - UPLOAD_SPREADS * uploads.std(0))[None]])
        return leads.amin(0)


def _applies(view: View, source: Source) -> bool:
    return source.canvas is not None and view.applies(source.canvas)


def _note(faults: Tensor, happened: Tensor, fault: Fault) -> Tensor:
    """An image keeps its first fault."""
    return torch.where(happened & (faults == Fault.NONE), int(fault), faults)


def _confidence(logits: Tensor) -> Tensor:
    return logits.softmax(1).amax(1)

"""The one loop. Every method, norm, target and format runs through it."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ImageError, UsageError, reason
from ..network.devices import is_out_of_memory
from ..network.probe import Probe
from .batch import Batch, Cost
from .judge import Judge
from .methods import plan
from .methods.stage import Stage
from .outcome import Outcome, outcomes
from .records import Record
from .spaces.source import Source
from .spaces.subset import stacked

log = logging.getLogger(__name__)


Refill = Callable[[int], list[Source] | None]  # up to so many more images, or None once they have run out


class Group(NamedTuple):
    """The images that are in one stage, with that stage's state."""

    batch: Batch
    state: Record
    stuck: Tensor


Groups = dict[Stage[Any], Group]


def deepfool(refill: Refill, judge: Judge, batch_size: int) -> Iterator[list[Outcome]]:
    """Yields those who finish in each round. Their slots go to the next images."""
    stages, groups = plan(judge.settings, judge.run_each), Groups()
    put_back, full_size, has_more = deque[Source](), batch_size, True
    while has_more or groups or put_back:
        held = [source for group in groups.values() for source in group.batch.clean.sources]
        room = batch_size - len(held)
        newcomers = [put_back.popleft() for _ in range(min(room, len(put_back)))]
        if has_more and room > 0 and not newcomers:
            found = refill(room)
            newcomers, has_more = found or [], found is not None
        sources, finished = held + newcomers, list[Outcome]()
        try:
            if sources:
                finished, groups = advance(groups, newcomers, stages, judge)
        except (ImageError, RuntimeError, MemoryError) as error:
            groups = {}
            if not (lacks_memory := is_out_of_memory(error)):
                judge.network.stop_if_broken(error)
                if not isinstance(error, ImageError):
                    raise
            if len(sources) > 1:  # halve the batch until it fits, or the image that the model fails on is alone
                batch_size = len(sources) // 2
                full_size = batch_size if lacks_memory else full_size
                log.log(logging.INFO if lacks_memory else logging.DEBUG, "%s: halving the batch", reason(error))
                put_back.extendleft(reversed(sources))
            elif lacks_memory:
                raise UsageError(f"{judge.network.device} has too little free memory for one image") from error
            else:
                finished, batch_size = [Outcome.error(sources[0].ticket, error, sources[0].label)], full_size
        if put_back and not groups:  # out here, the failed round's tensors have been let go
            torch.cuda.empty_cache()
        yield finished


def advance(
    groups: Groups, newcomers: list[Source], stages: list[Stage[Any]], judge: Judge
) -> tuple[list[Outcome], Groups]:
    """One round: a forward pass, its verdict, and a step for each image that still needs one."""
    # Later stages come first, so that rows stay in order as images move up.
    batch, probe = _look(list(groups.values())[::-1], newcomers, judge)
    end, retired = len(batch) - len(newcomers), judge.retires(batch)
    passing = list(range(end, len(batch)))  # on their way to the next stage
    moved: Groups = {}
    for stage in stages:
        rows, states = passing, [stage.start(batch[passing])] if passing else []
        if group := groups.get(stage):
            rows = [*range(end - len(group.batch), end), *rows]
            states, end = [group.state, *states], end - len(group.batch)
        if not states:
            continue
        state = stage.review(part := batch[rows], Record.join(states))
        done = (stage.done(part, state) | retired[rows]).tolist()
        passing = list(compress(rows, done))
        if staying := [index for index, is_done in enumerate(done) if not is_done]:
            moved[stage] = _step(stage, part[staying], state[staying], probe[[rows[i] for i in staying]], judge)
    return outcomes(batch[passing], judge) if passing else [], moved


def _look(groups: list[Group], newcomers: list[Source], judge: Judge) -> tuple[Batch, Probe]:
    """The groups' images and then the newcomers, through the model and before the judge."""
    seen, regions = [group.batch.point.seen for group in groups], [group.batch.clean.region for group in groups]
    if newcomers:
        device = judge.network.device
        seen.append(stacked([source.seen for source in newcomers], device).permute(0, 3, 1, 2).contiguous())
        regions.append(stacked([source.region for source in newcomers], device).permute(0, 3, 1, 2))
    probe = Probe.at(judge.network, torch.cat(seen), torch.cat(regions))
    held, parts = len(probe.logits) - len(newcomers), []
    if groups:
        batch = Batch.join([group.batch for group in groups])
        stuck = torch.cat([group.stuck for group in groups])
        parts.append(judge(batch, probe.logits[:held], stuck))
    if newcomers:
        parts.append(judge.meet(newcomers, seen[-1], regions[-1], probe.logits[held:], probe.activations[held:]))
    return Batch.join(parts), probe


def _step(stage: Stage[Any], batch: Batch, state: Record, probe: Probe, judge: Judge) -> Group:
    step, state = stage.step(batch, state, probe)
    r, cap = step.r, step.cap
    stuck = ~(r.flatten(1).sum(1) + cap).isfinite()
    r, cap = r.nan_to_num(0, 0, 0), cap.masked_fill(stuck, 0)
    point = stage.space.render(batch.clean, r, cap, stage.space.on_grid == judge.space.on_grid, judge.run_each)
    point = replace(point, writable=point.writable & step.may_be_last)
    taken, cost, gains = probe.gradients_taken, batch.cost, batch.gains
    searched = cost.searched if step.searched is None else step.searched
    cost = Cost(cost.iterations + (taken > 0) * stage.iterates, cost.gradients + taken, searched)
    if step.slope:
        rival, w = step.slope
        promised = (point.seen - batch.point.seen).mul_(w).sum((1, 2, 3))
        gains = gains.expecting(rival, batch.verdict.leader, batch.verdict.logits, promised)
    return Group(replace(batch, point=point, survey=step.survey or batch.survey, cost=cost, gains=gains), state, stuck)

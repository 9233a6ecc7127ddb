"""The one loop. Every method, norm, target and format runs through it."""

import logging
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ImageError, UsageError
from ..network.devices import is_out_of_memory
from ..network.probe import Probe
from .batch import Batch, Cost
from .files.render import render
from .files.source import Source
from .files.subset import stacked
from .judge import Judge
from .methods import plan
from .methods.stage import Stage
from .outcome import Outcome, outcomes
from .records import Rows

log = logging.getLogger(__name__)


class Room(NamedTuple):
    """What a batch can still take. The last image may overrun `pixels`."""

    images: int
    pixels: int
    idle: bool  # the batch is empty


Refill = Callable[[Room], list[Source]]
Rounds = Generator[list[Outcome], None, None]  # who finished in each
Loop = Callable[[Refill], Rounds]


def fill(take: Callable[[bool], Source | None], room: Room) -> list[Source]:
    """take(idle) gives the next image, or None. Unless the loop is idle, None may also mean "none is ready yet"."""
    sources: list[Source] = []
    pixels = room.pixels
    while len(sources) < room.images and pixels > 0 and (source := take(room.idle and not sources)):
        sources.append(source)
        pixels -= source.pixel_count
    return sources


class Group(NamedTuple):
    """The images that are in one stage, with that stage's state."""

    batch: Batch
    state: Rows
    stuck: Tensor


Groups = dict[Stage[Any], Group]


def deepfool(refill: Refill, judge: Judge, batch_size: int, pixel_budget: int) -> Rounds:
    """Attack until the images run out. As images finish, their slots go to the next ones."""
    stages = plan(judge.settings)
    groups: Groups = {}
    put_back, full_size = deque[Source](), batch_size
    while True:
        sources = [source for group in groups.values() for source in group.batch.clean.sources]
        held = len(sources)
        room = Room(batch_size - held, pixel_budget - sum(source.pixel_count for source in sources), not held)
        if put_back:
            sources += fill(lambda _: put_back.popleft() if put_back else None, room)
        elif room.idle or batch_size > 1:  # a full batch asks too, so that lanes keep their turns
            sources += refill(room)
        if not sources:
            return
        try:
            finished, groups = advance(groups, sources[held:], stages, judge)
        except ImageError as error:
            if len(sources) == 1:
                finished, groups, batch_size = [Outcome(sources[0], "error", str(error), {})], {}, full_size
            else:  # halve the batch until the image that the model fails on is alone
                finished, groups, batch_size = [], {}, len(sources) // 2
                put_back.extendleft(reversed(sources))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(sources) == 1:
                raise UsageError(f"{judge.network.device} has too little free memory for one image") from error
            batch_size = full_size = len(sources) // 2
            log.info("out of memory: going on with a batch size of %d", batch_size)
            put_back.extendleft(reversed(sources))
            finished, groups = [], {}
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
        state = stage.review(part := batch[rows], Rows.join(states))
        done = (stage.done(part, state) | retired[rows]).tolist()
        passing = list(compress(rows, done))
        if staying := [index for index, is_done in enumerate(done) if not is_done]:
            moved[stage] = _step(stage, part[staying], state[staying], probe[[rows[i] for i in staying]], judge)
    return outcomes(batch[passing], judge.settings) if passing else [], moved


def _look(groups: list[Group], newcomers: list[Source], judge: Judge) -> tuple[Batch, Probe]:
    """The groups' images and then the newcomers, through the model and before the judge."""
    seen = [group.batch.point.seen for group in groups]
    if newcomers:
        x = stacked([source.seen for source in newcomers], judge.network.device).permute(0, 3, 1, 2).contiguous()
        seen.append(x)
    probe = Probe.at(judge.network, torch.cat(seen))
    held, parts = len(probe.logits) - len(newcomers), []
    if groups:
        batch, stuck = Batch.join([group.batch for group in groups]), torch.cat([group.stuck for group in groups])
        parts.append(judge(batch, probe.logits[:held], stuck))
    if newcomers:
        parts.append(judge.meet(newcomers, x, probe.logits[held:], probe.activations[held:]))
    return Batch.join(parts), probe


def _step(stage: Stage[Any], batch: Batch, state: Rows, probe: Probe, judge: Judge) -> Group:
    step, state = stage.step(batch, state, probe)
    r, cap = step.r, step.cap
    stuck = ~(r.flatten(1).sum(1) + cap).isfinite()
    r, cap = r.nan_to_num(0, 0, 0), cap.masked_fill(stuck, 0)
    on_grid = judge.settings.on_grid and not stage.in_floats
    writable = on_grid == judge.settings.on_grid
    point = render(batch.clean, r, cap, on_grid, writable, stage.in_own_pixels, judge.spread)
    taken, cost, gains = probe.gradients_taken, batch.cost, batch.gains
    searched = cost.searched if step.searched is None else step.searched
    cost = Cost(cost.iterations + (taken > 0) * stage.iterates, cost.gradients + taken, searched)
    if step.slope:
        rival, w = step.slope
        gains = gains.expecting(
            rival, batch.verdict.leader, batch.verdict.logits, (point.seen - batch.point.seen).mul_(w).sum((1, 2, 3))
        )
    return Group(replace(batch, point=point, survey=step.survey or batch.survey, cost=cost, gains=gains), state, stuck)

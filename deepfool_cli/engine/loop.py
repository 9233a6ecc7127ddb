"""The one loop. Every method, norm, target and format runs through it."""

import logging
from collections import deque
from collections.abc import Callable, Iterator

import torch

from ..errors import UsageError
from ..settings import Settings
from .batch import Batch, Fault, where_true
from .files.render import render
from .files.source import Source
from .methods.fast import Fast
from .methods.fgsm import Fgsm
from .methods.paper import OntoGrid, Paper
from .methods.refine import Refine
from .methods.stage import Stage
from .outcome import Outcome, outcomes
from .verdict import Judge

log = logging.getLogger(__name__)

# take(idle) gives the next image, or None. Unless the loop is idle, None may also mean "none is ready yet".
Take = Callable[[bool], Source | None]


def plan(settings: Settings) -> list[Stage]:
    stages: dict[str, list[Stage]] = {
        "fast": [Fast(settings)],
        "paper": [Paper(settings), OntoGrid(settings), Fast(settings)] if settings.on_grid else [Paper(settings)],
        "fgsm": [Fgsm(settings)],
    }
    return stages[settings.method] + ([Refine(settings)] if settings.refine else [])


def advance(batch: Batch, stages: list[Stage], judge: Judge) -> tuple[list[Outcome], list[Batch]]:
    """One forward pass, then one step for each image that still needs it. Gives the finished and the rest."""
    settings = judge.settings
    probe = judge.network.probe(batch.seen)
    writable = torch.tensor([not (settings.on_grid and stage.in_floats) for stage in stages])
    judge(batch, probe.logits, writable.to(batch.stage.device)[batch.stage])

    batch.stage[batch.fault != Fault.NONE] = len(stages)
    moving = []
    for number, stage in enumerate(stages):
        finished = (batch.stage == number) & stage.finished(batch)
        batch.stage, batch.stage_steps = batch.stage + finished, batch.stage_steps * ~finished
        if len(rows := where_true(batch.stage == number)):
            part = batch[rows]
            stage.step(part, probe[rows])
            part.stage_steps += 1
            render(part, settings.on_grid and not stage.in_floats, judge.spread)
            moving.append(part)
    frozen = where_true(batch.stage == len(stages))
    return outcomes(batch[frozen], settings) if len(frozen) else [], moving


def deepfool(take: Take, judge: Judge, batch_size: int, pixel_budget: int) -> Iterator[list[Outcome]]:
    """Attack until `take` runs out, yielding who finished in each round. Their slots go to the next images."""
    stages = plan(judge.settings)
    moving: list[Batch] = []
    put_back: deque[Source] = deque()
    while True:
        sources = [source for part in moving for source in part.sources]
        held, pixels = len(sources), sum(source.pixel_count for source in sources)
        while len(sources) < batch_size and pixels < pixel_budget:
            if (source := put_back.popleft() if put_back else take(not sources)) is None:
                break
            sources.append(source)
            pixels += source.pixel_count
        if not sources:
            return
        try:
            if newcomers := sources[held:]:
                moving.append(Batch.start(newcomers, judge.settings, judge.rival_count, judge.network.device))
            finished, moving = advance(Batch.join(moving), stages, judge)
        except torch.OutOfMemoryError as error:
            if len(sources) == 1:
                raise UsageError(f"{judge.network.device} has too little free memory for one image") from error
            batch_size = len(sources) // 2
            log.info("out of memory: going on with a batch size of %d", batch_size)
            put_back.extendleft(reversed(sources))
            finished, moving = [], []
        yield finished

"""The methods, one to a file. Each is a list of stages, through which every image passes at its own pace."""

from typing import Any

from ...settings import Settings
from ..spaces.space import Map
from . import fast, fgsm, paper, refine, strongest, surviving, thorough
from .stage import Stage

METHODS = {"fast": fast.stages, "paper": paper.stages, "fgsm": fgsm.stages, "evaluate": thorough.stages}


def plan(settings: Settings, run_each: Map) -> list[Stage[Any]]:
    if settings.survive:
        stages = surviving.stages(settings, run_each)
    else:
        stages = METHODS[settings.method](settings) + ([] if settings.evaluates else refine.stages(settings))
    return strongest.stages(settings, settings.budget, stages, run_each) if settings.budget else stages

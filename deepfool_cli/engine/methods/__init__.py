"""The methods, one to a file. Each is a list of stages, through which every image passes at its own pace."""

from typing import Any

from ...settings import Settings
from ..spaces.space import Map
from . import fast, fgsm, paper, refine, strongest, surviving, thorough
from .stage import Stage

METHODS = {"fast": fast.stages, "paper": paper.stages, "fgsm": fgsm.stages, "evaluate": thorough.stages}


def plan(settings: Settings, run_each: Map) -> list[Stage[Any]]:
    if settings.budget:
        return strongest.stages(settings, settings.budget, run_each)
    if settings.survive:
        return surviving.stages(settings, run_each)
    return METHODS[settings.method](settings) + ([] if settings.evaluates else refine.stages(settings))

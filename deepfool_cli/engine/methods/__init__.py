"""The methods, one to a file. Each is a list of stages, through which every image passes at its own pace."""

from typing import Any

from ...settings import Settings
from . import fast, fgsm, paper, refine, thorough
from .stage import Stage

METHODS = {"fast": fast.stages, "paper": paper.stages, "fgsm": fgsm.stages, "evaluate": thorough.stages}


def plan(settings: Settings) -> list[Stage[Any]]:
    return METHODS[settings.method](settings) + ([] if settings.evaluates else refine.stages(settings))

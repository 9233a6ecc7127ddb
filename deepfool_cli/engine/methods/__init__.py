"""The methods, one to a file. Each is a list of stages, through which every image passes at its own pace."""

from typing import Any

from ...settings import Settings
from .fast import Fast
from .fgsm import Fgsm
from .paper import OntoGrid, Paper
from .refine import Refine
from .stage import Stage


def plan(settings: Settings) -> list[Stage[Any]]:
    methods: dict[str, list[type[Stage[Any]]]] = {
        "fast": [Fast],
        "paper": [Paper, OntoGrid, Fast] if settings.on_grid else [Paper],
        "fgsm": [Fgsm],
    }
    return [stage(settings) for stage in methods[settings.method] + ([Refine] if settings.refine else [])]

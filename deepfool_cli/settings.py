"""The options that decide an attack's result, shared by the command and the API."""

import math
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple, get_args

from .errors import UsageError

Method = Literal["fast", "paper", "fgsm"]
EVALUATE: Final = "evaluate"  # the method of the command of that name
Norm = Literal["2", "inf"]
Size = Literal["original", "model"]
Format = Literal["png", "jpeg", "npy"]

NORM_PREFIXES: dict[str, Norm] = {"l2": "2", "linf": "inf"}
FOLDERS, INDICES = "folders", "indices"  # in place of a file of labels or of class names
DEFAULT_OVERSHOOT = 0.02
DEFAULT_QUALITY = 90
SUFFIXES = {"png": ".png", "jpeg": ".jpg", "npy": ".npy"}


class Radius(NamedTuple):
    norm: str | None  # None applies to every run
    value: float


def norm_named(name: object) -> str:
    """From any of its spellings, such as 2, "L2", math.inf or "Linf"."""
    text = str(name).lower().removesuffix(".0")
    return NORM_PREFIXES.get(text, text)


@dataclass(frozen=True)
class Settings:
    method: Method | Literal["evaluate"] = "fast"
    candidates: int | Literal["all"] = 10
    overshoot: float = DEFAULT_OVERSHOOT
    max_iter: int = 50
    refine: int = 0
    norm: Norm = "2"
    target: str | int | None = None
    size: Size = "original"
    format: Format = "png"
    quality: int = DEFAULT_QUALITY
    white_level: int | None = None
    margin: float = 0.0
    radii: tuple[float, ...] = ()  # those that `evaluate` was asked about; it stops short of any other

    def __post_init__(self) -> None:
        object.__setattr__(self, "radii", tuple(sorted(set(self.radii))))
        for name, kind in (("method", Method), ("norm", Norm), ("size", Size), ("format", Format)):
            if (value := getattr(self, name)) not in get_args(kind) and (name, value) != ("method", EVALUATE):
                raise UsageError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}")
        enough_candidates = isinstance(self.candidates, int) and self.candidates >= 2
        rules = {
            "candidates must be 2 or more, or 'all'": enough_candidates or self.candidates == "all",
            "overshoot must be a number, 0 or more": 0 <= self.overshoot < math.inf,
            "margin must be a number, 0 or more": 0 <= self.margin < math.inf,
            "max-iter must be 1 or more": self.max_iter >= 1,
            "refine must be 0 or more": self.refine >= 0,
            "white-level must be 1 or more": self.white_level is None or self.white_level >= 1,
            "quality must be from 1 to 100": 1 <= self.quality <= 100,
            "format npy holds the model's input, so it cannot have size original": (
                self.format != "npy" or self.size == "model"
            ),
            "method fgsm is a single step, so it cannot be refined": self.method != "fgsm" or not self.refine,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UsageError(rule)

    @classmethod
    def from_options(cls, **options: object) -> Settings:
        """Settings from a user's options, where None means "not given"."""
        given = {name: value for name, value in options.items() if value is not None}
        if "quality" in given and given.get("format") != "jpeg":
            raise UsageError("quality applies only to format jpeg")
        if "overshoot" in given and given.get("method") == "fgsm":
            raise UsageError("method fgsm finds the least step that fools, so it takes no overshoot")
        if "norm" in given:
            given["norm"] = norm_named(given["norm"])
        if given.get("format") == "npy":
            given.setdefault("size", "model")
        return cls(**given)  # type: ignore[arg-type]  # __post_init__ checks the values

    @property
    def evaluates(self) -> bool:
        return self.method == EVALUATE

    @property
    def most_candidates(self) -> int | None:
        """None means all. With no radius at which to try the other classes, an evaluation leaves none out."""
        return None if self.candidates == "all" or (self.evaluates and not self.radii) else self.candidates

    @property
    def on_grid(self) -> bool:
        """Whether results are 8-bit pixels rather than floats."""
        return self.format != "npy"

    @property
    def jpeg_quality(self) -> int | None:
        return self.quality if self.format == "jpeg" else None


class ModelOptions(NamedTuple):
    """Where to find the model, with absolute paths. Two runs may spell one model differently."""

    model: str
    weights: str | None = None
    classes: str | None = None
    resize: Any = None  # these four as a card has them
    crop: Any = None
    mean: Any = None
    std: Any = None


class Request(NamedTuple):
    """All that the user asked for that can change a row."""

    settings: Settings
    options: ModelOptions
    labels: str | None = None  # FOLDERS, or a table's absolute path

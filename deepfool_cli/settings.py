"""The options that decide an attack's result, shared by the command and the API."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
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
SAME_RADIUS = 1e-5  # 8/255 may be typed as 0.0313725
SUFFIXES = {"png": ".png", "jpeg": ".jpg", "npy": ".npy"}


class Radius(NamedTuple):
    norm: str | None  # None applies to every run
    value: float

    @classmethod
    def named(cls, text: str) -> Radius:
        prefix, _, number = text.lower().strip().rpartition(":")
        if not 0 <= (value := _number(number)) < math.inf or prefix not in ("", *NORM_PREFIXES):
            raise UsageError(f"{text!r} is not a radius such as l2:0.5 or linf:8/255")
        return cls(NORM_PREFIXES.get(prefix), value)

    def checked(self) -> Radius:
        """For a search, which needs its norm."""
        if self.norm not in NORM_PREFIXES.values():
            raise UsageError("give each radius its norm, l2 or linf, as in l2:0.5 or linf:8/255")
        if not 0 <= self.value < math.inf:
            raise UsageError(f"a radius must be a number, 0 or more, not {self.value}")
        if self.norm == "inf" and self.value > 1:
            raise UsageError("pixels run from 0 to 1, so write an L∞ radius in grey levels as linf:8/255")
        return self


class Service(NamedTuple):
    """The worst that an upload service may do. None means that it never does that."""

    jpeg: int | None = None  # the least quality
    scale: float | None = None  # the least factor

    @classmethod
    def named(cls, texts: Iterable[str]) -> Service:
        found: dict[str, Any] = {}
        for text in texts:
            kind, _, number = str(text).lower().strip().replace("jpg", "jpeg").partition(":")
            value = _number(number)
            if kind in found:
                raise UsageError(f"survive has {kind} twice; give only the harsher one")
            if not ((kind == "jpeg" and value in range(1, 101)) or (kind == "scale" and 0 < value < 1)):
                raise UsageError(
                    f"survive takes jpeg:Q with Q from 1 to 100, or scale:S with S between 0 and 1, not {text!r}"
                )
            found[kind] = int(value) if kind == "jpeg" else value
        return cls(**found)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{kind}:{value}" for kind, value in self._asdict().items() if value)


@dataclass(frozen=True)
class Mask:
    """Made by data/masks.py. A picture is known by its content, and goes with the run."""

    name: str  # a box, or a picture's size and hash
    png: str | None = field(default=None, compare=False, repr=False)  # in Base64


def _number(text: str) -> float:
    """It may be a fraction. NaN if it is no number."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except ValueError, ZeroDivisionError:
        return math.nan


def numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split(r"[\s,;]+", text.strip("[]() "))]
    except ValueError:
        raise ValueError(f"{text!r} is not a list such as 0.485,0.456,0.406") from None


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
    budget: float | None = None  # the radius of `attack`
    survive: tuple[str, ...] = ()
    mask: Mask | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "radii", tuple(sorted(set(self.radii))))
        object.__setattr__(self, "survive", self.service.names)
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
            "format npy is not a picture, so it cannot survive an upload": self.on_grid or not self.survive,
            "survive has its own search, so it takes no method, candidates or overshoot": (
                not self.survive or self._has_default("method", "candidates", "overshoot")
            ),
        }
        if self.budget is not None:
            rules |= {
                "a radius has its own search, so it takes no method, candidates, overshoot, max-iter or refine": (
                    self._has_default("method", "candidates", "overshoot", "max_iter", "refine")
                ),
                "JPEG coding would take a file beyond its radius; write PNG, and give survive jpeg:Q if it will be "
                "converted": self.format != "jpeg",
                "the radius must be more than 0, and for 8-bit pixels at least 1/255": (
                    self.budget > 0 and (self.budget * 255 * (1 + SAME_RADIUS) >= 1 or not self.on_grid)
                ),
            }
        for rule, holds in rules.items():
            if not holds:
                raise UsageError(rule)

    @classmethod
    def from_options(cls, **options: Any) -> Settings:
        """Settings from a user's options, where None means "not given"."""
        given = {name: value for name, value in options.items() if value is not None}
        if "quality" in given and given.get("format") != "jpeg":
            raise UsageError("quality applies only to format jpeg")
        if "overshoot" in given and given.get("method") == "fgsm":
            raise UsageError("method fgsm finds the least step that fools, so it takes no overshoot")
        if "norm" in given:
            given["norm"] = norm_named(given["norm"])
        if radius := given.pop("radius", None):
            norm, given["budget"] = Radius(radius.norm or given.get("norm"), radius.value).checked()
            if given.setdefault("norm", norm) != norm:
                raise UsageError("the radius is in one norm, and norm names the other; the radius alone is enough")
        if given.get("format") == "npy":
            given.setdefault("size", "model")
        return cls(**given)

    def _has_default(self, *names: str) -> bool:
        return all(getattr(self, name) == getattr(Settings, name) for name in names)

    @property
    def service(self) -> Service:
        return Service.named(self.survive)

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

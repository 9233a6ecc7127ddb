"""What the attack found for one image."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from ..data import encode
from ..data.decode import Picture
from ..settings import Settings, Status
from .batch import Batch, Fault
from .distance import distance
from .files.source import Source
from .norms import NORMS

FAULTS: dict[int, tuple[Status, str]] = {
    Fault.WRONG_LABEL: ("misclassified", "wrong before the attack"),
    Fault.ALREADY_TARGET: ("misclassified", "already in the target class"),
    Fault.BAD_LOGITS: ("error", "the model's logits are NaN or infinite"),
    Fault.BAD_GRADIENT: ("error", "the model's gradient is zero or not finite, so there is no way to step"),
}


@dataclass(frozen=True)
class Outcome:
    source: Source
    status: Status
    message: str | None
    metrics: dict[str, Any]  # by their column in results.csv; one that does not exist is left out
    image: NDArray[Any] | None = None  # H x W x C: uint8, or float32 in [0, 1]
    jpeg: bytes | None = None

    def file(self) -> bytes | None:
        if self.image is None or self.jpeg:
            return self.jpeg
        if self.image.dtype.kind == "f":
            return encode.npy(self.image)
        return encode.png(Picture(self.image, self.source.icc_profile))


def outcomes(batch: Batch, settings: Settings) -> list[Outcome]:
    norm, clean, best = NORMS[settings.norm], batch.clean, batch.best.point
    x, change = clean.x.flatten(1).double(), (best.seen - clean.x).flatten(1).double()
    has_own_file = clean.resized | settings.on_grid
    always = _by_image(
        clean_class=clean.top_class,
        clean_prob=clean.probability,
        iterations=batch.cost.iterations,
        gradients=batch.cost.gradients,
    )
    searches = _by_image(
        fault=batch.verdict.fault,
        reached=distance(clean, batch.point, norm),
        radius=batch.cost.searched,
        least_tie=batch.verdict.least_tie / 255,
        misled=batch.gains.mislead,
    )
    once_fooled = _by_image(
        l2=best.l2.double().where(has_own_file, change.norm(dim=1)) / 255,
        linf=best.linf.double().where(has_own_file, change.abs().amax(1)) / 255,
        l2_model=change.norm(dim=1) / 255,
        linf_model=change.abs().amax(1) / 255,
        rho=norm.of(change) / norm.of(x),
        distance=distance(clean, best, norm),
        adv_class=batch.best.top_class,
        adv_prob=batch.best.probability,
    )
    crops = best.seen.to(torch.uint8) if settings.on_grid else best.seen / 255
    results = []
    for source, metrics, search, found, crop, rendering in zip(
        clean.sources,
        always,
        (_Search(**search) for search in searches),
        once_fooled,
        crops.permute(0, 2, 3, 1).contiguous().cpu().numpy(),
        best.renderings,
        strict=True,
    ):
        least = found["distance"] if found["adv_class"] >= 0 else math.inf
        metrics |= search.findings(least, settings)
        if _is_example(least, settings):
            if found["rho"] == torch.inf:  # the source is all black
                del found["rho"]
            image, jpeg = (rendering.pixels, rendering.data) if rendering else (crop, None)
            image = image / 255 if rendering and not settings.on_grid else image
            results.append(Outcome(source, "fooled", None, metrics | found, image, jpeg))
        elif search.fault:
            answered = search.fault != Fault.BAD_LOGITS or metrics["iterations"]
            results.append(Outcome(source, *FAULTS[search.fault], metrics if answered else {}))
        else:
            limit = "at any ε" if settings.method == "fgsm" else f"within max-iter {settings.max_iter}"
            limit = "within the radius" if settings.radii else limit
            results.append(Outcome(source, "not_fooled", f"not fooled {limit}", metrics))
    return results


def _is_example(least: float, settings: Settings) -> bool:
    return least < math.inf and least <= max(settings.radii, default=math.inf)


class _Search(NamedTuple):
    """How one image's search ended."""

    fault: int
    reached: float  # the distance of its last point
    radius: float  # the last one that it kept within, or 0
    least_tie: float
    misled: int

    def findings(self, least: float, settings: Settings) -> dict[str, Any]:
        """`searched` and `gradient_check`, given the least distance at which the image was fooled."""
        if least <= min(settings.radii, default=0):  # broken at every radius, so nothing is claimed for it
            return {}
        if self.fault in (Fault.BAD_GRADIENT, Fault.BAD_LOGITS) and least < math.inf:
            return {"gradient_check": "interrupted"}
        if self.fault:
            return {"gradient_check": "flat"} if self.fault == Fault.BAD_GRADIENT else {}
        survived = self.radius if self.radius < least else 0
        marks = {
            "misled": self.misled,
            "lost": settings.evaluates and least == math.inf,  # with no bound, a sound search never fails
            "tied": 0 < survived >= self.least_tie,
        }
        found = {"gradient_check": next((mark for mark, applies in marks.items() if applies), None)}
        if settings.radii or least == math.inf:
            return found | {"searched": survived if settings.radii else self.reached}
        return found


def _by_image(**columns: torch.Tensor) -> list[dict[str, Any]]:
    """In one trip from the device."""
    kinds = [float if column.is_floating_point() else int for column in columns.values()]
    rows = torch.stack([column.double() for column in columns.values()], 1).tolist()
    return [{name: kind(value) for name, kind, value in zip(columns, kinds, row, strict=True)} for row in rows]

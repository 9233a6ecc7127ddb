"""What the attack found for one image."""

import math
from typing import Any, NamedTuple

import torch

from ..data import encode
from ..data.decode import Picture
from ..results.rows import Row, Status
from ..settings import Settings
from .batch import Batch, Fault
from .judge import Judge

FAULTS: dict[int, tuple[Status, str]] = {
    Fault.WRONG_LABEL: ("misclassified", "wrong before the attack"),
    Fault.ALREADY_TARGET: ("misclassified", "already in the target class"),
    Fault.BAD_LOGITS: ("error", "the model's logits are NaN or infinite"),
    Fault.BAD_GRADIENT: ("error", "the model's gradient is zero or not finite, so there is no way to step"),
}


class Outcome(NamedTuple):
    ticket: int
    row: Row
    example: Picture | None = None  # uint8, or float32 in [0, 1]
    jpeg: bytes | None = None

    @classmethod
    def error(cls, ticket: int, error: Exception, label: int | None = None) -> Outcome:
        return cls(ticket, Row(status="error", message=str(error), label=label))

    def file(self) -> bytes | None:
        if self.example is None or self.jpeg:
            return self.jpeg
        return encode.npy(self.example.pixels) if self.example.pixels.dtype.kind == "f" else encode.png(self.example)


class _Ending(NamedTuple):
    """How one image's search ended."""

    fault: int
    reached: float  # the distance of its last point
    radius: float  # the last one that it kept within, or 0
    least_tie: float
    misled: int


def outcomes(batch: Batch, judge: Judge) -> list[Outcome]:
    settings, space, norm, names = judge.settings, judge.space, judge.norm, judge.class_names
    clean, best = batch.clean, batch.best.point
    x, change = clean.x.flatten(1).double(), (best.seen - clean.x).flatten(1).double()
    has_own_file = clean.resized | space.on_grid
    answers = _by_image(
        clean_class=clean.top_class,
        clean_prob=clean.probability,
        iterations=batch.cost.iterations,
        gradients=batch.cost.gradients,
    )
    endings = _by_image(
        fault=batch.verdict.fault,
        reached=space.distance(clean, batch.point),
        radius=batch.cost.searched,
        least_tie=batch.verdict.least_tie / 255,
        misled=batch.gains.mislead,
    )
    examples = _by_image(
        l2=best.l2.double().where(has_own_file, change.norm(dim=1)) / 255,
        linf=best.linf.double().where(has_own_file, change.abs().amax(1)) / 255,
        l2_model=change.norm(dim=1) / 255,
        linf_model=change.abs().amax(1) / 255,
        rho=norm.of(change) / norm.of(x),
        distance=space.distance(clean, best),
        adv_class=batch.best.top_class.where(judge.is_result(batch.best), -1),
        adv_prob=batch.best.probability,
    )
    crops = (best.seen.to(torch.uint8) if space.on_grid else best.seen / 255).permute(0, 2, 3, 1).cpu().numpy()

    found = []
    for index, (source, file) in enumerate(zip(clean.sources, best.renderings, strict=True)):
        answer, ending, example = answers[index], _Ending(**endings[index]), examples[index]
        least = example["distance"] if example["adv_class"] >= 0 else math.inf
        row = Row(label=source.label, clean_name=names[answer["clean_class"]], **answer)
        row = _with_evidence(row, ending, least, settings)
        if least < math.inf and least <= max(settings.radii, default=math.inf):
            example["rho"] = None if example["rho"] == math.inf else example["rho"]  # the source is all black
            row = row._replace(status="fooled", adv_name=names[example["adv_class"]], **example)
            pixels, jpeg = crops[index].copy(), None  # a view would hold on to its whole batch
            if file:
                pixels, jpeg = file.pixels if space.on_grid else file.pixels / 255, file.data
            found.append(Outcome(source.ticket, row, Picture(pixels, source.picture.icc_profile), jpeg))
        else:
            found.append(Outcome(source.ticket, _unfooled(row, ending.fault, settings)))
    return found


def _with_evidence(row: Row, ending: _Ending, least: float, settings: Settings) -> Row:
    """With `searched` and `gradient_check`, given the least distance at which the image was fooled."""
    if least <= min(settings.radii, default=0):  # broken at every radius, so nothing is claimed for it
        return row
    if ending.fault in (Fault.BAD_GRADIENT, Fault.BAD_LOGITS) and least < math.inf:
        return row._replace(gradient_check="interrupted")
    if ending.fault:
        return row._replace(gradient_check="flat") if ending.fault == Fault.BAD_GRADIENT else row
    survived = ending.radius if ending.radius < least else 0
    marks = {
        "misled": ending.misled,
        # The first stages ignore the radii, so sound gradients lead to an example, unless a mask leaves none.
        "lost": settings.evaluates and not settings.mask and least == math.inf,
        "tied": survived > 0 and ending.least_tie <= survived,
    }
    row = row._replace(gradient_check=next((mark for mark in marks if marks[mark]), None))
    if settings.radii:
        return row._replace(searched=survived)
    # Inside a mask, the approach can pass an example by on its way to black and white, so its reach shows nothing.
    return row._replace(searched=ending.reached) if least == math.inf and not settings.mask else row


def _unfooled(row: Row, fault: int, settings: Settings) -> Row:
    if fault == Fault.BAD_LOGITS and not row.iterations:  # so it has no clean answer either
        row = Row(label=row.label)
    limit = "at any ε" if settings.method == "fgsm" else f"within max-iter {settings.max_iter}"
    limit = "within the radius" if settings.radii or settings.budget else limit
    status, message = FAULTS.get(fault, ("not_fooled", f"not fooled {limit}"))
    return row._replace(status=status, message=message)


def _by_image(**columns: torch.Tensor) -> list[dict[str, Any]]:
    """In one trip from the device."""
    kinds = [float if column.is_floating_point() else int for column in columns.values()]
    rows = torch.stack([column.double() for column in columns.values()], 1).tolist()
    return [{name: kind(value) for name, kind, value in zip(columns, kinds, row, strict=True)} for row in rows]

"""What a service may do to a picture that is sent to it: shrink it, save it again as an ordinary JPEG, or both."""

import io
from typing import NamedTuple

from PIL import Image

from ..errors import ImageError, failing_as
from ..settings import Service

FILTERS = ("bilinear", "bicubic", "lanczos")
USUAL_BEST_QUALITY = 95
RANDOM_NUMBERS = 4  # that `drawn` takes


class Upload(NamedTuple):
    quality: int | None = None
    factor: float = 1
    filter: str = FILTERS[0]

    def __call__(self, image: Image.Image) -> Image.Image:
        image = image.resize(self.size(*image.size), Image.Resampling[self.filter.upper()])
        if not self.quality:
            return image
        with failing_as(ImageError, "it cannot be saved as a JPEG", OSError):
            image.save(file := io.BytesIO(), "JPEG", quality=self.quality, subsampling="4:2:0")
        return Image.open(file)

    def size(self, one_side: int, other_side: int) -> tuple[int, int]:
        return max(1, round(one_side * self.factor)), max(1, round(other_side * self.factor))

    def __str__(self) -> str:
        steps = [f"shrunk to {self.factor:.3g} ({self.filter})"] * (self.factor < 1)
        return " and ".join(steps + [f"saved as a JPEG of quality {self.quality}"] * bool(self.quality))


def promised(service: Service) -> list[Upload]:
    """The fixed set, which is part of the promise in docs/attack.md."""
    qualities, shrinks = [], []
    if least := service.jpeg:
        qualities = [least + step * max(0, USUAL_BEST_QUALITY - least) // 5 for step in range(6)]
    if factor := service.scale:
        factors = [factor + step * (1 - factor) / 4 for step in (0, 0, 0, 1, 2, 3)]
        shrinks = list(zip(factors, FILTERS * 2, strict=True))
    both = [Upload(quality, *shrink) for quality, shrink in zip(qualities, shrinks, strict=False)]
    every = 2 if both else 1
    alone = [*map(Upload, qualities[::every]), *(Upload(None, *shrink) for shrink in shrinks[::every])]
    return list(dict.fromkeys(both + alone))


def drawn(service: Service, numbers: list[float]) -> Upload:
    """From numbers that are spread evenly from 0 to 1, where 0 is the harshest. A service that does both shrinks
    half of its pictures."""
    kind, for_quality, for_factor, for_filter = numbers
    upload = Upload()
    if least := service.jpeg:
        upload = Upload(least + int(for_quality * max(1, USUAL_BEST_QUALITY + 1 - least)))
    if service.scale and not (service.jpeg and kind >= 0.5):
        factor = service.scale + for_factor * (1 - service.scale)
        upload = Upload(upload.quality, factor, FILTERS[int(for_filter * len(FILTERS))])
    return upload

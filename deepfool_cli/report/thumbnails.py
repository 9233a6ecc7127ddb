"""Small pictures of a row's source, its output, and the difference between them."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageChops, ImageOps

from ..errors import ImageError
from ..images.decode import open_image, read, to_pillow
from ..images.preprocessing import Preprocessing
from ..results import Row, StoredRun, inside

SIDE = 160


def triptych(run: StoredRun, row: Row) -> list[Image.Image | None]:
    """At full size. Each is None if its files cannot be read."""
    preprocessing = Preprocessing.from_json(run.manifest["model"]["preprocessing"])
    source = output = change = None
    with suppress(ImageError):
        source = read(row["input"], preprocessing.channels, run.settings.white_level).pixels
        source = preprocessing.view(source) if run.settings.size == "model" else source
    if path := row["output"] and inside(run.folder, row["output"]):
        with suppress(OSError, ValueError, EOFError):
            output = read(path, preprocessing.channels).pixels if run.settings.on_grid else np.load(path) * 255

    pictures = [None if pixels is None else to_pillow(_eight_bits(pixels)) for pixels in (source, output)]
    if source is not None and output is not None and pictures[0] and pictures[1] and source.shape == output.shape:
        if run.settings.on_grid:
            change = ImageChops.difference(pictures[0], pictures[1])
        else:
            change = to_pillow(_eight_bits((size := np.abs(output - source)) * (255 / (size.max() or 1))))
    return [*pictures, change and amplified(change)]


def amplified(image: Image.Image) -> Image.Image:
    """Scaled so that the largest value is full brightness."""
    largest = max(level % 256 for level, count in enumerate(image.histogram()) if count)
    return image.point(lambda level: min(255, round(level * 255 / (largest or 1))))


def thumbnails(run: StoredRun, row: Row) -> list[bytes | None]:
    source, output, change = (picture and _shrunk(picture) for picture in triptych(run, row))
    # Shrinking averages sparse changes towards black, so they are brightened again.
    change = change and amplified(change).point(lambda level: round(255 * (level / 255) ** 0.6))
    return [_webp(picture) if picture else None for picture in (source, output, change)]


def pixel_count(row: Row) -> int:
    with suppress(ImageError), open_image(row["input"]) as image:
        return image.width * image.height
    return 0


def _eight_bits(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.uint8 else np.rint(values).astype(np.uint8)


def _shrunk(image: Image.Image) -> Image.Image:
    return image if max(image.size) <= SIDE else ImageOps.contain(image, (SIDE, SIDE), Image.Resampling.BOX)


def _webp(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "WEBP", quality=70, lossless=max(image.size) <= 64, method=2)
    return file.getvalue()

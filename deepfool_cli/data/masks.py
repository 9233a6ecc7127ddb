"""The region that may change: a box, or the white of a picture that is stretched to each input's size."""

import base64
import hashlib
import io
import math
import re
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import ImageError, UsageError, failing_as
from ..settings import Mask, Settings, numbers
from .decode import decode, file_bytes, open_image
from .preprocessing import Preprocessing

Region = NDArray[np.bool]  # H x W x 1, or 1 x 1 x 1 for the whole picture

EVERYWHERE = np.ones((1, 1, 1), bool)
NUMBERS = re.compile(r"[-+\de.,;\s()\[\]]+")
BOX = "LEFT,TOP,RIGHT,BOTTOM, in pixels as in 0,0,100,80 or in shares of each side as in 0,0,0.5,1.0"


def named(text: str) -> Mask:
    """From a box, or a picture's path."""
    if NUMBERS.fullmatch(text):
        return _of_box(text)
    with failing_as(UsageError, f"the mask {text}", ImageError), open_image(file_bytes(text)) as image:
        return of_image(image)


def of_image(image: Image.Image) -> Mask:
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise UsageError("the mask has transparent parts, which could mean inside or outside; make it white on black")
    return of_array(decode(image, 1).pixels[..., 0])


def of_array(values: NDArray[Any]) -> Mask:
    """From 0 to 255, or from 0 to 1 as segmentation tools write them."""
    inside = values >= (128 if values.max(initial=0) > 1 else 0.5)
    if not inside.any():
        raise UsageError("the mask has no white, nor any grey of 128 or more, so nothing could change")
    file = io.BytesIO()
    Image.fromarray(inside).save(file, "PNG")
    digest = hashlib.sha256(np.packbits(inside)).hexdigest()[:12]
    height, width = inside.shape
    return Mask(f"{width} x {height} picture {digest}", base64.b64encode(file.getvalue()).decode())


def _of_box(text: str) -> Mask:
    try:
        left, top, right, bottom = box = numbers(text)
    except ValueError:
        left = top = right = bottom = 0
    if not (0 <= left < right < math.inf and 0 <= top < bottom < math.inf):
        raise UsageError(f"the mask {text} is not {BOX}")
    in_shares = "." in text and max(box) <= 1
    return Mask(",".join(str(edge if in_shares else round(edge)) for edge in box))


@lru_cache(maxsize=2)
def region(mask: Mask | None, height: int, width: int) -> Region:
    if not mask:
        return EVERYWHERE
    if mask.png:
        with open_image(base64.b64decode(mask.png)) as image:
            return np.array(image.resize((width, height), Image.Resampling.NEAREST))[..., None] != 0
    edges = zip(mask.name.split(","), (width, height) * 2, strict=True)
    left, top, right, bottom = (round(float(edge) * side) if "." in mask.name else int(edge) for edge, side in edges)
    inside = np.zeros((height, width, 1), bool)
    inside[top:bottom, left:right] = True
    return inside


def least_cover(settings: Settings) -> float:
    """For a pixel of a crop to change. An attack promises to keep inside, and an evaluation must not fall short."""
    return 0.5 if settings.evaluates else 1


def covered(inside: Region, preprocessing: Preprocessing) -> NDArray[np.floating]:
    """For each pixel of the model's input, the share of it that comes from inside."""
    white = (inside * np.uint8(255)).repeat(preprocessing.channels, 2)
    return np.rint(preprocessing.view(white)[..., :1]).clip(0, 255) / 255

"""The region that may change: a box, or the white of a picture that is stretched to each input's size."""

import base64
import hashlib
import io
import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import ImageError, UsageError, failing_as
from ..settings import Mask
from .decode import decode, file_bytes, open_image
from .preprocessing import Preprocessing

Region = NDArray[np.bool]  # H x W x 1, or 1 x 1 x 1 for the whole picture

EVERYWHERE = np.ones((1, 1, 1), bool)
NUMBERS = re.compile(r"[-+\d.,;\s()\[\]]+")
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
    return of_array(decode(image, 1).pixels[..., 0] >= 128)


def of_array(inside: NDArray[np.bool]) -> Mask:
    if not inside.any():
        raise UsageError("the mask has no white, so nothing could change")
    file = io.BytesIO()
    Image.fromarray(inside).save(file, "PNG")
    digest = hashlib.sha256(np.packbits(inside)).hexdigest()[:12]
    height, width = inside.shape
    return Mask(f"{width} x {height} picture {digest}", base64.b64encode(file.getvalue()).decode())


def _of_box(text: str) -> Mask:
    in_shares = "." in text
    with failing_as(UsageError, f"the mask {text} is not {BOX}", ValueError):
        left, top, right, bottom = box = [
            float(edge) if in_shares else int(edge) for edge in re.split(r"[\s,;]+", text.strip("[]() "))
        ]
    if not (0 <= left < right and 0 <= top < bottom) or (in_shares and max(box) > 1):
        raise UsageError(f"the mask {text} is not {BOX}")
    return Mask(",".join(map(str, box)))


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


def covered(inside: Region, preprocessing: Preprocessing) -> NDArray[np.floating]:
    """For each pixel of the model's input, the share of it that comes from inside."""
    white = (inside * np.uint8(255)).repeat(preprocessing.channels, 2)
    return np.rint(preprocessing.view(white)[..., :1]).clip(0, 255) / 255

"""From more than 8 bits a value to 8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from ..errors import ImageError

WHITE = 65535
TOO_DARK = WHITE // 4  # data of 14 bits or fewer, kept in 16, never gets above this
WHITE_IS_ZERO = 0  # a TIFF's PhotometricInterpretation


def deep_grey(image: Image.Image, white_level: int | None) -> Image.Image:
    """For Pillow's modes I, I;16 and F."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    (bits, *_) = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))
    usual_white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        values = (white_level or usual_white) - values.astype(np.float32)
    grey = Image.fromarray(_scaled(values, usual_white, white_level))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def deep_colour(high: Image.Image, low: Image.Image, white_level: int | None) -> Image.Image:
    """From the high and the low bytes of 16-bit colour. Alpha always has its full range."""
    pixels = np.array(high)
    pixels[..., :3] = _scaled(256.0 * pixels[..., :3] + np.asarray(low)[..., :3], WHITE, white_level)
    return Image.fromarray(pixels)


def has_low_bytes(image: Image.Image) -> bool:
    """Whether it is 16-bit colour, of which Pillow reads only the high bytes. Ask before it is loaded."""
    tiles = getattr(image, "tile", None)
    return bool(tiles) and image.mode in ("RGB", "RGBA") and any(raw in str(tiles) for raw in _OTHER_BYTE)


def with_low_bytes(image: Any) -> Image.Image:
    """An image that is not yet loaded, set to read each value in the opposite byte order."""

    def swapped(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return (swapped(arguments[0]), *arguments[1:])
        return arguments[:-4] + _OTHER_BYTE[arguments[-4:]]

    image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
    return image


_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if np.little_endian else ";16L"}


def _scaled(values: NDArray[Any], usual_white: int, white_level: int | None) -> NDArray[np.uint8]:
    white, largest = white_level or usual_white, values.max()
    if not (values.min() >= 0 and largest <= white):
        raise ImageError(f"its values lie outside 0 to {white}; give the one that means white with --white-level")
    if not white_level and white == WHITE and 0 < largest <= TOO_DARK:
        raise ImageError(
            f"its 16-bit values reach only {largest:.0f}, so it would be nearly black; "
            f"give the one that means white with --white-level, such as 4095 for 12 bits or {WHITE} for 16"
        )
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)

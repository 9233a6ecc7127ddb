"""From a file to upright 8-bit pixels."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from ..disk import extension
from ..errors import ImageError, reason
from . import depth
from .kinds import CAMERA_RAW, why_not_an_image

MAX_PIXELS = 120_000_000
MAX_ASPECT = 100
# Naming the formats keeps a stray file from the likes of Pillow's EPS reader, which runs Ghostscript.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
LUMA = (0.299, 0.587, 0.114)  # as Pillow makes grey
DNG_VERSION = 50706  # a TIFF tag

# By EXIF orientation. Pillow's exif_transpose also rewrites the EXIF block, and fails on a camera's odd tags.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Pixels = NDArray[np.uint8]  # H x W x C
Content = bytes | NDArray[Any]  # an image file, or H x W x C grey levels from an array

pi_heif.register_heif_opener()


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    icc_profile: bytes | None = None


def to_pillow(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def to_pixels(image: Image.Image) -> Pixels:
    return np.atleast_3d(np.array(image))


def read(data: Content, channels: int, white_level: int | None = None) -> Picture:
    if not isinstance(data, bytes):
        return _of_levels(data, channels)
    with open_image(data) as image, _as_image_error():
        # A look at the low bytes costs a second decode, so a picture that is plainly bright enough goes without.
        if depth.has_low_bytes(image) and (white_level or np.asarray(image)[..., :3].max() <= depth.TOO_DARK >> 8):
            colour = depth.deep_colour(image, depth.with_low_bytes(open_image(data)), white_level)
            colour.info = image.info
            return decode(colour, channels)
        return decode(image, channels, white_level)


def _of_levels(levels: NDArray[Any], channels: int) -> Picture:
    if levels.dtype == np.uint8:
        return decode(to_pillow(levels), channels)
    if levels.shape[2] > channels:
        levels = (levels @ np.array(LUMA, np.float32))[..., None].clip(0, 255)
    return Picture(levels.repeat(channels // levels.shape[2], 2))


def file_bytes(path: str) -> bytes:
    """Pillow would map an uncompressed file into memory, and then scrambles a TIFF that is on its side."""
    with open_image(path), _as_image_error():  # so that a huge file of another kind is never read
        return Path(path).read_bytes()


def open_image(source: str | bytes | IO[bytes]) -> Image.Image:
    """Read only the header of a path or of a file's bytes, and refuse a picture past the limits."""
    with _as_image_error():
        if isinstance(source, str):
            _check_regular_file(source)
        try:  # TGA has no signature, so it comes last
            image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=(*FORMATS, "TGA"))
        except UnidentifiedImageError as error:
            raise ImageError(why_not_an_image(_start_of(source))) from error
    try:
        if DNG_VERSION in getattr(image, "tag_v2", ()) or (isinstance(source, str) and extension(source) in CAMERA_RAW):
            raise ImageError("a camera's RAW file, of which only the preview can be read; export it first")
        check_limits(*image.size)
    except ImageError:
        image.close()
        raise
    return image


def _start_of(source: str | bytes | IO[bytes]) -> bytes:
    if not isinstance(source, str):
        return source if isinstance(source, bytes) else b""
    with open(source, "rb") as file:
        return file.read(16)


def pixel_count(data: Content) -> int:
    """From the header, or 0 if that cannot be read."""
    if not isinstance(data, bytes):
        return data.shape[0] * data.shape[1]
    with suppress(ImageError), open_image(data) as image:
        return image.width * image.height
    return 0


def check_limits(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width} x {height} is past the limit of {MAX_PIXELS // 10**6} megapixels")
    if max(width, height) > MAX_ASPECT * min(width, height) or not width:
        raise ImageError(f"{width} x {height} is past the limit of {MAX_ASPECT}:1 between the sides")


def decode(image: Image.Image, channels: int, white_level: int | None = None) -> Picture:
    """The picture as a viewer shows it, in RGB or grey."""
    mode, colour_space = ("L", b"GRAY") if channels == 1 else ("RGB", b"RGB ")
    with _as_image_error():
        image.load()
        profile = image.info.get("icc_profile") or b""
        turn = _turn(image)
        if image.mode.startswith(("I", "F")):
            image = depth.deep_grey(image, white_level)
        if turn is not None:
            image = image.transpose(turn)
        if image.mode == "CMYK" and profile[16:20] == b"CMYK":
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        pixels = to_pixels(image if image.mode == mode else image.convert(mode))
    return Picture(pixels, profile if profile[16:20] == colour_space else None)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers show a picture whose EXIF block is damaged as it is stored
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _check_regular_file(path: str) -> None:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise ImageError("the folder cannot be listed")
    if not stat.S_ISREG(status.st_mode):
        raise ImageError("not a regular file")
    if status.st_size == 0:
        raise ImageError("the file is empty")


@contextmanager
def _as_image_error() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"past the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # decoders report damaged data with a dozen exception types
        raise ImageError(f"cannot be read: {reason(error)}") from error

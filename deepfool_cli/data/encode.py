"""From pixels to the bytes of a file. The colour profile is the only metadata written."""

import io
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import PngImagePlugin

from .decode import Picture, to_pillow

MAX_JPEG_SIDE = 65_500


def png(picture: Picture) -> bytes:
    if len(picture.icc_profile or b"") >= PngImagePlugin.MAX_TEXT_CHUNK:  # Pillow would refuse to open the file
        picture = Picture(picture.pixels)
    # Run-length matching at level 1 is several times quicker than the default, for a few percent in size.
    return _save(picture, "PNG", compress_level=1, compress_type=zlib.Z_RLE)


def jpeg(picture: Picture, quality: int) -> bytes:
    # Full-resolution colour stays nearer the source, and decoders differ in how they upsample the other kind.
    return _save(picture, "JPEG", quality=quality, subsampling="4:4:4")


def npy(values: NDArray[Any]) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(values, dtype=np.float32))
    return file.getvalue()


def _save(picture: Picture, kind: str, **options: object) -> bytes:
    file = io.BytesIO()
    to_pillow(picture.pixels).save(file, kind, icc_profile=picture.icc_profile, **options)
    return file.getvalue()

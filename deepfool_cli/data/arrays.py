"""NumPy's .npy and .npz files. Nothing is unpickled, and images are read one at a time."""

import io
import math
import re
import zipfile
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError, some_of
from .decode import Content, check_limits
from .inputs import Dataset
from .layout import channel_axis, channels_last, check_values, whole_if_possible

LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
CHUNK_VALUES = 1 << 22


class _Array(NamedTuple):
    file: IO[bytes]
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def open(cls, file: IO[bytes]) -> _Array:
        formats = np.lib.format
        header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
        shape, by_columns, dtype = header(file)
        if by_columns and not dtype.hasobject:  # each image is then spread over the whole file
            whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return cls(io.BytesIO(whole.tobytes()), 0, shape, dtype)
        return cls(file, file.tell(), shape, dtype)

    def rows(self, first: int, count: int) -> NDArray[Any]:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.file.seek(self.start + first * size)
        return np.frombuffer(self.file.read(count * size), self.dtype).reshape(count, *self.shape[1:])


class Arrays(Dataset):
    def __init__(self, path: str, chosen: str | None) -> None:
        super().__init__()
        if path.lower().endswith(".npz"):
            archive = zipfile.ZipFile(path)
            names = (name for name in archive.namelist() if name.endswith(".npy"))
            arrays = {name.removesuffix(".npy"): _Array.open(archive.open(name)) for name in names}
        else:
            arrays = {"": _Array.open(open(path, "rb"))}  # noqa: SIM115
        name = _images_among(arrays, chosen, path)
        self._images, subject = arrays[name], f"{path}:{name}" if name else path
        if self._images.dtype.hasobject:
            raise UsageError(f"{subject} holds pickled objects, which are never loaded; save one array of pixels")
        self._axis = channel_axis(self._images.shape, subject)
        count, *sides = (side for axis, side in enumerate(self._images.shape) if axis != self._axis)
        check_limits(*sides[::-1])
        step = max(1, CHUNK_VALUES // math.prod(sides))
        for first in range(0, count if self._images.dtype.kind == "f" else min(count, 1), step):
            check_values(self._images.rows(first, min(step, count - first)), subject)

        labels = _labels_among(arrays, name, count, path) or [None] * count
        self.members = {str(index): label for index, label in enumerate(labels)}

    def read(self, member: str) -> Content:
        (pixels,) = channels_last(self._images.rows(int(member), 1), self._axis)
        return pixels if pixels.dtype == np.uint8 else whole_if_possible(255 * pixels.astype(np.float32))


def _images_among(arrays: dict[str, _Array], chosen: str | None, path: str) -> str:
    if chosen in arrays:
        return chosen
    names = [name for name, array in arrays.items() if len(array.shape) >= 3 or len(arrays) == 1]
    if len(names) == 1 and not chosen:
        return names[0]
    listed = some_of((f"{name} ({' x '.join(map(str, array.shape))})" for name, array in arrays.items()), 8)
    raise UsageError(f"{path} holds {listed or 'no arrays'}; name the images, as in {path}:{[*names, 'NAME'][0]}")


def _labels_among(arrays: dict[str, _Array], images: str, count: int, path: str) -> list[Any]:
    def words(name: str) -> set[str]:
        return set(re.split(r"[\W_]+", name.lower()))

    tables = {name: array for name, array in arrays.items() if array.shape[:1] == (count,) and len(array.shape) <= 2}
    indices = {name for name, array in tables.items() if math.prod(array.shape) == count and array.dtype.kind in "iu"}
    worded = {name for name in tables if words(name) & LABEL_WORDS}
    names = sorted(indices | worded)
    # x_test goes with y_test rather than with y_train, and with labels rather than with ids or label_names.
    for preferred in ({name for name in names if words(name) & words(images)}, worded, LABEL_WORDS, indices):
        names = [name for name in names if name in preferred] or names
    if len(names) > 1:
        raise UsageError(f"{path}: any of {some_of(names)} may be the labels; call that one `labels`")
    return _as_labels(arrays[names[0]], f"{path}:{names[0]}") if names else []


def _as_labels(array: _Array, subject: str) -> list[Any]:
    """From indices, which may be stored as floats, or from names or one-hot rows."""
    if array.dtype.kind in "biufUS":
        values = array.rows(0, array.shape[0]).reshape(array.shape[0], -1)
        if values.dtype.kind in "US":
            if values.shape[1] == 1:
                return values[:, 0].astype(str).tolist()
        elif values.shape[1] == 1 and (np.isfinite(values) & (values == np.floor(values))).all():
            return [int(label) if label >= 0 else None for label in values[:, 0].tolist()]
        elif np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            return values.argmax(1).tolist()
    raise UsageError(f"{subject} must hold one class for each image, as an index, a name or a one-hot row")

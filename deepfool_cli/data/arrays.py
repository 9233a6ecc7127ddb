"""NumPy's .npy and .npz files. Nothing is unpickled, and images are read one at a time."""

import io
import math
import os
import zipfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UsageError, some_of
from .decode import Content, check_limits
from .inputs import Dataset, Labels
from .layout import channel_axis, channels_last, check_values, whole_if_possible
from .own_labels import Column, as_labels, choose, not_one_each

CHUNK_VALUES = 1 << 22


class _Array:
    """Only its header is read until its rows are wanted."""

    def __init__(self, file: IO[bytes], file_size: int, title: str) -> None:
        formats = np.lib.format
        header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
        self.shape, self._by_columns, self.dtype = header(file)
        self.title, self.size = title, math.prod(self.shape)
        self._file, self._start = file, file.tell()
        if not self.dtype.hasobject and file_size < (whole := self._start + self.size * self.dtype.itemsize):
            raise UsageError(f"{title} is cut short: it has {file_size} of its {whole} bytes")

    @property
    def shape_in_words(self) -> str:
        return " x ".join(map(str, self.shape))

    def has_rows(self, count: int) -> bool:
        """Also if it lies on its side, as 1 x N."""
        return self.shape[0] == count or self.shape == (1, count)

    def rows(self, first: int, count: int) -> NDArray[Any]:
        if self.dtype.hasobject:
            raise UsageError(f"{self.title} holds pickled objects, which are never loaded; save it as a plain array")
        if self._by_columns:  # each image is then spread over the whole file
            whole = np.frombuffer(self._file.read(), self.dtype, self.size).reshape(self.shape, order="F")
            self._file, self._start, self._by_columns = io.BytesIO(whole.tobytes()), 0, False
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + first * size)
        return np.frombuffer(self._file.read(count * size), self.dtype).reshape(count, *self.shape[1:])


class Arrays(Dataset):
    def __init__(self, path: str, chosen: str | None) -> None:
        super().__init__(path)
        self._arrays = _arrays_in(path)
        self._name = _images_among(self._arrays, chosen, path)
        self._images = images = self._arrays[self._name]
        if not images.size:
            raise UsageError(f"{images.title} holds no images")
        images.rows(0, 0)  # pickled objects have no telling shape, so they are refused first
        self._axis = channel_axis(images.shape, images.title)
        count, *sides = (side for axis, side in enumerate(images.shape) if axis != self._axis)
        check_limits(*sides[::-1])
        step = max(1, CHUNK_VALUES // math.prod(sides))
        for first in range(0, count if images.dtype.kind == "f" else 1, step):
            check_values(images.rows(first, min(step, count - first)), images.title)
        self.members = dict.fromkeys(map(str, range(count)))

    def _read(self, member: str) -> Content:
        (pixels,) = channels_last(self._images.rows(int(member), 1), self._axis)
        return pixels if pixels.dtype == np.uint8 else whole_if_possible(255 * pixels.astype(np.float32))

    def _labels(self) -> Labels:
        count = len(self.members)
        columns = [
            Column(name, array.has_rows(count), array.size == count and array.dtype.kind in "iu")
            for name, array in self._arrays.items()
            if name != self._name and len(array.shape) in (1, 2)
        ]
        if not (name := choose(columns, self._name, self.path)):
            return Labels()
        if not (array := self._arrays[name]).has_rows(count):
            raise not_one_each(array.title, f"its shape is {array.shape_in_words} for {count} images")
        values = array.rows(0, array.shape[0]).reshape(count, -1)
        if values.shape[1] == 1:
            values = values[:, 0].astype(str) if values.dtype.kind == "S" else values[:, 0]
        elif values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            values = values.argmax(1)
        return Labels(
            f"the array {name}", dict(zip(self.members, as_labels(values.tolist(), array.title), strict=True))
        )


def _arrays_in(path: str) -> dict[str, _Array]:
    if not path.lower().endswith(".npz"):
        return {"": _Array(open(path, "rb"), os.path.getsize(path), path)}
    archive = zipfile.ZipFile(path)
    entries = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
    if not entries:
        raise UsageError(f"{path} holds no arrays")
    return {name: _Array(archive.open(entry), entry.file_size, f"{path}:{name}") for name, entry in entries.items()}


def _images_among(arrays: dict[str, _Array], chosen: str | None, path: str) -> str:
    if chosen in arrays:
        return chosen
    names = [name for name, array in arrays.items() if len(array.shape) >= 3 or len(arrays) == 1]
    if len(names) == 1 and not chosen:
        return names[0]
    listed = some_of((f"{name} ({array.shape_in_words})" for name, array in arrays.items()), 8)
    raise UsageError(f"{path} holds {listed}; name the images, as in {path}:{[*names, 'NAME'][0]}")

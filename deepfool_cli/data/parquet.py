"""Parquet files, as Hugging Face stores image data sets."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import ImageError, UsageError, some_of
from .decode import pixel_count
from .inputs import Dataset, Labels, NoImagesError
from .own_labels import Column, as_labels, choose

ROWS_AT_ONCE = 32
BUFFER_BYTES = 1 << 20


class Parquet(Dataset):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise UsageError(f"{path} needs pyarrow: pip install pyarrow") from error
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)
        schema, about = self._file.schema_arrow, self._file.metadata
        columns = [field.name for field in schema if "binary" in str(field.type)]
        no_images = NoImagesError(
            f"{path} holds no images in its columns {some_of(schema.names, 8)}; "
            "if it has only their paths, give the folder that they are in"
        )
        if not columns:
            raise no_images
        if len(columns := [name for name in columns if name in ("image", "img")] or columns) != 1:
            raise UsageError(f"{path} has the columns {some_of(schema.names, 8)}; exactly one must hold images")
        self._column = columns[0]
        sizes = (about.row_group(group).num_rows for group in range(about.num_row_groups))
        self._group_starts = list(itertools.accumulate(sizes, initial=0))
        self._position, self._rows = about.num_rows, iter(list[Any]())
        self.members = dict.fromkeys(map(str, range(about.num_rows)))
        start = list(itertools.islice(self._rows_from(0), ROWS_AT_ONCE))
        if start and not any(data and pixel_count(data) for data in start):
            raise no_images

    def _read(self, member: str) -> bytes:
        index = int(member)
        group = bisect.bisect_right(self._group_starts, index) - 1
        if not self._group_starts[group] <= self._position <= index:
            self._position, self._rows = self._group_starts[group], self._rows_from(group)
        data = next(itertools.islice(self._rows, index - self._position, None))
        self._position = index + 1
        if not data:
            raise ImageError("the row holds no image")
        return data

    def _rows_from(self, group: int) -> Iterator[Any]:
        for number in range(group, len(self._group_starts) - 1):
            for batch in self._file.iter_batches(ROWS_AT_ONCE, [number], [self._column], use_threads=False):
                cells = batch.column(0).to_pylist()
                yield from (cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells)

    def _labels(self) -> Labels:
        schema = self._file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        named = {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        columns = [
            Column(each.name, True, bool(re.match("u?int", str(each.type))), each.name in named) for each in schema
        ]
        if not (column := choose(columns, None, self.path)):
            return Labels()
        class_names = tuple(named.get(column, ()))
        labels = as_labels(self._file.read([column]).column(0).to_pylist(), f"{self.path}:{column}", class_names)
        return Labels(f"the column {column}", dict(zip(self.members, labels, strict=True)), class_names)

"""Parquet files, as Hugging Face stores image data sets."""

import bisect
import itertools
import json
from collections.abc import Iterator
from typing import Any

from ..errors import ImageError, UsageError, some_of
from .inputs import Dataset

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
ROWS_AT_ONCE = 32
BUFFER_BYTES = 1 << 20


class Parquet(Dataset):
    def __init__(self, path: str) -> None:
        super().__init__()
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise UsageError(f"{path} needs pyarrow: pip install pyarrow") from error
        self._file = pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)
        schema, about = self._file.schema_arrow, self._file.metadata
        columns = [field.name for field in schema if "binary" in str(field.type)]
        if len(columns := [name for name in columns if name in ("image", "img")] or columns) != 1:
            raise UsageError(f"{path} has the columns {some_of(schema.names, 8)}; exactly one must hold images")
        self._column = columns[0]
        sizes = (about.row_group(group).num_rows for group in range(about.num_row_groups))
        self._group_starts = list(itertools.accumulate(sizes, initial=0))
        self._position, self._rows = about.num_rows, iter(list[Any]())

        labels = [None] * about.num_rows
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        declared = [name for name, feature in features.items() if isinstance(feature, dict) and "names" in feature]
        by_name = {name.lower(): name for name in schema.names}
        usual = [by_name[name] for name in LABEL_COLUMNS if name in by_name]
        if not usual and len(declared) > 1:
            raise UsageError(f"{path}: any of {some_of(declared)} may be the labels; call that one `label`")
        if column := next(iter(usual or declared), None):
            labels = self._file.read([column]).column(0).to_pylist()
            self.class_names = tuple(features.get(column, {}).get("names", ()))
        self.members = {str(index): self._label(label, path) for index, label in enumerate(labels)}

    def read(self, member: str) -> bytes:
        index = int(member)
        group = bisect.bisect_right(self._group_starts, index) - 1
        if not self._group_starts[group] <= self._position <= index:
            self._position, self._rows = self._group_starts[group], self._rows_from(group)
        cell = next(itertools.islice(self._rows, index - self._position, None))
        self._position = index + 1
        if not (data := cell.get("bytes") if isinstance(cell, dict) else cell):
            raise ImageError("the row holds no image")
        return data

    def _rows_from(self, group: int) -> Iterator[Any]:
        for number in range(group, len(self._group_starts) - 1):
            for batch in self._file.iter_batches(ROWS_AT_ONCE, [number], [self._column], use_threads=False):
                yield from batch.column(0).to_pylist()

    def _label(self, value: object, path: str) -> str | int | None:
        if isinstance(value, int):  # a test set's hidden labels are -1
            return None if value < 0 else self.class_names[value] if self.class_names else value
        if value is None or isinstance(value, str):
            return value
        raise UsageError(f"{path} has the label {value!r}, but a label is one index or name")

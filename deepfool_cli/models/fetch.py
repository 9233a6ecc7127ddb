"""Fetching weights ahead of a run, and copying them to a folder that can go to an offline machine."""

import json
import os
import re
from pathlib import Path

from ..disk import extension, write_whole
from ..errors import UsageError, WriteError, failing_as
from .card import Card
from .load import load


def fetch(name: str, folder: str | None, progress: bool) -> str:
    """The path of the cached weights, or of their card in `folder`."""
    classifier = load(Card(name), progress)  # loading proves that the file is whole
    cached = classifier.weights_file or os.path.dirname(classifier.other_files[0])
    if folder is None:
        return cached
    stem = re.sub("[:/]+", "-", name)
    if classifier.other_files:  # a transformers model is a folder
        copies = {f"{stem}/{os.path.basename(path)}": path for path in classifier.other_files}
        keys = {"architecture": stem}
    else:
        copies = {stem + extension(cached): cached}
        keys = {"architecture": classifier.name, "weights": stem + extension(cached)}
    card = Path(folder, stem + ".toml")
    with failing_as(WriteError, f"cannot write to {folder}", OSError):
        for place, path in copies.items():
            _write_new(Path(folder, place), Path(path).read_bytes())
        _write_new(card, "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()).encode())
    return str(card)


def _write_new(path: Path, data: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data)
    elif path.read_bytes() != data:
        raise UsageError(f"{path} already exists and is different; move it away first")

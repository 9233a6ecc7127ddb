"""Fetching weights ahead of a run, and copying them to a folder that can go to an offline machine."""

import json
from pathlib import Path

from ..disk import write_whole
from ..errors import UsageError, WriteError, failing_as
from .card import Card
from .load import load


def fetch(name: str, folder: str | None, progress: bool) -> str:
    """The path of the cached weights, or of their card in `folder`."""
    classifier = load(Card(name), progress)  # loading proves that the file is whole
    assert classifier.weights_file
    if folder is None:
        return classifier.weights_file
    cached, stem = Path(classifier.weights_file), name.replace(":", "-")
    weights, card = Path(folder, stem + cached.suffix), Path(folder, stem + ".toml")
    text = f"architecture = {json.dumps(classifier.name)}\nweights = {json.dumps(weights.name)}\n"
    with failing_as(WriteError, f"cannot write to {folder}", OSError):
        weights.parent.mkdir(parents=True, exist_ok=True)
        _write_new(weights, cached.read_bytes())
        _write_new(card, text.encode())
    return str(card)


def _write_new(path: Path, data: bytes) -> None:
    if not path.exists():
        write_whole(path, data)
    elif path.read_bytes() != data:
        raise UsageError(f"{path} already exists and is different; move it away first")

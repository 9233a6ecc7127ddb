"""From format 1, whose ledger lay in a subfolder and had entries by position, to format 2.

run.json is the switch. Until it says 2, format 1's files are untouched and a new attempt starts from them.
"""

import glob
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from ..errors import UsageError
from ..results.manifest import MANIFEST, Manifest
from .ledger import Entry, Ledger, json_lines
from .locks import Locks, is_held

OLD_STATE = ".deepfool"
OLD_COLUMNS = 18


def migrate(folder: str, ledger: Ledger, locks: Locks, replace: Callable[[str, bytes], None]) -> None:
    """Call while holding the folder's lock."""
    if entries := old_entries(folder, locks):
        replace(ledger.path, ledger.replaced_by(entries))
        with suppress(UsageError):  # a damaged run.json is about to be overwritten
            replace(os.path.join(folder, MANIFEST), Manifest.read(folder).as_bytes())
    if old := _old_state(folder):
        shutil.rmtree(old)


def old_entries(folder: str, locks: Locks) -> list[Entry]:
    """What the ledger will hold once the folder is converted, or nothing if it need not be."""
    if not (old := _old_state(folder)):
        return []
    if any(map(is_held, glob.glob(os.path.join(glob.escape(old), "*-of-*.lock")))):
        raise locks.busy()
    is_converted = _stored_version(os.path.join(folder, MANIFEST)) not in (None, 1)
    return [] if is_converted else _read_entries(os.path.join(old, "ledger.jsonl"))


def _old_state(folder: str) -> str | None:
    old = os.path.join(folder, OLD_STATE)
    return old if os.path.isdir(old) and not os.path.islink(old) else None


def _stored_version(manifest: str) -> int | None:
    with suppress(OSError, ValueError, LookupError, TypeError), open(manifest, "rb") as file:
        return json.load(file)["format_version"]
    return None


def _read_entries(path: str) -> list[Entry]:
    entries = []
    for fields in json_lines(path):
        with suppress(ValueError, TypeError):
            source, (*stamp, label), output, size, checksum, status, line = fields
            entries.append(Entry(source, None, None, stamp, label, output, size, checksum, status, line, OLD_COLUMNS))
    return entries

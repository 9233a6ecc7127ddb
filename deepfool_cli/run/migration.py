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
    old, manifest = os.path.join(folder, OLD_STATE), os.path.join(folder, MANIFEST)
    if not os.path.isdir(old) or os.path.islink(old):
        return
    if any(map(is_held, glob.glob(os.path.join(glob.escape(old), "*-of-*.lock")))):
        raise locks.busy()
    if _stored_version(manifest) in (None, 1) and (entries := _old_entries(os.path.join(old, "ledger.jsonl"))):
        replace(ledger.path, ledger.replaced_by(entries))
        with suppress(UsageError):  # a damaged run.json is reported later, with its remedy
            replace(manifest, Manifest.read(folder).as_bytes())
    shutil.rmtree(old)


def _stored_version(manifest: str) -> int | None:
    with suppress(OSError, ValueError, LookupError, TypeError), open(manifest, "rb") as file:
        return json.load(file)["format_version"]
    return None


def _old_entries(path: str) -> list[Entry]:
    entries = []
    for fields in json_lines(path):
        with suppress(ValueError, TypeError):
            source, (*stamp, label), output, size, checksum, status, line = fields
            entries.append(Entry(source, None, None, stamp, label, output, size, checksum, status, line, OLD_COLUMNS))
    return entries

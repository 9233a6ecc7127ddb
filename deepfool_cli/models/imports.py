"""Importing a card's code, so that it gets its own neighbours and not another card's modules of the same name."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def import_code(place: str, folder: str) -> ModuleType:
    """`place` is a file relative to `folder`, or a module's name."""
    if not place.endswith(".py"):
        return importlib.import_module(place)
    spec = importlib.util.spec_from_file_location("deepfool_card", os.path.join(folder, place))
    assert spec and spec.loader
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(code)
    return code


@contextmanager
def beside(*folders: str) -> Iterator[None]:
    """As for a script in these folders. They stay on the path, since a model may import more once it runs."""
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
    importlib.invalidate_caches()
    offered = {module.name for module in pkgutil.iter_modules(folders)}
    offered |= {name for folder in filter(os.path.isdir, folders) for name in os.listdir(folder)}
    shadowed = {name for name in offered if name in sys.modules and _is_the_users(name)}
    set_aside = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in shadowed}
    # Python would trust cached bytecode after an edit in the same second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_none
        sys.modules.update(set_aside)


def _is_the_users(name: str) -> bool:
    if name in sys.stdlib_module_names or name in ("__main__", __name__.partition(".")[0]):
        return False
    module = vars(sys.modules[name])
    place = module.get("__file__") or next(iter(module.get("__path__", ())), "")
    return not place.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))

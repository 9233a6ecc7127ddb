"""Imports point down, and none that runs at the start is of torch's private modules."""

import ast
import graphlib
import re
from collections import Counter
from importlib.util import resolve_name

import pytest
from support import ROOT

pytestmark = pytest.mark.quick

LAYERS = "cli api evaluation run report engine network models data results machine noise settings disk errors"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "deepfool_cli").rglob("*.py")
}


def imported(path, nodes):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def own_imports(path):
    """Also those inside functions, and those only for types. The top of the package is only a front."""
    names = imported(path, ast.walk(ast.parse(path.read_text())))
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & MODULES.keys() - {"deepfool_cli"}


def test_there_is_no_import_cycle():
    graph = {name: own_imports(path) for name, path in MODULES.items()}
    assert "deepfool_cli.engine.judge" in graph["deepfool_cli.engine.loop"]
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_down():
    def depth(module):
        return LAYERS.split().index(module.split(".")[1])

    inner = MODULES.keys() - {"deepfool_cli", "deepfool_cli.__main__"}
    assert [(name, used) for name in inner for used in own_imports(MODULES[name]) if depth(used) < depth(name)] == []


def test_no_two_modules_share_a_name():
    assert Counter(name.rpartition(".")[2] for name in MODULES).most_common(1)[0][1] == 1


def test_no_private_module_is_needed_to_start():
    names = [name for path in MODULES.values() for name in imported(path, ast.parse(path.read_text()).body)]
    assert "torch" in names and [name for name in names if re.match(r"torch.*\._", name)] == []

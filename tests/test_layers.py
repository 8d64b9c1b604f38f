"""Imports run one way, and only the back ends' modules import a framework."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from helpers.support import ROOT

pytestmark = pytest.mark.once
# Each may import those after it.
LAYERS = [
    *("__main__", "cli", "__init__", "_public", "callbacks", "verification", "splitting"),
    *("model", "optimizers", "saving"),
    *(
        "core",
        "backends",
        "compat",
        "shadowing",
        "protocols",
        "warnings",
        "_startup",
        "__version__",
    ),
]
MODULES = [path.relative_to(ROOT) for path in (ROOT / "fused_optimizers").rglob("*.py")]


def imports(module):
    for node in ast.walk(ast.parse((ROOT / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = "." * node.level + (node.module or "")
            base = resolve_name(source, ".".join(module.parent.parts)).split(".")
            yield from ([*base, alias.name] for alias in node.names)


def test_imports_run_down_the_layers():
    upward = [
        (str(module), name)
        for module in MODULES
        for name in imports(module)
        if name[0] == "fused_optimizers"
        and LAYERS.index(name[1]) < LAYERS.index(module.with_suffix("").parts[1])
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    names = {module: ".".join(module.with_suffix("").parts) for module in MODULES}
    graph = {
        names[module]: {".".join(n[:end]) for n in imports(module) for end in (None, -1)}
        for module in MODULES
    }
    order = list(TopologicalSorter(graph).static_order())  # which raises for a circle
    assert order.index("fused_optimizers.core.window") < order.index("fused_optimizers.core.buffer")


def test_a_framework_is_imported_only_in_the_folder_that_bears_its_name():
    strays = [
        (str(module), name[0])
        for module in MODULES
        for name in imports(module)
        if name[0] in ("tensorflow", "jax", "torch") and module.parent.name != name[0]
    ]
    assert strays == []


def test_no_test_file_imports_another():
    files = [path.relative_to(ROOT) for path in (ROOT / "tests").rglob("*.py")]
    found = [
        (str(file), name[0])
        for file in files
        for name in imports(file)
        if name[0].startswith("test_")
    ]
    assert found == []

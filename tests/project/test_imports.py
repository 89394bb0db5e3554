"""Imports point one way: down the folders that docs/architecture.md lists, and never in a circle.

The source is read and not run, so imports inside functions count too.
"""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE, WORKER = ROOT / "src", "outpace_worker"


def name_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


def part_of(module):
    """The module or package of `outpace` that it belongs to. The worker is one part."""
    return WORKER if module.split(".")[0] == WORKER else ".".join(module.split(".")[:2])


def imports_under(node, with_types):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import | ast.ImportFrom):
            yield child
        elif isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            kept = child.body + child.orelse if with_types else child.orelse
            yield from imports_under(ast.Module(kept, []), with_types)
        else:
            yield from imports_under(child, with_types)


def imported_by(path, modules):
    # In the worker, the capture hook and the runners name each other in annotations.
    with_types = part_of(name_of(path)) != WORKER
    package = ".".join(path.parent.relative_to(SOURCE).parts)
    for node in imports_under(ast.parse(path.read_bytes()), with_types):
        for alias in node.names:
            if isinstance(node, ast.Import):
                yield alias.name
            else:
                home = resolve_name("." * node.level + (node.module or ""), package)
                yield inner if (inner := f"{home}.{alias.name}") in modules else home


@pytest.fixture(scope="module")
def imports():
    paths = {name_of(path): path for path in SOURCE.rglob("*.py")}
    return {name: paths.keys() & imported_by(path, paths) for name, path in paths.items()}


@pytest.fixture(scope="module")
def depths():
    """For each part, the number of its row in the table of layers."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.split("## Layers")[1].split("\n## ")[0]
    return {
        WORKER if name == f"{WORKER}/" else name_of(SOURCE / "outpace" / name): depth
        for depth, row in enumerate(re.findall(r"^\|.*", table, re.M))
        for name in re.findall(r"`(\S+)`", row)
    }


def test_the_layers_list_every_part_and_no_other(imports, depths):
    assert depths.keys() == set(map(part_of, imports))


def test_nothing_imports_from_a_layer_above_its_own(imports, depths):
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if depths[part_of(other)] < depths[part_of(module)]
    ]
    assert upward == []


def test_no_modules_import_each_other(imports):
    TopologicalSorter(imports).prepare()  # Its error names the circle.

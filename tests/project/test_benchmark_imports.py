"""The benchmarks still fit the source. No test runs them, so a rename could break one unseen."""

import ast
import importlib
import inspect
import pkgutil

import pytest

from benchmarks import limit_trials, watch_trials
from manual import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in sorted(ROOT.glob("benchmarks/**/*.py"))
    if path.name != "__init__.py"
}
# These import a peer library, Keras or Matplotlib, which the tests do not install.
NEED_OTHER_PACKAGES = {
    "benchmarks.peers.__main__",
    "benchmarks.peers.plots",
    "benchmarks.peers.with_pufferlib",
    "benchmarks.peers.with_sample_factory",
    "benchmarks.scripts.keras_predict",
}
OUR_PACKAGES = {"benchmarks", "outpace", "outpace_worker"}


def imported_names(nodes):
    """Resolve each `from ... import` of our own packages, including those inside functions."""
    names = {}
    for node in nodes:
        if not isinstance(node, ast.ImportFrom) or node.module in NEED_OTHER_PACKAGES:
            continue
        if node.module.partition(".")[0] in OUR_PACKAGES:
            for alias in node.names:
                value = pkgutil.resolve_name(f"{node.module}.{alias.name}")
                names[alias.asname or alias.name] = value
    return names


def used_attributes(nodes):
    """Yield the two names in each `owner.attribute` and `patch.object(owner, "attribute")`."""
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr=attribute):
                yield owner, attribute
            case ast.Call(
                func=ast.Attribute(attr="object"),
                args=[ast.Name(id=owner), ast.Constant(value=attribute), *_],
            ):
                yield owner, attribute


@pytest.mark.parametrize("module", sorted(MODULES.keys() - NEED_OTHER_PACKAGES))
def test_the_module_imports(module):
    importlib.import_module(module)


@pytest.mark.parametrize("module", MODULES)
def test_every_name_that_the_module_takes_from_our_packages_exists(module):
    nodes = list(ast.walk(ast.parse(MODULES[module].read_text())))
    names = imported_names(nodes)
    for owner, attribute in used_attributes(nodes):
        if inspect.ismodule(names.get(owner)) or inspect.isclass(names.get(owner)):
            assert hasattr(names[owner], attribute), f"{owner}.{attribute}"


def test_the_capture_threads_that_are_timed_exist():
    """With a wrong name, the benchmark would understate capture's cost without failing."""
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
    assert [name for name in watch_trials.CAPTURE_THREADS if f'"{name}"' not in source] == []


@pytest.mark.integration
def test_the_update_benchmark_can_build_a_learner_and_run_an_update():
    """This trial calls more internal constructors than any other."""
    assert limit_trials.update(seed=0, threads=1, seconds=0.01)["seconds"] > 0

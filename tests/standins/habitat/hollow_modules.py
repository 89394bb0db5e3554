"""Modules in which every name is an empty class, so that code which needs them can be imported."""

import importlib.machinery
import sys


def _make_empty_class(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    setattr(owner, name, _EmptyClass(name, (), {"__init__": lambda *_, **__: None}))
    return getattr(owner, name)


class _EmptyClass(type):
    __getattr__ = _make_empty_class


class _Importer:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, *_):
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: _make_empty_class(module, name)


def install(*packages):
    sys.meta_path.append(_Importer(packages))

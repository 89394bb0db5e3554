"""Wrap the functions that `libraries.py` lists, at the moment that their module is imported."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

from .counters import STEP
from .libraries import LIBRARIES
from .timers import EnvTimer
from .wrapping import counting_gradients, timed


class ImportHook:
    """A finder for `sys.meta_path`. It lets the other finders find the module."""

    def __init__(self, timer: EnvTimer) -> None:
        self._timer = timer
        # For each module: the dotted names to wrap, and whether each steps a simulator.
        self._pending: dict[str, dict[str, bool]] = {}
        for library in LIBRARIES:
            for target in (*library.steps, *library.gradients):
                module, name = target.split(":")
                self._pending.setdefault(module, {})[name] = target in library.steps

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for module in self._pending.keys() & sys.modules.keys():  # A .pth file may import one.
            self._wrap_functions(module)

    def find_spec(self, module: str, path: Any = None, target: Any = None) -> Any:
        if module not in self._pending:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(module, path, target)
            if spec:
                if spec.loader:
                    spec.loader = _NotifyingLoader(spec, self._wrap_functions)
                return spec
        return None

    def _wrap_functions(self, module: str) -> None:
        for dotted_name, is_step in self._pending.pop(module, {}).items():
            *parents, name = dotted_name.split(".")
            # Another version of the library may not have the function.
            with contextlib.suppress(AttributeError, TypeError, KeyError):
                owner: Any = functools.reduce(getattr, parents, sys.modules[module])
                function = getattr(owner, name)
                if is_step:
                    self._timer.register_env_class(owner)
                    setattr(owner, name, timed(self._timer, function, STEP, is_counted=True))
                else:
                    setattr(owner, name, counting_gradients(self._timer, function))


class _NotifyingLoader:
    """Stands in for a module's loader until the module is loaded, and then calls `on_loaded`."""

    def __init__(self, spec: Any, on_loaded: Callable[[str], None]) -> None:
        self._spec, self._loader, self._on_loaded = spec, spec.loader, on_loaded

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._loader, name)
        # Before Python 3.10 the loader of an egg, which is how CARLA ships, has only load_module.
        if name in ("exec_module", "load_module"):
            return functools.partial(self._load, attribute)
        return attribute

    def _load(self, load: Callable[[Any], Any], module_or_name: Any) -> Any:
        self._spec.loader = self._loader
        if not isinstance(module_or_name, str):
            module_or_name.__loader__ = self._loader
        try:
            result = load(module_or_name)
        except BaseException as error:
            EnvTimer.hide_own_frames(error)
            raise
        self._on_loaded(self._spec.name)
        return result

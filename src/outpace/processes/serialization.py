"""Pickle the user's code for a worker, including lambdas and classes from a script or notebook."""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType
from typing import Any

import cloudpickle

from outpace_worker.errors import UsageError
from outpace_worker.ipc.protocol import pack_portably


def pack(value: Any, what: str, uses_other_python: bool = False, code: Any = None) -> bytes:
    """`code` is the user's class or function within the value, or a tuple of them."""
    codes = () if uses_other_python else code if isinstance(code, tuple) else (code,)
    modules = set(filter(None, map(_unimportable_module, codes)))
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return pack_portably(value) if uses_other_python else bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(
            f"Cannot send {what} to a worker: {error}. Open files, sockets and simulators inside "
            "the env's own code, not before it."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def import_context() -> dict[str, Any]:
    """What a worker under this interpreter needs to find the same modules and Gymnasium ids."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    ids = {}
    for name, entry in registry.items():
        with contextlib.suppress(UsageError):
            ids[name] = pack(entry, name, code=entry.entry_point)
    return {"path": [str(entry) for entry in sys.path], "argv": sys.argv, "ids": ids}


def _unimportable_module(code: Any) -> ModuleType | None:
    """The code's module, if it was loaded from a file in a way that `import` cannot repeat."""
    code = getattr(code, "func", code)  # Of a partial.
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    if module is None or module.__name__ == "__main__":
        return None
    top = module.__name__.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return None if any(finder.find_spec(top, None) for finder in finders) else module

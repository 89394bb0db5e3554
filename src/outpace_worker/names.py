"""Find the code that `file.py:Name` or `package.module:Name` stands for."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from outpace_worker.errors import OutpaceError, UsageError, suggest, suggest_file

# What to install for a missing module, where its import name does not tell.
_PACKAGES = {"ale_py": "ale-py", "cv2": "opencv-python-headless", "Box2D": "gymnasium[box2d]"}


def split(name: str) -> tuple[str, str]:
    """The place and the attribute. A Windows drive's colon is not a separator."""
    place, _, attribute = name.rpartition(":")
    if len(place) == 1 and attribute[:1] in ("\\", "/"):
        return "", name
    return place, attribute


def is_file(place: str) -> bool:
    return place.endswith(".py")


def full_path(path: str | os.PathLike[str]) -> str:
    """Envs change the working directory. Links stay links, and `~` is the user's home."""
    return os.path.abspath(os.path.expanduser(path))


def absolute(name: str) -> str:
    """The same name, made to work from any directory."""
    place, attribute = split(name)
    return f"{full_path(place)}:{attribute}" if is_file(place) else name


def load(name: str, role: str) -> Any:
    place, attribute = split(name)
    if not place:
        raise UsageError(f"Name the {role} as file.py:Name or package.module:Name, not {name!r}.")
    module = import_place(place)
    if not hasattr(module, attribute):
        raise UsageError(f"{place} has no {attribute!r}.{suggest(attribute, dir(module))}")
    return getattr(module, attribute)


def import_place(place: str) -> ModuleType:
    try:
        if is_file(place):
            return _import_file(full_path(place))
        if not all(part.isidentifier() for part in place.split(".")):
            raise UsageError(f"{place!r} is neither a .py file nor a module's name.")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # As `python -m` would, but last, to shadow nothing.
        return importlib.import_module(place)
    except OutpaceError:
        raise
    except Exception as error:
        refuse_missing_package(error, place)
        raise OutpaceError(f"Importing {place} raised {type(error).__name__}: {error}") from error


def refuse_missing_package(error: Exception, needed_by: str) -> None:
    """If the error only means that something is not installed, say what to install."""
    if type(error).__name__ == "DependencyNotInstalled":  # Gymnasium's own text names the extra.
        raise UsageError(f"{needed_by} needs a package that is missing. {error}") from None
    if isinstance(error, ModuleNotFoundError):
        package = _PACKAGES.get(error.name or "")
        fix = f'Run: pip install "{package}"' if package else "Install it, or correct the name."
        raise UsageError(f"{needed_by} cannot be loaded: {error}. {fix}") from None


def _import_file(path: str) -> ModuleType:
    folder, file_name = os.path.split(path)
    if not os.path.isfile(path):
        raise UsageError(f"There is no file {path}.{suggest_file(path)}")
    root, name = folder, file_name[: -len(".py")]
    while os.path.isfile(os.path.join(root, "__init__.py")) and os.path.basename(root):
        root, package = os.path.split(root)
        name = f"{package}.{name}"
    for entry in (folder, root):  # So that the file finds its neighbours, as a script would.
        if entry not in sys.path:
            sys.path.append(entry)
    if _origin(name) == os.path.realpath(path):
        return importlib.import_module(name)
    # Its own name is taken, by the standard library or by another file.
    name = "outpace_user_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin(module_name: str) -> str | None:
    importlib.invalidate_caches()
    try:
        spec = importlib.util.find_spec(module_name)
    except (ImportError, ValueError):
        return None
    return os.path.realpath(spec.origin) if spec and spec.origin else None

"""Import the object that `file.py:Name` or `package.module:Name` refers to."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from outpace_worker.errors import OutpaceError, UsageError, suggest, suggest_file

# The pip names of the packages whose import names differ.
_PACKAGES = {"ale_py": "ale-py", "cv2": "opencv-python-headless", "Box2D": "gymnasium[box2d]"}


def split(name: str) -> tuple[str, str]:
    """Split a name into its file or module, and its attribute. `C:` is part of a path."""
    location, _, attribute = name.rpartition(":")
    if len(location) == 1 and attribute[:1] in ("\\", "/"):
        return "", name
    return location, attribute


def is_file(location: str) -> bool:
    return location.endswith(".py")


def full_path(path: str | os.PathLike[str]) -> str:
    """Expand `~` and make a path absolute, because envs may change the working directory."""
    return os.path.abspath(os.path.expanduser(path))


def absolute(name: str) -> str:
    """Return the name with an absolute path, so that it works from any directory."""
    location, attribute = split(name)
    return f"{full_path(location)}:{attribute}" if is_file(location) else name


def load(name: str, role: str) -> Any:
    location, attribute = split(name)
    if not location:
        raise UsageError(f"Name the {role} as file.py:Name or package.module:Name, not {name!r}.")
    module = import_location(location)
    if not hasattr(module, attribute):
        raise UsageError(f"{location} has no {attribute!r}.{suggest(attribute, dir(module))}")
    return getattr(module, attribute)


def import_location(location: str) -> ModuleType:
    try:
        if is_file(location):
            return _import_file(full_path(location))
        if not all(part.isidentifier() for part in location.split(".")):
            raise UsageError(f"{location!r} is neither a .py file nor a module's name.")
        if os.getcwd() not in sys.path:
            # As `python -m` does, but last, so that it shadows nothing.
            sys.path.append(os.getcwd())
        return importlib.import_module(location)
    except OutpaceError:
        raise
    except Exception as error:
        raise_if_package_missing(error, location)
        raise OutpaceError(
            f"Importing {location} raised {type(error).__name__}: {error}"
        ) from error


def raise_if_package_missing(error: Exception, needed_by: str) -> None:
    """Raise a UsageError that says what to install, if a missing package caused the error."""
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
    for entry in (folder, root):  # The file can then import the modules beside it, as a script can.
        if entry not in sys.path:
            sys.path.append(entry)
    if _origin(name) == os.path.realpath(path):
        return importlib.import_module(name)
    # The standard library or another file already has this module name.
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

"""The user's own code and data, sent to nodes that may not have them.

Ray's `working_dir` would upload a whole folder, with any secrets and run folders in it. So only
the files that the env imports or names are sent.
"""

from __future__ import annotations

import ast
import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from outpace.config.schema import Settings
from outpace.processes import serialization
from outpace_worker import names
from outpace_worker.errors import OWN_FILES
from outpace_worker.ipc.main import register_ids

_MAX_DATA_BYTES = 20_000_000


@dataclass(frozen=True)
class UserCode:
    """All paths are those on the trainer's machine."""

    files: dict[str, bytes]
    import_roots: list[str]
    working_directory: str
    gymnasium_ids: dict[str, bytes]
    environment: dict[str, str]
    argv: list[str]  # Some envs parse the script's arguments.

    def install(self, scratch: Path) -> Callable[[Any], Any]:
        """Set this process up as the trainer's is. Returns what maps a setting to a local path."""
        # On a shared disk the files are used in place, so that those beside them can be read too.
        folder = None if self.is_in_place() else scratch
        if folder:
            _moved(self.working_directory, folder).mkdir(parents=True, exist_ok=True)
            for path, data in self.files.items():
                _moved(path, folder).parent.mkdir(parents=True, exist_ok=True)
                _moved(path, folder).write_bytes(data)
        with contextlib.suppress(OSError):
            os.chdir(_moved(self.working_directory, folder))
        roots = [str(_moved(root, folder)) for root in self.import_roots]
        # Ray adds the trainer's own folders, where this machine may have older files.
        sys.path[:] = [p for p in sys.path if p not in (*roots, *self.import_roots)] + roots
        os.environ.update(self.environment)
        sys.argv[:] = self.argv
        register_ids(self.gymnasium_ids)
        return partial(self.local_path, folder)

    def is_in_place(self) -> bool:
        try:
            return all(Path(path).read_bytes() == data for path, data in self.files.items())
        except OSError:
            return False

    def local_path(self, folder: Path | None, value: Any) -> Any:
        """A value that names none of the files is returned as it is."""
        if not isinstance(value, str):
            return value
        path = value if value in self.files else names.split(value)[0]
        return f"{_moved(path, folder)}{value[len(path) :]}" if path in self.files else value


def pack(settings: Settings, environment: dict[str, str]) -> UserCode:
    """Gather the files of the user's code, the user's files they import, and data they name.

    Nothing is imported here, since this machine need not have the simulator.
    """
    folders = [os.path.abspath(entry) for entry in (*sys.path, os.getcwd())]
    roots = [Path(folder) for folder in dict.fromkeys(folders) if _is_users(Path(folder))]
    setup: list[Path] = []
    codes = settings.env, settings.encoder, settings.expert
    for code in codes:
        if code is not None and not (isinstance(code, str) and names.split(code)[0]):
            setup += _imported_so_far()  # An object or an id, which may come from any of them.
    for value in (*codes, *settings.env_args.values()):
        if isinstance(value, str):
            place = names.split(value)[0]
            if names.is_file(place):
                setup.append(file := Path(names.full_path(place)))
                roots += [file.parent, _import_root(file)]
            setup += [*_module_files(place, roots), *_data_files(value, [Path.cwd()])]
    roots, files = list(dict.fromkeys(roots)), dict[str, bytes]()
    while setup:
        path = setup.pop()
        if str(path) not in files and _is_users(path):
            with contextlib.suppress(OSError):  # The actor will report a missing file.
                data = files[str(path)] = path.read_bytes()
                setup += _files_needed_by(path, data, roots) if path.suffix == ".py" else []
    ids = serialization.import_context()["ids"]
    return UserCode(files, list(map(str, roots)), os.getcwd(), ids, environment, sys.argv)


def _moved(path: str, folder: Path | None) -> Path:
    return folder.joinpath(*Path(path).parts[1:]) if folder else Path(path)


def _files_needed_by(file: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    yield from _module_files(".".join(file.relative_to(_import_root(file)).parent.parts), roots)
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents)[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".strip("."), places)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _module_files(names.split(node.value)[0], roots)  # An entry point.
            if not os.path.isabs(node.value):
                yield from _data_files(node.value, [file.parent, Path.cwd()])


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    """The files that importing it would run."""
    parts = name.split(".")
    for root in roots if all(part.isidentifier() for part in parts) else ():
        for depth in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:depth])
            yield from filter(os.path.isfile, (place.with_suffix(".py"), place / "__init__.py"))


def _data_files(text: str, folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        path = Path(os.path.normpath(os.path.join(folder, text)))
        if os.path.isfile(path) and path.stat().st_size <= _MAX_DATA_BYTES:
            yield path


def _imported_so_far() -> list[Path]:
    files = [getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())]
    return [Path(os.path.abspath(f)) for f in files if isinstance(f, str) and names.is_file(f)]


def _import_root(file: Path) -> Path:
    return next((f for f in file.parents if not (f / "__init__.py").is_file()), file.parent)


def _is_users(path: Path) -> bool:
    return not os.path.join(path, "").startswith(_INSTALLED)


_LIBRARIES = map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib"))
_INSTALLED = (
    *(os.path.join(folder, "") for folder in (*_LIBRARIES, site.getusersitepackages())),
    *OWN_FILES,
)

"""The user's own files, which travel with a job to machines that may not have them."""

from __future__ import annotations

import ast
import contextlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outpace.config.schema import Settings
from outpace_worker import names
from outpace_worker.errors import OWN_FILES

_LARGEST_DATA = 20_000_000


@dataclass(frozen=True)
class UserFiles:
    files: dict[str, bytes]  # By their paths on the trainer's machine,
    roots: list[str]  # as are the folders that imports look in,
    folder: str  # and the working directory.

    def is_in_place(self) -> bool:
        """As on one machine or a shared disk, where what lies beside the files can be read too."""
        try:
            return all(Path(path).read_bytes() == data for path, data in self.files.items())
        except OSError:
            return False

    def settle(self, under: Path | None) -> None:
        """Make this process find the files: where they are, or else copies `under` a folder."""
        if under:
            _moved(self.folder, under).mkdir(parents=True, exist_ok=True)
            for path, data in self.files.items():
                _moved(path, under).parent.mkdir(parents=True, exist_ok=True)
                _moved(path, under).write_bytes(data)
        with contextlib.suppress(OSError):
            os.chdir(_moved(self.folder, under))
        roots = [str(_moved(root, under)) for root in self.roots]
        # Ray adds the trainer's own folders, where this machine may have older files.
        sys.path[:] = [entry for entry in sys.path if entry not in (*roots, *self.roots)] + roots

    def with_new_paths(self, settings: Settings, under: Path | None) -> Settings:
        def renamed(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            place = value if value in self.files else names.split(value)[0]
            return f"{_moved(place, under)}{value[len(place) :]}" if place in self.files else value

        args = {key: renamed(value) for key, value in settings.env_args.items()}
        return settings.updated(
            env=renamed(settings.env), encoder=renamed(settings.encoder), env_args=args
        )


def pack(settings: Settings) -> UserFiles:
    """The env's and the encoder's files, all of the user's that they import, and data they name.

    Nothing is imported for it, since this machine need not have the simulator.
    """
    folders = [os.path.abspath(entry) for entry in (*sys.path, os.getcwd())]
    roots = [Path(folder) for folder in dict.fromkeys(folders) if _is_users(Path(folder))]
    wanted: list[Path] = []
    for code in (settings.env, settings.encoder):
        if code is not None and not (isinstance(code, str) and names.split(code)[0]):
            wanted += _imported_so_far()  # An object or an id, which may come from any of them.
    for value in (settings.env, settings.encoder, *settings.env_args.values()):
        if isinstance(value, str):
            place = names.split(value)[0]
            if names.is_file(place):
                wanted.append(file := Path(names.full_path(place)))
                roots += [file.parent, _above_its_package(file)]
            wanted += [*_modules(place, roots), *_data(value, [Path.cwd()])]
    roots, files = list(dict.fromkeys(roots)), dict[str, bytes]()
    while wanted:
        path = wanted.pop()
        if str(path) not in files and _is_users(path):
            with contextlib.suppress(OSError):  # A file that is missing is the actor's to tell of.
                data = files[str(path)] = path.read_bytes()
                wanted += _needed_by(path, data, roots) if path.suffix == ".py" else []
    return UserFiles(files, [str(root) for root in roots], os.getcwd())


def _moved(path: str, under: Path | None) -> Path:
    return under.joinpath(*Path(path).parts[1:]) if under else Path(path)


def _needed_by(file: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    yield from _modules(".".join(file.relative_to(_above_its_package(file)).parent.parts), roots)
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _modules(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents)[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _modules(f"{node.module or ''}.{alias.name}".strip("."), places)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _modules(names.split(node.value)[0], roots)  # An entry point.
            if not os.path.isabs(node.value):
                yield from _data(node.value, [file.parent, Path.cwd()])


def _modules(name: str, roots: list[Path]) -> Iterator[Path]:
    """The files that importing it would run."""
    parts = name.split(".")
    for root in roots if all(part.isidentifier() for part in parts) else ():
        for depth in range(1, len(parts) + 1):
            place = root.joinpath(*parts[:depth])
            yield from filter(os.path.isfile, (place.with_suffix(".py"), place / "__init__.py"))


def _data(text: str, folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        path = Path(os.path.normpath(os.path.join(folder, text)))
        if os.path.isfile(path) and path.stat().st_size <= _LARGEST_DATA:
            yield path


def _imported_so_far() -> list[Path]:
    files = [getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())]
    return [Path(os.path.abspath(f)) for f in files if isinstance(f, str) and names.is_file(f)]


def _above_its_package(file: Path) -> Path:
    return next((f for f in file.parents if not (f / "__init__.py").is_file()), file.parent)


def _is_users(path: Path) -> bool:
    return not os.path.join(path, "").startswith(_INSTALLED)


_LIBRARIES = map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib"))
_INSTALLED = (
    *(os.path.join(folder, "") for folder in (*_LIBRARIES, site.getusersitepackages())),
    *OWN_FILES,
)

"""A run's folder: where things are in it, and who may write to it."""

from __future__ import annotations

import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outpace.config import files, stored
from outpace.run import journal
from outpace.utils.files import PARTIAL, is_same_file, replace_file
from outpace_worker import names
from outpace_worker.errors import EnvError, OutpaceError, UsageError, printable, suggest

if TYPE_CHECKING:
    from outpace.run.checkpoints import Checkpoints

LOCK = ".lock"
_CHECKPOINTS = "checkpoints/step-*/checkpoint.json"

log = logging.getLogger("outpace")


def _inside(name: str) -> property:
    return property(lambda folder: folder.path / name)


class RunFolder:
    config = _inside("config.yaml")
    metrics = _inside("metrics.csv")
    evaluations = _inside("evaluations.csv")
    replay = _inside("replay")
    summary = _inside("summary.json")
    trace = _inside("trace.json")
    journal = _inside("journal.jsonl")
    videos = _inside("videos")
    live = _inside(".live")  # Frames on their way to a viewer.
    study = _inside("study.db")  # If `tune` made the folder, which is then no run's.
    trials = _inside("trials")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, because envs change the working directory.
        self._path = Path(names.full_path(path))
        self._identity: os.stat_result | None = None  # While it is locked.

    @property
    def path(self) -> Path:
        """A locked folder is followed when it is moved: the open lock file moves with it."""
        if (identity := self._identity) and not is_same_file(self._path, identity):
            import psutil

            places = (Path(file.path).parent for file in psutil.Process().open_files())
            if moved := next((place for place in places if is_same_file(place, identity)), None):
                log.warning("%s has been moved. Saving goes on in %s", self._path, moved)
                self._path = moved
        return self._path

    def following(self, file: Path) -> os.PathLike[str]:
        """One of its files, as a path that stays true if the folder is moved."""
        return _Following(self, file.name)

    def require_present(self) -> None:
        """Before a write, since another folder may have taken its name."""
        if self._identity and not is_same_file(self.path, self._identity):
            raise OutpaceError(
                f"{self._path} has been deleted, or moved to another disk, so training stops. "
                "If it was moved, go on with it where it is now."
            )

    @property
    def checkpoints(self) -> Checkpoints:
        from outpace.run.checkpoints import Checkpoints  # It loads Numba, which a viewer need not.

        return Checkpoints(self.path / "checkpoints")

    @classmethod
    def new_for(cls, env: Any, suffix: str = "") -> RunFolder:
        label = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        label = re.sub(r"[^\w.-]+", "", re.split(r"[:/\\]", label)[-1]) or "run"
        # The random part tells apart the jobs of a sweep that start in the same second.
        return cls(f"runs/{label}{suffix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    def room_for_replay(self) -> int:
        """Free bytes on its disk, with those that a saved replay has taken."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        return shutil.disk_usage(nearest).free + sum(
            p.stat().st_size for p in self.replay.glob("*")
        )

    def holds_a_run(self) -> bool:
        """A config.yaml alone may be the user's own, even if it is a copy of a run's."""
        has_begun = journal.sessions(self.journal) or any(self.path.glob(_CHECKPOINTS))
        return self.config.is_file() and bool(has_begun)

    def holds_a_study(self) -> bool:
        return self.study.is_file() and not self.holds_a_run()

    def settings(self) -> dict[str, Any]:
        if self.holds_a_study():
            raise UsageError(
                f"{self.path} holds a study, not a run. Name one of its trials/, or train its "
                f"winner with: outpace train --config {self.config}"
            )
        if not self.config.is_file():
            raise UsageError(f"{self.path} is not a run folder: {self._what_it_is_instead()}")
        return stored.read(self.config)

    def whole_settings(self) -> dict[str, Any]:
        """For running the env again. A policy alone needs only its checkpoint."""
        settings = self.settings()
        if not self.holds_a_run():
            raise UsageError(
                f"{self.path} is not a run folder: it has a config.yaml, but no journal and no "
                f"checkpoint. To train with that file: outpace train --config {self.config}"
            )
        if missing := [key for key in ("env", "algo") if settings.get(key) is None]:
            has_own_env = any("config" in entry for entry in journal.sessions(self.journal))
            where = f"the last `config` in {self.journal.name}" if has_own_env else "a copy"
            problem = f"has no {' and no '.join(missing)}" if settings else "is empty"
            raise UsageError(f"{self.config} {problem}. Restore it from {where}.")
        return settings

    def begin_session(self, steps: int, config: str, details: dict[str, Any]) -> None:
        """Note in the journal how the `config` differs from the last session's, then write it."""
        last = (journal.sessions(self.journal) or [{}])[-1]
        if "config" in last:  # Not the file, which the user may have edited.
            before = files.loaded(last["config"])
        else:
            before = files.read(self.config) if self.config.exists() else {}
        changes = stored.changes(before, files.loaded(config)) if before else {}
        # First, since the journal is what shows that a config.yaml is a run's.
        journal.append(
            self.journal, journal.SESSION, steps, **details, changes=changes, config=config
        )
        replace_file(self.config, config)

    @contextmanager
    def naming_its_directory(self) -> Iterator[None]:
        """An env that fails here may depend on the working directory that it was trained in."""
        here, sessions = os.getcwd(), journal.sessions(self.journal)
        there = sessions[-1].get("directory") if sessions else None
        try:
            yield
        except OutpaceError as error:
            is_missing = re.search("No such file|FileNotFound|No module named", str(error))
            if there != here and (is_missing or (there and isinstance(error, EnvError))):
                where = printable(str(there or "another folder, perhaps"))
                hint = f"It was trained in {where}. If it uses relative paths, run it from there."
                error.args = (f"{error.args[0].rstrip('.')}. {hint}",)
                if isinstance(error, EnvError):
                    error.problem = error.args[0]
            raise

    def _what_it_is_instead(self) -> str:
        if inside := sorted(self.path.glob("*/config.yaml"), key=os.path.getmtime):
            return f"it holds runs. Name one, such as the newest: {inside[-1].parent}"
        beside = [config.parent.name for config in self.path.parent.glob("*/config.yaml")]
        hint = suggest(self.path.name, beside)
        if self.path.exists():
            return f"it has no config.yaml.{hint}"
        return "it does not exist." + (hint or " A new run makes it only as training begins.")

    def refuse_if_occupied(self) -> None:
        if self.holds_a_run():
            raise UsageError(
                f"{self.path} already holds a run. Add --resume to go on with it, "
                "or choose another --out."
            )
        leftovers = [LOCK, self.config.name + PARTIAL]  # Of a run killed as it began.
        leftovers += [self.journal.name] if journal.sessions(self.journal) else []
        if self.path.exists() and (
            not self.path.is_dir() or any(name not in leftovers for name in os.listdir(self.path))
        ):
            raise UsageError(
                f"{self.path} is not an empty folder, and holds no run. Choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. The system drops the lock when a process dies, however it dies."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another process is training in {self.path}. Stop it first, or wait for it."
            ) from None
        except NotImplementedError:  # Some cluster file systems have no locks.
            pass
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from None
        self._identity = self.path.stat()
        try:
            yield
        finally:
            self._identity = None
            lock.release()


class _Following(os.PathLike[str]):
    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder, self._name = folder, name

    def __fspath__(self) -> str:
        self._folder.require_present()
        return str(self._folder.path / self._name)

"""A run's folder: the paths of its files, and the lock that allows one writer at a time."""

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
from urllib.parse import quote

from outpace.config import files, stored
from outpace.run import journal
from outpace.utils.files import PARTIAL, is_same_file, replace_file
from outpace_worker import names
from outpace_worker.errors import EnvError, OutpaceError, UsageError, printable, suggest

if TYPE_CHECKING:
    from outpace.run.checkpoint_store import CheckpointStore

LOCK = ".lock"
_CHECKPOINTS = "checkpoints/step-*/checkpoint.json"

log = logging.getLogger("outpace")


def _child(name: str) -> property:
    return property(lambda folder: folder.path / name)


class RunFolder:
    config = _child("config.yaml")
    metrics = _child("metrics.csv")
    evaluations = _child("evaluations.csv")
    replay = _child("replay")
    summary = _child("summary.json")
    trace = _child("trace.json")
    journal = _child("journal.jsonl")
    videos = _child("videos")
    live = _child(".live")  # Frames on their way to a viewer.
    study = _child("study.db")  # Only in a folder that `tune` made.
    trials = _child("trials")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, because envs change the working directory.
        self._path = Path(names.full_path(path))
        self._identity: os.stat_result | None = None  # Set while the folder is locked.

    @property
    def path(self) -> Path:
        """The current path. If a locked folder is moved, its open lock file shows where to."""
        if (identity := self._identity) and not is_same_file(self._path, identity):
            import psutil

            folders = (Path(file.path).parent for file in psutil.Process().open_files())
            if moved := next(
                (folder for folder in folders if is_same_file(folder, identity)), None
            ):
                log.warning("%s has been moved. Saving continues in %s", self._path, moved)
                self._path = moved
        return self._path

    def following(self, file: Path) -> os.PathLike[str]:
        """Return a path to one of the run's files that stays valid if the folder is moved."""
        return _MovablePath(self, file.name)

    def require_present(self) -> None:
        """Check before a write that the path is still this folder, and not a new one."""
        if self._identity and not is_same_file(self.path, self._identity):
            raise OutpaceError(
                f"{self._path} has been deleted, or moved to another disk, so training stops. "
                "If it was moved, resume it from its new location."
            )

    @property
    def checkpoints(self) -> CheckpointStore:
        return self._store("checkpoints")

    @property
    def opponents(self) -> CheckpointStore:
        """The past snapshots of self-play."""
        return self._store("opponents")

    def replay_of(self, policy: str | None) -> Path:
        """`policy` is None in a run that has only one."""
        return self.replay if policy is None else self.path / f"replay-{quote(policy, safe='')}"

    def _store(self, name: str) -> CheckpointStore:
        # Imported here because it loads Numba, which the viewer does not need.
        from outpace.run.checkpoint_store import CheckpointStore

        return CheckpointStore(self.path / name)

    @classmethod
    def new_for(cls, env: Any, suffix: str = "") -> RunFolder:
        """Choose a new folder under runs/, named after the env."""
        label = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        label = re.sub(r"[^\w.-]+", "", re.split(r"[:/\\]", label)[-1]) or "run"
        # The random part separates the jobs of a sweep that start in the same second.
        return cls(f"runs/{label}{suffix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    def room_for_replay(self) -> int:
        """Return the free bytes on the disk, plus the size of the replay that is already saved."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        saved = sum(file.stat().st_size for file in self.path.glob("replay*/*"))
        return shutil.disk_usage(nearest).free + saved

    def holds_a_run(self) -> bool:
        # A config.yaml alone proves nothing, since it may be the user's own file.
        has_begun = journal.sessions(self.journal) or any(self.path.glob(_CHECKPOINTS))
        return self.config.is_file() and bool(has_begun)

    def holds_a_study(self) -> bool:
        return self.study.is_file() and not self.holds_a_run()

    def seed(self, index: int) -> RunFolder:
        """A run of the group that `--seeds` makes in this folder."""
        return RunFolder(self.path / f"seed-{index}")

    def seeds(self) -> list[RunFolder]:
        """The runs of the group in this folder, or none if it holds no group."""
        names = (re.fullmatch(r"seed-(\d+)", path.name) for path in self.path.glob("seed-*"))
        folders = map(self.seed, sorted({int(name[1]) for name in names if name}))
        return [folder for folder in folders if folder.holds_a_run()]

    def settings(self) -> dict[str, Any]:
        if self.holds_a_study():
            raise UsageError(
                f"{self.path} holds a study, not a run. Name one of its trials/, or train its "
                f"winner with: outpace train --config {self.config}"
            )
        if not self.config.is_file():
            raise UsageError(f"{self.path} is not a run folder: {self._why_not_a_run()}")
        return stored.read(self.config)

    def runnable_settings(self) -> dict[str, Any]:
        """Return the settings, after checking that they are enough to run the env again."""
        settings = self.settings()
        if not self.holds_a_run():
            raise UsageError(
                f"{self.path} is not a run folder: it has a config.yaml, but no journal and no "
                f"checkpoint. To train with that file: outpace train --config {self.config}"
            )
        if missing := [key for key in ("env", "algo") if settings.get(key) is None]:
            in_journal = any("config" in entry for entry in journal.sessions(self.journal))
            where = f"the last `config` in {self.journal.name}" if in_journal else "a backup"
            problem = f"has no {' and no '.join(missing)}" if settings else "is empty"
            raise UsageError(f"{self.config} {problem}. Restore it from {where}.")
        return settings

    def begin_session(self, steps: int, config: str, details: dict[str, Any]) -> dict[str, Any]:
        """Record the session in the journal, and write config.yaml. Return the changed settings."""
        last = (journal.sessions(self.journal) or [{}])[-1]
        if "config" in last:  # The user may have edited config.yaml since then.
            before = files.load(last["config"])
        else:
            before = files.read(self.config) if self.config.exists() else {}
        changes = stored.changes(before, files.load(config)) if before else {}
        # The journal is written first, since it marks the folder as a run.
        journal.append(
            self.journal, journal.SESSION, steps, **details, changes=changes, config=config
        )
        replace_file(self.config, config)
        return changes

    @contextmanager
    def hinting_at_directory(self) -> Iterator[None]:
        """Add the working directory of training to errors that a relative path could cause."""
        current, sessions = os.getcwd(), journal.sessions(self.journal)
        trained_in = sessions[-1].get("directory") if sessions else None
        try:
            yield
        except OutpaceError as error:
            is_missing = re.search("No such file|FileNotFound|No module named", str(error))
            if trained_in != current and (
                is_missing or (trained_in and isinstance(error, EnvError))
            ):
                where = printable(str(trained_in or "another folder, perhaps"))
                hint = f"It was trained in {where}. If it uses relative paths, run it from there."
                error.args = (f"{error.args[0].rstrip('.')}. {hint}",)
                if isinstance(error, EnvError):
                    error.problem = error.args[0]
            raise

    def _why_not_a_run(self) -> str:
        if seeds := self.seeds():
            return (
                f"it holds a run for each seed. Name one, such as {seeds[0].path}. To continue "
                "them all, repeat their train command with --resume."
            )
        if runs := sorted(self.path.glob("*/config.yaml"), key=os.path.getmtime):
            return f"it holds runs. Name one, such as the newest: {runs[-1].parent}"
        siblings = [config.parent.name for config in self.path.parent.glob("*/config.yaml")]
        hint = suggest(self.path.name, siblings)
        if self.path.exists():
            return f"it has no config.yaml.{hint}"
        return "it does not exist." + (
            hint or " A new run creates its folder when training begins."
        )

    def refuse_if_occupied(self) -> None:
        if self.holds_a_run():
            raise UsageError(
                f"{self.path} already holds a run. Add --resume to continue it, "
                "or choose another --out."
            )
        if self.seeds():
            raise UsageError(
                f"{self.path} already holds a run for each seed. Give --seeds and --resume to "
                "continue them, or choose another --out."
            )
        leftovers = [LOCK, self.config.name + PARTIAL]  # From a run that was killed at its start.
        if journal.sessions(self.journal):
            leftovers.append(self.journal.name)
        if self.path.exists() and (
            not self.path.is_dir() or any(name not in leftovers for name in os.listdir(self.path))
        ):
            raise UsageError(
                f"{self.path} is not an empty folder, and holds no run. Choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create and lock the folder. The operating system releases the lock if we crash."""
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


class _MovablePath(os.PathLike[str]):
    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder, self._name = folder, name

    def __fspath__(self) -> str:
        self._folder.require_present()
        return str(self._folder.path / self._name)

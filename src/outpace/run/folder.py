"""A run's folder: where things are in it, and who may write to it."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outpace.config import stored
from outpace.run.disk import PARTIAL
from outpace_worker import names
from outpace_worker.errors import UsageError, suggest

if TYPE_CHECKING:
    from outpace.run.checkpoints import Checkpoints

LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, because envs change the working directory.
        self.path = Path(names.full_path(path))
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.evaluations = self.path / "evaluations.csv"
        self.replay = self.path / "replay"
        self.summary = self.path / "summary.json"
        self.trace = self.path / "trace.json"
        self.journal = self.path / "journal.jsonl"
        self.videos = self.path / "videos"
        self.live = self.path / ".live"  # Frames on their way to a viewer.
        self.study = self.path / "study.db"  # If `tune` made the folder, which is then no run's.
        self.trials = self.path / "trials"

    @cached_property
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
        return self.config.is_file() and not self.holds_a_study()

    def holds_a_study(self) -> bool:
        return self.study.is_file()

    def settings(self) -> dict[str, Any]:
        if self.holds_a_study():
            raise UsageError(
                f"{self.path} holds a study, not a run. Name one of its trials/, or train its "
                f"winner with: outpace train --config {self.config}"
            )
        if not self.holds_a_run():
            raise UsageError(f"{self.path} is not a run folder: {self._what_it_is_instead()}")
        return stored.read(self.config)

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
        leftovers = (LOCK, self.config.name + PARTIAL)  # Of a run killed as it began.
        if self.path.exists() and (
            not self.path.is_dir() or any(name not in leftovers for name in os.listdir(self.path))
        ):
            raise UsageError(f"{self.path} is not an empty folder. Choose another --out.")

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
        try:
            yield
        finally:
            lock.release()

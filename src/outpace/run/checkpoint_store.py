"""A run's `checkpoints` folder: find, add and delete checkpoints.

A checkpoint is written under another name and then renamed, so a crash never leaves half of one.
"""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from outpace.config import values
from outpace.run import checkpoints
from outpace.run.checkpoints import Checkpoint
from outpace.utils.files import PARTIAL, delete, rename, sync_folder
from outpace_worker.errors import UsageError

Kind = Literal["step", "best"]

_TEMPORARY = "temporary"  # An empty file that marks a checkpoint which the next one replaces.

log = logging.getLogger("outpace")


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def latest(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or None if the run has never saved one."""
        checkpoint = self._newest("step")
        if checkpoint is None and self._paths("step"):
            raise UsageError(
                f"Every checkpoint in {self._folder} is damaged. Restore one from a backup, "
                "or delete that folder to start the run again."
            )
        return checkpoint

    def best(self) -> Checkpoint | None:
        return self._newest("best")

    def all(self) -> list[Checkpoint]:
        """Return every undamaged checkpoint but the best, oldest first."""
        found = (_read_newest({step: path}) for step, path in sorted(self._paths("step").items()))
        return [checkpoint for checkpoint in found if checkpoint]

    def pick(self, which: str | int) -> Checkpoint:
        """Return the checkpoint that the user named: "latest", "best" or a step."""
        if which in ("latest", "best"):
            checkpoint = (self.best() if which == "best" else None) or self.latest()
            if checkpoint is None:
                raise UsageError(
                    f"{self._folder.parent} has no checkpoint yet. Let it train first."
                )
            return checkpoint
        paths = self._paths("best") | self._paths("step")
        try:
            step = values.count(0)(which)
        except values.InvalidValue:
            step = None
        checkpoint = _read_newest({step: paths[step]}) if step in paths else None
        if checkpoint is None:
            choices = ", ".join(["latest", "best", *map(str, sorted(paths))])
            raise UsageError(f"There is no usable checkpoint {which!r}. Choose from: {choices}.")
        return checkpoint

    def save(
        self, checkpoint: Checkpoint, kind: Kind, keep: int, is_temporary: bool = False
    ) -> None:
        """Write a checkpoint, and then delete all but the newest `keep` of its kind.

        A temporary checkpoint does not count toward `keep`, and is deleted by the next save.
        """
        path = self._path(checkpoint, kind)
        if not path.exists():  # Two checkpoints with the same steps have the same weights.
            self._add(path, checkpoint, is_temporary)
        elif not is_temporary:
            delete(path / _TEMPORARY)
        others = [old for _, old in sorted(self._paths(kind).items(), reverse=True) if old != path]
        permanent = [old for old in others if not (old / _TEMPORARY).exists()]
        others_to_keep = keep if is_temporary else keep - 1
        for old in set(others) - set(permanent[:others_to_keep]):
            with contextlib.suppress(PermissionError):  # It is open on Windows. Try next time.
                _delete(old, Path.rename)

    def save_evaluation(self, checkpoint: Checkpoint, kind: Kind) -> None:
        """Update a saved checkpoint with the result of evaluating it."""
        checkpoints.write_evaluation(self._path(checkpoint, kind), checkpoint)

    def save_learning(self, checkpoint: Checkpoint) -> None:
        """Update a saved checkpoint with the final verdict on its learning."""
        checkpoints.write_learning(self._path(checkpoint, "step"), checkpoint.progress.learning)

    def delete_best(self) -> None:
        for path in self._paths("best").values():
            _delete(path)

    def clear_after(self, steps: int) -> None:
        """Before a resume, delete unfinished writes and set aside damaged later checkpoints."""
        for partial in self._folder.glob(f"*{PARTIAL}"):
            shutil.rmtree(partial, ignore_errors=True)
        for step, path in self._paths("step").items():
            if step > steps:
                damaged = path.with_name(path.name + ".damaged")
                shutil.rmtree(damaged, ignore_errors=True)
                rename(path, damaged)

    def _add(self, path: Path, checkpoint: Checkpoint, is_temporary: bool) -> None:
        partial = path.with_name(path.name + PARTIAL)
        try:
            # No parents=True: that would create the run's folder again after it has been moved.
            self._folder.mkdir(exist_ok=True)
            partial.mkdir(exist_ok=True)
            if is_temporary:
                (partial / _TEMPORARY).touch()
            checkpoints.write(partial, checkpoint)
            rename(partial, path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sync_folder(self._folder)

    def _newest(self, kind: Kind) -> Checkpoint | None:
        while True:  # A running trainer may replace the checkpoint while we read it.
            paths = self._paths(kind)
            checkpoint = _read_newest(paths)
            if (checkpoint and checkpoint.steps == max(paths)) or paths == self._paths(kind):
                return checkpoint

    def _path(self, checkpoint: Checkpoint, kind: Kind) -> Path:
        return self._folder / f"{kind}-{checkpoint.steps:012d}"

    def _paths(self, kind: Kind) -> dict[int, Path]:
        """Return the saved checkpoints of this kind, by step."""
        matches = ((re.fullmatch(rf"{kind}-(\d+)", p.name), p) for p in self._folder.glob("*"))
        return {int(match[1]): path for match, path in matches if match}


def _delete(path: Path, move: Callable[[Path, Path], object] = rename) -> None:
    # Rename first, so that a crash during the deletion leaves nothing that looks complete.
    partial = path.with_name(path.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    move(path, partial)
    shutil.rmtree(partial, ignore_errors=True)


def _read_newest(paths: dict[int, Path]) -> Checkpoint | None:
    """Read the newest checkpoint that is not damaged."""
    for _, path in sorted(paths.items(), reverse=True):
        try:
            return checkpoints.read(path)
        except UsageError:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            if path.exists():
                log.warning("Skipping the damaged checkpoint %s: %s", path, error)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return None

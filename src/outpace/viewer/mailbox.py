"""The files that a training run and the page's server exchange in the run's `.live` folder."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from outpace_worker.capture.queue import FrameQueue
from outpace_worker.spec import Spec

NICENESS = 5  # Of the processes that exist only for the page. Training gets the CPU first.
_WATCH_TIMEOUT = 2.0  # Seconds. A viewer that has not asked for this long has left.
_LATE_SECONDS, _REMOTE_TIMEOUT = 2.5, 20.0  # For a heartbeat, and for one of another machine.
_HEARTBEAT, _SPEC = "heartbeat.json", "spec.json"
_WATCH_PREFIX = "watch-"


class FrameValues(NamedTuple):
    """The critic's value for each frame of a batch."""

    values: list[float | None]
    are_exact: list[bool]  # False where the RNN state was only approximate.


class Mailbox(FrameQueue):
    """The frame queue, with the files that only the trainer and the server use."""

    def watch(self, trajectory: int) -> None:
        """Ask for this trajectory's frames for the next few seconds."""
        with contextlib.suppress(OSError):  # The run may have just ended.
            (self.folder / f"{_WATCH_PREFIX}{trajectory}").touch()

    def watched_trajectories(self) -> list[int]:
        paths = self.folder.glob(f"{_WATCH_PREFIX}*")
        recent = (path for path in paths if _age(path) < _WATCH_TIMEOUT)
        return sorted(int(path.name.removeprefix(_WATCH_PREFIX)) for path in recent)

    def write_heartbeat(self, **facts: Any) -> None:
        self.write_json(_HEARTBEAT, facts | {"host": socket.gethostname(), "pid": os.getpid()})

    def read_heartbeat(self) -> dict[str, Any] | None:
        """Return what the trainer last said of itself, or None if the run is not training."""
        heartbeat, age = self.read_json(_HEARTBEAT), _age(self.folder / _HEARTBEAT)
        if not isinstance(heartbeat, dict) or age < _LATE_SECONDS:
            return heartbeat if isinstance(heartbeat, dict) else None
        # The trainer is dead, or else it is suspended, or an env holds its GIL.
        if heartbeat.get("host") != socket.gethostname():
            return heartbeat if age < _REMOTE_TIMEOUT else None
        try:
            trainer = psutil.Process(heartbeat["pid"])
            is_the_same = trainer.create_time() < time.time() - age + 1  # Ids are reused.
            is_alive = is_the_same and trainer.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return None
        return heartbeat | {"seconds_without_steps": age} if is_alive else None

    def write_spec(self, spec: Spec) -> None:
        self.write_json(_SPEC, spec.to_json())

    def read_spec(self) -> Spec | None:
        data = self.read_json(_SPEC)
        return Spec.from_json(data) if data else None

    def session_id(self) -> int:
        """Return a number that changes whenever a training session starts."""
        try:
            return (self.folder / _SPEC).stat().st_mtime_ns
        except OSError:
            return 0

    def write_values(self, batch_path: Path, values: FrameValues) -> None:
        self.write_json(f"{batch_path.stem}.values", values)

    def read_values(self, batch_path: Path) -> FrameValues | None:
        data = self.read_json(f"{batch_path.stem}.values")
        return FrameValues(*data) if data else None

    def delete_batch(self, batch_path: Path) -> None:
        batch_path.unlink(missing_ok=True)
        batch_path.with_suffix(".values").unlink(missing_ok=True)


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return math.inf

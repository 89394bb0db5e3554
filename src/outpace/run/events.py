"""TensorBoard events."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from outpace.run.folder import RunFolder

_SECONDS_APART = 0.25  # A fast run makes hundreds of rows a second, more than a chart can show.


class EventsFile:
    """Holds rows until `flush`, which keeps TensorBoard's import out of the way of the start."""

    def __init__(self, folder: RunFolder, from_steps: int) -> None:
        self._folder = folder
        self._name = f"events.out.tfevents.{time.time_ns() // 1000}.{os.getpid()}"
        self._from_steps = from_steps
        self._pending: list[tuple[float, Mapping[str, float | None]]] = []
        self._kept: list[tuple[float, Mapping[str, float | None]]] = []

    def keep(self, row: Mapping[str, float | None]) -> None:
        """A row that is never thinned out."""
        self._kept.append((time.time(), row))

    def write(self, row: Mapping[str, float | None]) -> None:
        now = time.time()
        if len(self._pending) > 1 and self._pending[-1][0] - self._pending[-2][0] < _SECONDS_APART:
            self._pending.pop()
        self._pending.append((now, row))

    def flush(self) -> None:
        if not (self._pending or self._kept):
            return
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        pending, self._pending, self._kept = self._pending + self._kept, [], []
        path, events = self._folder.path / self._name, []
        if not path.exists():
            began, restart = pending[0][0], SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=began, file_version="brain.Event:2"))
            # Tells TensorBoard to forget what a crashed session logged past its checkpoint.
            events.append(Event(wall_time=began, step=self._from_steps + 1, session_log=restart))
        for moment, row in pending:
            events.append(event := Event(wall_time=moment, step=row["steps"]))
            for name, value in row.items():
                if value is not None and name != "steps":
                    event.summary.value.add(tag=name.encode(errors="replace"), simple_value=value)
        with path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())

"""Write a run's metrics as TensorBoard events."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_SECONDS_BETWEEN_ROWS = 1.0  # A fast run logs hundreds of rows a second, too many for a chart.


class _Row(NamedTuple):
    wall_time: float
    values: Mapping[str, float | None]


class EventsWriter:
    """Buffers rows until `flush`, so that importing TensorBoard does not delay the start."""

    def __init__(self) -> None:
        self._updates: list[_Row] = []
        self._evaluations: list[_Row] = []
        self._writer: Any = None
        self._folder: Path | None = None

    def add_update(self, row: Mapping[str, float | None]) -> None:
        """Buffer a row. It replaces the newest row if that one came too soon after the last."""
        rows = self._updates
        if len(rows) > 1 and rows[-1].wall_time - rows[-2].wall_time < _SECONDS_BETWEEN_ROWS:
            rows.pop()
        rows.append(_Row(time.time(), row))

    def add_evaluation(self, row: Mapping[str, float | None]) -> None:
        self._evaluations.append(_Row(time.time(), row))

    def flush(self, folder: Path) -> None:
        """Write the buffered rows. A new events file starts if the run's folder has moved."""
        rows, self._updates, self._evaluations = self._updates + self._evaluations, [], []
        if not rows:
            return
        if folder != self._folder:
            self.close()
            self._writer, self._folder = _open_writer(folder), folder
        for wall_time, values in rows:
            for name, value in values.items():
                if value is not None and name != "steps":
                    tag = name.encode(errors="replace").decode()
                    self._writer.add_scalar(tag, value, values["steps"], wall_time=wall_time)
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer, self._folder = self._writer, None, None
        if writer is not None:
            writer.close()


def _open_writer(folder: Path) -> Any:
    if "tensorflow" not in sys.modules:
        # Unless this module exists, TensorBoard imports an installed TensorFlow, which is slow.
        sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    from tensorboard.summary import Writer

    return Writer(str(folder))

"""Slices and counters in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

FORMAT = 1


class Trace:
    """Collects trace events. All times are in seconds."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._rows: dict[tuple[int, str], int] = {}

    def name_process(self, process: int, name: str) -> None:
        self._events.append(
            {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
        )

    def slice(
        self, process: int, row: str, name: str, start: float, end: float, **details: Any
    ) -> None:
        """Add a slice. Two slices in the same row must be nested or must not overlap."""
        # Round both ends, since a rounded duration could make neighbours overlap.
        begins, ends = _microseconds(start), _microseconds(end)
        if ends > begins:
            where = {"pid": process, "tid": self._row(process, row), "ts": begins}
            self._events.append(
                {"ph": "X", "name": name, **where, "dur": ends - begins, "args": details}
            )

    def count(self, process: int, name: str, time: float, values: Mapping[str, float]) -> None:
        where = {"pid": process, "ts": _microseconds(time)}
        self._events.append({"ph": "C", "name": name, **where, "args": dict(values)})

    def to_json(self) -> str:
        events = sorted(self._events, key=lambda event: (event.get("ts", 0), -event.get("dur", 0)))
        return json.dumps({"traceEvents": events, "otherData": {"format": FORMAT}}) + "\n"

    def _row(self, process: int, name: str) -> int:
        if (process, name) not in self._rows:
            # Larger than any process id, which Perfetto would treat as a main thread.
            number = self._rows[process, name] = (1 << 23) + len(self._rows)
            where = {"pid": process, "tid": number}
            self._events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": name}})
        return self._rows[process, name]


def _microseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6))

"""`journal.jsonl`: one line for each session, fault, decision, and error that ends a run."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

FORMAT = 1
# The values of `event` in the file.
SESSION, FAULT, DECISION, ERROR = "sitting", "fault", "decision", "error"


def append(path: Path, event: str, steps: int, **details: Any) -> None:
    entry = {"format": FORMAT, "event": event, "time": time.time(), "steps": steps, **details}
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):  # A crash cut the last line short.
            file.write(b"\n")
        file.write(json.dumps(entry).encode() + b"\n")


def sessions(path: Path) -> list[dict[str, Any]]:
    return [entry for entry in read(path) if entry.get("event") == SESSION]


def read(path: Path) -> list[dict[str, Any]]:
    """Return the entries, oldest first. Lines that a crash cut short are skipped."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and entry.get("format") == FORMAT:
            entries.append(entry)
    return entries

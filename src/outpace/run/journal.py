"""`journal.jsonl`: a line for each sitting's plan and settings, and for each fault."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

FORMAT = 1
SESSION, FAULT = "sitting", "fault"


def append(path: Path, event: str, steps: int, **details: Any) -> None:
    entry = {"format": FORMAT, "event": event, "time": time.time(), "steps": steps, **details}
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        is_torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * is_torn + json.dumps(entry).encode() + b"\n")


def sessions(path: Path) -> list[dict[str, Any]]:
    return [entry for entry in read(path) if entry.get("event") == SESSION]


def read(path: Path) -> list[dict[str, Any]]:
    """Oldest first, without any line that a crash has torn."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and entry.get("format") == FORMAT:
            entries.append(entry)
    return entries

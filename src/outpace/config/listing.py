"""What `outpace settings` prints."""

from __future__ import annotations

import json
import shutil
import textwrap

from outpace.config import schema
from outpace.config.algorithms import AUTO


class Listing:
    def __init__(self, algo: str) -> None:
        self._rows = schema.settings(algo)
        self._algo = algo

    def to_json(self) -> str:
        rows = {
            key: {"default": default, "meaning": meaning} for key, default, meaning in self._rows
        }
        return json.dumps(rows, indent=2)

    def __str__(self) -> str:
        width = max(shutil.get_terminal_size((120, 0)).columns, 60)
        rows = [
            textwrap.fill(f"{key:<20}{default:<16} {meaning}", width, subsequent_indent=" " * 37)
            for key, default, meaning in [("KEY", "DEFAULT", "MEANING"), *self._rows]
        ]
        whose = f"--algo {self._algo}. Other algorithms have some of their own"
        if self._algo == AUTO:
            whose = "all algorithms. --algo NAME lists those that one takes"
        notes = (
            f'These are the settings of {whose}. A "planned" default is chosen by measuring, and '
            """one "by spaces" depends on the algorithm and the env's spaces."""
        )
        return "\n".join([*rows, "", textwrap.fill(notes, width)])

"""The file that the trainer shares with the parent process that restarts it after a crash.

The file has two bytes that show whether a step hangs, then JSON, then the stack of a crash.
"""

from __future__ import annotations

import json
import mmap
from typing import Any

JSON_START = 2


class SharedState:
    """One process writes at a time: the trainer while it lives, and otherwise its parent."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.memory = mmap.mmap(descriptor, size)

    def read(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self.memory[JSON_START:].rstrip(b"\0") or b"{}")
        return state

    def update(self, **values: Any) -> None:
        text = json.dumps(self.read() | values).encode()
        self.memory[JSON_START:] = text.ljust(len(self.memory) - JSON_START, b"\0")

    def is_in_the_same_step(self) -> bool:
        """Whether the env is in the same step as at the last call. Each step clears the byte."""
        is_in_env, was_seen = self.memory[:JSON_START]
        self.memory[1] = 1
        return bool(is_in_env and was_seen)


_state: SharedState | None = None


def attach(state: SharedState) -> None:
    global _state
    _state = state


def report(**values: Any) -> None:
    """It does nothing in a process that has no such parent."""
    if _state:
        _state.update(**values)


def in_env_flag() -> memoryview:
    """Set its item to 1 before each step in this process, and to 0 after it."""
    return memoryview(_state.memory if _state else bytearray(JSON_START))[:JSON_START].cast("H")

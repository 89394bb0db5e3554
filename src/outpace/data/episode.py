"""The result of one finished episode."""

from __future__ import annotations

from typing import NamedTuple


class Episode(NamedTuple):
    trajectory: int
    reward: float
    length: int
    info: dict[str, float]
    is_last: bool  # False if it is one agent's, and the multi-agent env's own episode goes on.

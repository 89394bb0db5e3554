"""The result of one finished episode."""

from __future__ import annotations

from typing import NamedTuple


class Episode(NamedTuple):
    trajectory: int
    reward: float
    length: int
    info: dict[str, float]
    is_last: bool  # False if it is one agent's, and the multi-agent env's own episode goes on.
    # These two are set only in a multi-agent env.
    last_reward: float = 0.0
    opponent: int = 0  # The id of the `Opponent` that played it, if any.

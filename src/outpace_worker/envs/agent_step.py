"""What every kind of multi-agent env reports for an agent."""

from __future__ import annotations

from typing import Any, NamedTuple

# The observation of an agent that is not in the env, but whose episode goes on. It reads as zeros.
ABSENT = object()


class AgentStep(NamedTuple):
    """One agent's result from a step. `ending` holds the status bits that end an episode."""

    observation: Any
    reward: float
    ending: int
    info: Any
    kind: str = ""  # The name of its `Role`, if the agent's own name is not that.
    team: Any = None  # The id of its group in Unity.
    team_reward: float | None = None  # The group's part of `reward`. None means all of it.

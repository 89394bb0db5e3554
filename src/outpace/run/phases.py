"""The phases into which a run's time is divided, with their descriptions."""

from __future__ import annotations

from typing import NamedTuple


class Phase(NamedTuple):
    doing: str
    remedy: str  # Shown when this phase takes the most time.


PHASES = {
    "env": Phase("stepping the env", "a cheaper step, or more envs at once, would help most"),
    "reset": Phase("resetting the env", "a cheaper reset would help most"),
    "inference": Phase("choosing actions", "more envs would share that cost"),
    "learning": Phase("learning", "fewer gradient steps or a smaller network would cut it"),
    "other": Phase(
        "logging, saving, evaluating and the callback",
        "a longer run, or less of those, would cut it",
    ),
}


COLLECTION_PHASES = ("env", "reset", "inference")
QUEUED = "queued"  # The part of those three in which actors waited for a core.


def with_learning(collection: dict[str, float], idle: float, shared: float) -> dict[str, float]:
    """Add the learning phase: collection's `idle` seconds, and those that an update slowed it by.

    `shared` is how long an update ran beside the actors, on their machine.
    """
    total = sum(collection[phase] for phase in COLLECTION_PHASES)
    taken = min(collection.get(QUEUED, 0.0), shared, total)
    left = 1 - taken / total if taken else 1.0
    return {phase: left * collection[phase] for phase in COLLECTION_PHASES} | {
        "learning": idle + taken
    }

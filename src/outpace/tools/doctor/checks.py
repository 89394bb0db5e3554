"""Run the doctor's own checks on an env, beyond the timings that the planner takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import EnvMeasurements
from outpace_worker.errors import EnvError, Fault

ENDLESS_STEPS = 1500  # If no episode ends in this many steps, episodes are assumed never to end.
_ROUND_SECONDS = 0.3
_MIN_ROUNDS, _MAX_ROUNDS = 3, 10
_PROFILE_SECONDS = 0.7
_MIN_LEAK_BYTES = 1e6  # In each round.
_DANGEROUS_LEAK_BYTES = 300e6  # The checks stop here, before they fill the memory.
_SEED_SECONDS, _SEED_STEPS = 0.15, 30


class MemoryLeak(NamedTuple):
    bytes: int
    steps: int


@dataclass
class Diagnostics:
    """What the checks found. A field keeps its default if a fault came before its check."""

    seen: dict[str, Any] = field(default_factory=dict)  # Totals from the random steps.
    profile: dict[str, Any] = field(default_factory=dict)
    leak: MemoryLeak | None = None
    seeding: str | None = None
    render_seconds: float | None = None
    fault: Fault | None = None

    @property
    def has_dangerous_leak(self) -> bool:
        return self.leak is not None and self.leak.bytes > _DANGEROUS_LEAK_BYTES


def run_checks(probe: EnvProbe, env: EnvMeasurements) -> Diagnostics:
    """Stop at the env's first fault, and keep the results up to that point."""
    found = Diagnostics()
    try:
        _step_randomly(probe, env, found)
        if found.has_dangerous_leak:
            return found
        found.render_seconds = _ask(probe, "render_seconds")
        found.profile = _ask(probe, "hot_spots", _PROFILE_SECONDS)
        found.seeding = _ask(probe, "seeding", int(min(_SEED_STEPS, 2 + _SEED_SECONDS / env.step)))
    except _EnvFailed as failed:
        found.fault = failed.fault
    except EnvError as error:  # An env in this process raises, where a worker returns a Fault.
        found.fault = Fault.of(error)
    return found


def find_leak(memory: list[tuple[int, int]]) -> MemoryLeak | None:
    """Look for growth in every round, given the (bytes, steps) after each round.

    Growth during the first round is not measured, since caches fill then.
    """
    growth = [after - before for (before, _), (after, _) in pairwise(memory)]
    is_steady = len(growth) > 1 and min(growth) > max(_MIN_LEAK_BYTES, max(growth) / 5)
    if is_steady or sum(growth) > _DANGEROUS_LEAK_BYTES:
        return MemoryLeak(sum(growth), steps=memory[-1][1] - memory[0][1])
    return None


class _EnvFailed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def _ask(probe: EnvProbe, *request: Any) -> Any:
    answer = probe.ask(*request)
    if isinstance(answer, Fault):
        raise _EnvFailed(answer)
    return answer


def _step_randomly(probe: EnvProbe, env: EnvMeasurements, found: Diagnostics) -> None:
    memory: list[tuple[int, int]] = []
    while len(memory) < _MIN_ROUNDS or _needs_more_steps(found.seen, env, rounds=len(memory)):
        found.seen = _ask(probe, "sanity_check", _ROUND_SECONDS)
        if found.seen["fault"]:
            raise _EnvFailed(found.seen["fault"])
        memory.append((probe.process_usage().bytes(), found.seen["steps"]))
        found.leak = find_leak(memory)
        if found.has_dangerous_leak:
            return


def _needs_more_steps(seen: dict[str, Any], env: EnvMeasurements, rounds: int) -> bool:
    """Return whether a few more rounds would show if episodes ever end."""
    if seen["episodes"] or env.episode_limit:
        return False
    steps: int = seen["steps"]
    return steps < ENDLESS_STEPS <= steps * _MAX_ROUNDS / rounds

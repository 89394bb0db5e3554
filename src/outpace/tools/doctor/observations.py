"""What the doctor observes of an env, beyond the timings that a plan needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import EnvMeasurements
from outpace_worker.errors import EnvError, Fault

ENDLESS_STEPS = 1500  # With no ending in so many, an env is taken to have none.
_ROUND_SECONDS = 0.3
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 10
_PROFILE_SECONDS = 0.7
_LEAST_GROWTH = 1e6  # Bytes in a round.
_DANGEROUS_GROWTH = 300e6
_SEED_SECONDS, _SEED_STEPS = 0.15, 30


@dataclass
class Symptoms:
    seen: dict[str, Any] = field(default_factory=dict)  # By the check-up.
    profile: dict[str, Any] = field(default_factory=dict)
    leak: tuple[float, int] | None = None  # Bytes gained, in so many steps.
    seeding: str | None = None
    render: float | None = None
    fault: Fault | None = None


def observe(instances: EnvProbe, env: EnvMeasurements) -> Symptoms:
    """A fault ends it: what has been seen until then is kept."""
    symptoms = Symptoms()

    def ask(*question: Any) -> Any:
        answer = instances.ask(*question)
        if isinstance(answer, Fault):
            raise _Stopped(answer)
        return answer

    try:
        footprints: list[tuple[int, int]] = []  # Bytes, after so many steps.
        while len(footprints) < _LEAST_ROUNDS or _is_undecided(symptoms, env, len(footprints)):
            symptoms.seen = ask("check_up", _ROUND_SECONDS)
            if symptoms.seen["fault"]:
                raise _Stopped(symptoms.seen["fault"])
            footprints.append((instances.footprint().bytes(), symptoms.seen["steps"]))
            symptoms.leak = _leak(footprints)
            if symptoms.leak and symptoms.leak[0] > _DANGEROUS_GROWTH:
                return symptoms
        symptoms.render = ask("render_seconds")
        symptoms.profile = ask("hot_spots", _PROFILE_SECONDS)
        symptoms.seeding = ask("seeding", int(min(_SEED_STEPS, 2 + _SEED_SECONDS / env.step)))
    except _Stopped as stopped:
        symptoms.fault = stopped.args[0]
    except EnvError as error:  # The env is in this process.
        symptoms.fault = Fault.of(error)
    return symptoms


class _Stopped(Exception):
    """Its argument is the Fault."""


def _is_undecided(symptoms: Symptoms, env: EnvMeasurements, rounds: int) -> bool:
    """Whether a little longer would tell if episodes ever end."""
    steps, is_unseen = symptoms.seen["steps"], not (symptoms.seen["episodes"] or env.episode_limit)
    return is_unseen and steps < ENDLESS_STEPS <= steps * _MOST_ROUNDS / rounds


def _leak(footprints: list[tuple[int, int]]) -> tuple[float, int] | None:
    """The first round is left out, since caches fill then. A leak grows in every later one."""
    grown = [after[0] - before[0] for before, after in pairwise(footprints)]
    is_steady = len(grown) > 1 and min(grown) > max(_LEAST_GROWTH, max(grown) / 5)
    if is_steady or sum(grown) > _DANGEROUS_GROWTH:
        return sum(grown), footprints[-1][1] - footprints[0][1]
    return None

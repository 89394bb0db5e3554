"""Run a Unity scene briefly, to find its behaviours, teams, groups and cameras."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Sequence

from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.unity_agents import set_actions, teams_of, without_team

SURVEY_TICKS, _MAX_TICKS = 32, 1000  # Agents and behaviours may appear late.
# Parts of the names that Unity gives its sensors.
_CAMERA_NAMES, _GRID_NAMES = ("Camera", "RenderTexture"), ("GridSensor", "-OneHot")


class Survey(NamedTuple):
    # The most agents at once of each behaviour. If there are two teams, it is named with its team.
    agents: dict[str, int]
    cameras: list[str]
    has_groups: bool


def survey_scene(unity: Any, requested: Sequence[str], min_ticks: int) -> Survey:
    """With no behaviour requested, it takes all that appear."""
    teams_by_agent: dict[int, str] = {}
    non_blank: set[tuple[str, int]] = set()  # Pairs of a behaviour and a sensor index.
    grouped: set[str] = set()
    counts = []
    unity.reset()
    for tick in range(_MAX_TICKS):
        steps = {team: unity.get_steps(team) for team in unity.behavior_specs}
        for _, terminals in steps.values():
            for agent in terminals.agent_id:
                teams_by_agent.pop(agent, None)
        for team, (decisions, _) in steps.items():
            teams_by_agent.update(dict.fromkeys(decisions.agent_id, team))
            sensors = [i for i, batch in enumerate(decisions.obs) if _has_content(batch)]
            non_blank |= {(without_team(team), i) for i in sensors}
            grouped |= {team} if any(decisions.group_id) else set()
        counts.append(Counter(teams_by_agent.values()))
        if tick >= min_ticks and steps and all(teams_of(unity, name) for name in requested):
            break
        for team in steps:
            set_actions(unity, team)
        unity.step()
    names = _behaviors(unity, requested)
    teams = [team for name in names for team in sorted(teams_of(unity, name))]
    cameras = [
        sensor.name or f"obs_{i}"
        for team in teams
        for i, sensor in enumerate(unity.behavior_specs[team].observation_specs)
        if len(sensor.shape) == 3 and _is_camera(sensor.name, (without_team(team), i) in non_blank)
    ]
    has_two_sides = len({team.partition("?")[2] for team in teams}) == 2
    agents = {
        name: max(sum(count[team] for team in teams_of(unity, name)) for count in counts) or 1
        for name in (teams if has_two_sides else names)
    }
    return Survey(agents, list(dict.fromkeys(cameras)), not grouped.isdisjoint(teams))


def _behaviors(unity: Any, requested: Sequence[str]) -> Sequence[str]:
    names = sorted({without_team(team) for team in unity.behavior_specs})
    if not names:
        raise UsageError("No agent asks for a decision. Give one a Decision Requester.")
    for name in requested:
        if not teams_of(unity, name):
            raise UsageError(
                f"The scene has no {name!r}.{suggest(name, names)} Its behaviours are "
                f"{', '.join(names)}. Pick with --env-arg behavior=NAME."
            )
    return requested or names


def _is_camera(name: str, has_content: bool) -> bool:
    """Go by the name first: a camera without graphics and an empty grid both give a flat colour."""
    if any(part in name for part in _CAMERA_NAMES):
        return True
    return not has_content and not any(part in name for part in _GRID_NAMES)


def _has_content(batch: Any) -> bool:
    """Return whether these images, with channels first or last, are not one flat colour."""
    if batch.ndim != 4:
        return False
    return all((batch != corner).any() for corner in (batch[:, :, :1, :1], batch[:, :1, :1]))

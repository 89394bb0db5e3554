"""Which agents share a policy, and where each policy's values are in the env's arrays.

With several policies, the env's Spec has the fields of all of them, each under its policy's name.
An agent fills only its own policy's columns. So nothing that carries steps needs to know of them.
"""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from outpace_worker.errors import UsageError
from outpace_worker.spec import NO_SIDE, NUMBERS, Field, Role, Spec, spans

Patterns = Mapping[str, Sequence[str]]


class AgentKind(NamedTuple):
    """A PettingZoo agent, or the agents of a Unity behaviour on one team."""

    name: str
    spec: Spec
    policy: str  # Unless the user names another.
    team: Any = None
    slots: int = 1
    usual: int = 1  # How many of the slots usually act.


class PolicyColumns(NamedTuple):
    name: str
    spec: Spec
    slots: np.ndarray[Any, Any]  # For each agent slot, whether it is this policy's.
    env_vector: slice
    vector: np.ndarray[Any, Any]  # With the team's observations and the pending action.
    actions: np.ndarray[Any, Any]
    choices: slice  # Of the action mask.
    images: slice


def multi_agent_spec(kinds: Sequence[AgentKind], patterns: Patterns | None) -> Spec:
    chosen = match_names(patterns or {}, [kind.name for kind in kinds], "policies")
    kinds = [kind._replace(policy=chosen.get(kind.name, kind.policy)) for kind in kinds]
    teams = list(dict.fromkeys(kind.team for kind in kinds))
    roles = tuple(
        Role(kind.name, kind.policy, teams.index(kind.team) if len(teams) == 2 else NO_SIDE)
        for kind in kinds
        for _ in range(kind.slots)
    )

    def spec_for(members: Sequence[AgentKind]) -> Spec:
        spare = len(roles) - sum(min(kind.usual, kind.slots) for kind in members)
        return replace(
            members[0].spec, is_multi_agent=True, agents=len(roles), spare_slots=spare, roles=roles
        )

    policies = []
    for name in dict.fromkeys(kind.policy for kind in kinds):
        first, *others = members = [kind for kind in kinds if kind.policy == name]
        for other in others:
            if not have_equal_spaces(first.spec, other.spec):
                raise UsageError(
                    f"The agents {first.name!r} and {other.name!r} have different spaces, so they "
                    f"cannot share the policy {name!r}. Give them a policy each."
                )
        policies.append((name, spec_for(members)))
    return policies[0][1] if len(policies) == 1 else with_policies(spec_for(kinds), policies)


def with_policies(whole: Spec, policies: Sequence[tuple[str, Spec]]) -> Spec:
    def under_names(side: str) -> list[Field]:
        named = ((name, field) for name, spec in policies for field in getattr(spec, side))
        return [replace(field, path=(name, *field.path)) for name, field in named]

    return replace(
        whole,
        observations=tuple(under_names("observations")),
        actions=tuple(sorted(under_names("actions"), key=lambda field: field.kind != NUMBERS)),
        action_tree=None,
        text_paths=(),
        policies=tuple(policies),
    )


def have_equal_spaces(one: Spec, other: Spec) -> bool:
    return not one.mismatch(other) and one.actions == other.actions


def match_names(patterns: Patterns, names: Sequence[str], setting: str) -> dict[str, str]:
    """For each name that a pattern matches, the first key that has such a pattern."""
    matches: dict[str, str] = {}
    for key, own in patterns.items():
        for pattern in own:
            # A Unity behaviour is matched with or without its team.
            found = [n for n in names if any(fnmatchcase(x, pattern) for x in (n, n.split("?")[0]))]
            if not found:
                raise UsageError(
                    f"In {setting}, {pattern!r} matches no agent. The agents are "
                    f"{', '.join(names):.300}. Use * for any text."
                )
            matches = {**dict.fromkeys(found, key), **matches}
    return matches


def all_columns(spec: Spec) -> PolicyColumns:
    vector, actions = np.arange(spec.vector_size), np.arange(spec.action_size)
    everything, slots = slice(None), np.ones(spec.agents, bool)
    return PolicyColumns("", spec, slots, everything, vector, actions, everything, everything)


def columns_by_policy(spec: Spec) -> list[PolicyColumns]:
    found, width, choices, images = [], 0, 0, 0
    env_width = spec.env_vector_size
    for name, own in spec.policies:
        own_spans = [s for f, s in zip(spec.actions, spans(spec.actions)) if f.path[0] == name]
        actions = np.r_[tuple(own_spans)]
        env_vector = slice(width, width + own.env_vector_size)
        pending = env_width + spec.team_inputs + actions[: None if spec.action_delay else 0]
        vector = np.r_[env_vector, env_width : env_width + spec.team_inputs, pending]
        slots = np.array([role.policy == name for role in spec.roles])
        own_choices = slice(choices, choices + sum(own.branches))
        own_images = slice(images, images + len(own.images))
        found.append(
            PolicyColumns(name, own, slots, env_vector, vector, actions, own_choices, own_images)
        )
        width, choices, images = env_vector.stop, own_choices.stop, own_images.stop
    return found or [all_columns(spec)]


def columns_by_slot(spec: Spec) -> list[PolicyColumns]:
    policies = columns_by_policy(spec)
    return [next(each for each in policies if each.slots[slot]) for slot in range(spec.agents)]

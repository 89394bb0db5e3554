"""The preprocessing settings, and the Spec that an env has under them."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, Mapping

from outpace_worker.envs import atari
from outpace_worker.envs.async_agents import async_agents_spec, has_async_agents
from outpace_worker.envs.hindsight import has_goals
from outpace_worker.envs.pettingzoo import is_pettingzoo, pettingzoo_spec
from outpace_worker.envs.policies import Patterns, with_policies
from outpace_worker.envs.spaces import read_spec
from outpace_worker.envs.teams import OWN_INPUTS
from outpace_worker.envs.vector import is_vector
from outpace_worker.envs.vector_api import is_bare_sync_vector
from outpace_worker.errors import UsageError, suggest
from outpace_worker.spec import FIELD_FLAGS, IMAGE, NUMBERS, Field, Spec


@dataclass(frozen=True)
class Preprocessing:
    action_repeat: int = 1
    image_size: tuple[int, int] | None = None
    frame_stack: int = 1
    max_episode_steps: int | None = None
    action_delay: int = 0
    action_masks: bool = True
    max_agents: int | None = None
    hindsight: bool = False
    critic_only: tuple[str, ...] | None = None
    # These four are None to use what the env declares.
    entity_keys: tuple[str, ...] | None = None
    goal_keys: tuple[str, ...] | None = None
    policies: Patterns | None = None
    teams: Patterns | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], is_atari: bool) -> Preprocessing:
        return cls(**cls.select({**(atari.DEFAULTS if is_atari else {}), **settings}))

    @classmethod
    def select(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `settings` that are preprocessing settings."""
        return {field.name: settings[field.name] for field in fields(cls) if field.name in settings}


def spec_of(env: Any, settings: Preprocessing, is_atari: bool) -> Spec:
    """Read the Spec of an env of any API."""
    spec = _raw_spec(env, settings)
    if is_atari:
        screen = (*env.unwrapped.observation_space.shape[:2], 3)
        spec = replace(spec, observations=(replace(spec.observations[0], screen=screen),))
    if spec.is_turn_based and settings.action_repeat > 1:
        raise UsageError("The env's agents take turns, so none can act twice. Use action_repeat=1.")
    _require_known_keys([own for _, own in spec.policies] or [spec], settings)
    has_teams = bool(settings.teams)
    if settings.teams is None and not spec.is_turn_based:
        # A critic that sees little, as a speaker's does, needs what the other agents see.
        has_teams = env.has_teams if spec.is_endless else bool(spec.policies)

    def preprocessed(own: Spec) -> Spec:
        return replace(
            own,
            action_repeat=settings.action_repeat,
            frame_stack=settings.frame_stack,
            action_delay=settings.action_delay,
            is_endless=spec.is_endless,
            is_turn_based=spec.is_turn_based,
            spare_slots=spec.agents - 1 if spec.is_turn_based else own.spare_slots,
            team_inputs=OWN_INPUTS + spec.env_vector_size if has_teams else 0,
        )

    policies = [(name, preprocessed(_with_flags(own, settings))) for name, own in spec.policies]
    if policies:
        return with_policies(preprocessed(spec), policies)
    return preprocessed(_with_flags(spec, settings))


def _raw_spec(env: Any, settings: Preprocessing) -> Spec:
    size, policies = settings.image_size, settings.policies
    if has_async_agents(env):
        if settings.teams:
            raise UsageError("A scene's teams are its own groups of agents. Leave teams unset.")
        return async_agents_spec(env, size, settings.max_agents, policies)
    observation_space, action_space = _spaces_of(env)
    if is_pettingzoo(env):
        return pettingzoo_spec(env, size, settings.max_agents, policies, settings.teams)
    if policies or settings.teams:
        raise UsageError("The env has only one agent. Leave policies and teams unset.")
    spec = read_spec(observation_space, action_space, size)
    single = env.envs[0] if is_bare_sync_vector(env) else env
    can_relabel = settings.hindsight and not is_vector(single) and has_goals(single, spec)
    return replace(spec, has_goals=can_relabel)


def _is_under(field: Field, key: str) -> bool:
    """A key names a field, or a Dict of fields. Dots join the keys of nested Dicts."""
    return f"{field.key}.".startswith(f"{key}.")


def _require_known_keys(specs: list[Spec], settings: Preprocessing) -> None:
    observed = [field for spec in specs for field in spec.observations]
    known = list(dict.fromkeys(field.key for field in observed if field.key))
    for setting in FIELD_FLAGS:
        for key in getattr(settings, setting) or ():
            if not any(_is_under(field, key) for field in observed):
                parts = f"Its parts are {', '.join(known)}." if known else "Make it a Dict."
                raise UsageError(
                    f"{setting} names {key!r}, which the observation does not have."
                    f"{suggest(key, known)} {parts}"
                )


def _with_flags(spec: Spec, settings: Preprocessing) -> Spec:
    keys = {flag: getattr(settings, setting) for setting, flag in FIELD_FLAGS.items()}
    observed = []
    for field in spec.observations:
        flags: dict[str, Any] = {
            flag: any(_is_under(field, key) for key in own)
            for flag, own in keys.items()
            if own is not None
        }
        observed.append(_checked(replace(field, **flags)))
    if all(field.is_critic_only or not field.size for field in observed):
        raise UsageError("critic_only leaves the actor nothing to see. Take a key out of it.")
    return replace(spec, observations=tuple(observed))


def _checked(field: Field) -> Field:
    if field.is_entities and not (field.kind == NUMBERS and len(field.shape) == 2):
        raise UsageError(
            f"entity_keys names {field.key!r}, which is {field.describe_space()}. "
            "It must be a Box with a row for each entity, under 32 by 32."
        )
    if field.is_goal and field.kind == IMAGE:
        raise UsageError(f"goal_keys names {field.key!r}, which is an image. Take it out.")
    if field.is_critic_only and (field.is_entities or field.is_goal):
        raise UsageError(f"{field.key!r} cannot be critic_only and also entities or a goal.")
    return field


def _spaces_of(env: Any) -> list[Any]:
    """Return one instance's observation and action spaces. Raise if the object is not an env."""
    prefix = "single_" if is_vector(env) else ""
    spaces = [f"{prefix}observation_space", f"{prefix}action_space"]
    for name in ("step", "reset", *spaces):
        if getattr(env, name, None) is None:
            raise UsageError(
                f"The env is a {type(env).__name__} with no {name}. "
                "An env needs step, reset, observation_space and action_space."
            )
    if hasattr(env, "step_wait") and not is_vector(env):
        raise UsageError("The env is a Stable-Baselines3 VecEnv. Give the single env instead.")
    return [getattr(env, name) for name in spaces]

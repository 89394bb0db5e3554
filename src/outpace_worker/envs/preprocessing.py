"""The preprocessing settings, and the Spec that an env has under them."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, Mapping

from outpace_worker.envs import atari
from outpace_worker.envs.async_agents import async_agents_spec, has_async_agents
from outpace_worker.envs.hindsight import has_goals
from outpace_worker.envs.pettingzoo import is_parallel_env, parallel_env_spec
from outpace_worker.envs.spaces import read_spec
from outpace_worker.envs.vector import is_vector
from outpace_worker.envs.vector_api import is_bare_sync_vector
from outpace_worker.errors import UsageError, suggest
from outpace_worker.spec import Field, Spec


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

    @classmethod
    def of(cls, settings: Mapping[str, Any], is_atari: bool) -> Preprocessing:
        return cls(**cls.select({**(atari.DEFAULTS if is_atari else {}), **settings}))

    @classmethod
    def select(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `settings` that are preprocessing settings."""
        return {field.name: settings[field.name] for field in fields(cls) if field.name in settings}


def spec_of(env: Any, settings: Preprocessing, is_atari: bool) -> Spec:
    """Read the Spec of an env of any API."""
    observation_space, action_space = _spaces_of(env)
    if has_async_agents(env):
        spec = async_agents_spec(env, settings.image_size, settings.max_agents)
    elif is_parallel_env(env):
        spec = parallel_env_spec(env, settings.image_size, settings.max_agents)
    else:
        spec = read_spec(observation_space, action_space, settings.image_size)
        single = env.envs[0] if is_bare_sync_vector(env) else env
        can_relabel = settings.hindsight and not is_vector(single) and has_goals(single, spec)
        spec = replace(spec, has_goals=can_relabel)
    if is_atari:
        screen = (*env.unwrapped.observation_space.shape[:2], 3)
        spec = replace(spec, observations=(replace(spec.observations[0], screen=screen),))
    return replace(
        _with_critic_only(spec, settings.critic_only or ()),
        action_repeat=settings.action_repeat,
        frame_stack=settings.frame_stack,
        action_delay=settings.action_delay,
    )


def _with_critic_only(spec: Spec, keys: tuple[str, ...]) -> Spec:
    """A key names a field, or a Dict of fields. Dots join the keys of nested Dicts."""

    def is_under(field: Field, key: str) -> bool:
        return f"{field.key}.".startswith(f"{key}.")

    known = [field.key for field in spec.observations if field.key]
    for key in keys:
        if not any(is_under(field, key) for field in spec.observations):
            parts = f"Its parts are {', '.join(known)}." if known else "Make it a Dict."
            raise UsageError(
                f"critic_only names {key!r}, which the observation does not have."
                f"{suggest(key, known)} {parts}"
            )
    fields = tuple(
        replace(field, is_critic_only=any(is_under(field, key) for key in keys))
        for field in spec.observations
    )
    if all(field.is_critic_only or not field.size for field in fields):
        raise UsageError("critic_only leaves the actor nothing to see. Take a key out of it.")
    return replace(spec, observations=fields)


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

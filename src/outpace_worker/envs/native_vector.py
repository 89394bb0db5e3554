"""Use an id's registered vector env, but only if it behaves the same as the single env."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.envs import atari
from outpace_worker.envs.compat import EnvAdapter, close_env, method_of, parameters_of
from outpace_worker.envs.masks import KEY, MASK_METHOD
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.registry import creator_of, kwargs_for
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.envs.slots import Observations
from outpace_worker.envs.vector import is_vector
from outpace_worker.spec import Spec

_TRIAL_STEPS = 64


def make_native_vector(
    source: EnvSource, single: Any, spec: Spec, limit: int | None, count: int
) -> Any:
    """Return a vector env of `count` instances, or None if there is none with the same task."""
    if source.registration is None or is_vector(single):
        return None
    if spec.has_goals or method_of(single, MASK_METHOD):  # These need each instance's methods.
        return None
    if not source.is_atari:
        return _make_verified(source.registration, source.args, limit, single, spec, count)
    if limit is not None:
        return None
    height, width = spec.observations[0].shape
    return atari.make_vector(
        source.registration, source.args, spec.action_repeat, (height, width), count
    )


def _make_verified(
    registration: Any, args: dict[str, Any], limit: int | None, single: Any, spec: Spec, count: int
) -> Any:
    entry_point = getattr(registration, "vector_entry_point", None)
    if entry_point is None or registration.additional_wrappers:
        return None
    try:
        create = creator_of(entry_point)
        if ("max_episode_steps" in parameters_of(create)) != (limit is not None):
            return None  # The trial is too short to reveal a different time limit.
        if limit is not None:
            args = {**args, "max_episode_steps": limit}
        trial = create(num_envs=1, **kwargs_for(registration, args))
        try:
            same = _gives_same_episode(EnvAdapter(single, spec, 1, limit), trial, spec)
        finally:
            close_env(trial)
        return create(num_envs=count, **kwargs_for(registration, args)) if same else None
    except Exception:  # The vector env is only an optimisation, and the single env works.
        return None


def _gives_same_episode(single: EnvAdapter, vector: Any, spec: Spec) -> bool:
    """Return whether the same seed and actions give the same episode in both envs."""
    spaces = (single.env.observation_space, single.env.action_space)
    if spaces != (vector.single_observation_space, vector.single_action_space):
        return False
    from gymnasium.vector.utils import iterate

    single_obs, vector_obs = Observations(spec, 1), Observations(spec, 1)
    writer = ObservationWriter(spec)
    write_single, write_vector = writer.to_row(single_obs, 0), writer.to_all_rows(vector_obs)

    def same_obs(one: Any, batch: Any) -> bool:
        write_single(one)
        write_vector(batch)
        return all(
            np.allclose(a, b, atol=1e-5) for a, b in zip(single_obs.arrays, vector_obs.arrays)
        )

    if not same_obs(single.reset(0), vector.reset(seed=0)[0]) or KEY in (single.reset_info or ()):
        return False  # The trial's random actions would ignore the mask.
    vector.action_space.seed(0)
    for _ in range(_TRIAL_STEPS):
        actions = vector.action_space.sample()
        one, batch = single.step(next(iterate(vector.action_space, actions))), vector.step(actions)
        if not (same_obs(one[0], batch[0]) and np.allclose(one[1:4], np.ravel(batch[1:4]))):
            return False
        if one[2] or one[3]:
            break
    return True

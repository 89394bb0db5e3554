"""Use an id's own vector env, but only after it has played the same game as the single one."""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.envs.compat import EnvAdapter, close_env, parameters_of
from outpace_worker.envs.masks import KEY
from outpace_worker.envs.observations import ObservationWriter
from outpace_worker.envs.registry import creator_of, kwargs_for
from outpace_worker.envs.slots import Observations
from outpace_worker.spec import Spec

_TRIAL_STEPS = 64


def native_vector(
    registration: Any, args: dict[str, Any], limit: int | None, single: Any, spec: Spec, count: int
) -> Any:
    """The vector env with `count` copies, or None if there is none that gives the same task."""
    entry_point = getattr(registration, "vector_entry_point", None)
    if entry_point is None or registration.additional_wrappers:
        return None
    try:
        create = creator_of(entry_point)
        if ("max_episode_steps" in parameters_of(create)) != (limit is not None):
            return None  # The trial is too short to notice another time limit.
        if limit is not None:
            args = {**args, "max_episode_steps": limit}
        trial = create(num_envs=1, **kwargs_for(registration, args))
        try:
            same = _plays_alike(EnvAdapter(single, spec, 1, limit), trial, spec)
        finally:
            close_env(trial)
        return create(num_envs=count, **kwargs_for(registration, args)) if same else None
    except Exception:  # It is only a short cut, and the single env is known to work.
        return None


def _plays_alike(single: EnvAdapter, vector: Any, spec: Spec) -> bool:
    """Whether one seed and one list of actions give the same episode in both."""
    spaces = (single.env.observation_space, single.env.action_space)
    if spaces != (vector.single_observation_space, vector.single_action_space):
        return False
    from gymnasium.vector.utils import iterate

    ours, theirs = Observations(spec, 1), Observations(spec, 1)
    writer = ObservationWriter(spec)
    write_ours, write_theirs = writer.to_row(ours, 0), writer.to_all_rows(theirs)

    def alike(one: Any, batch: Any) -> bool:
        write_ours(one)
        write_theirs(batch)
        return all(np.allclose(a, b, atol=1e-5) for a, b in zip(ours.arrays, theirs.arrays))

    if not alike(single.reset(0), vector.reset(seed=0)[0]) or KEY in (single.first_info or ()):
        return False  # Random actions would not do for an env with masks.
    vector.action_space.seed(0)
    for _ in range(_TRIAL_STEPS):
        actions = vector.action_space.sample()
        one, batch = single.step(next(iterate(vector.action_space, actions))), vector.step(actions)
        if not (alike(one[0], batch[0]) and np.allclose(one[1:4], np.ravel(batch[1:4]))):
            return False
        if one[2] or one[3]:
            break
    return True

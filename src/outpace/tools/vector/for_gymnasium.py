"""`outpace.vector`: a replacement for Gymnasium's `SyncVectorEnv` or `AsyncVectorEnv`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from outpace.tools.vector.client import VectorClient
from outpace.tools.vector.worker_envs import EnvResult
from outpace_worker.errors import UsageError


def vector(
    env: Any,
    count: int | None = None,
    *,
    workers: int | None = None,
    copy: bool = True,
    autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    env_arg: Mapping[str, Any] | Iterable[str] | None = None,
    step_timeout: float | str | None = None,
    check_copies: bool = True,
) -> VectorEnv[Any, Any, Any]:
    """Run `count` instances of an env in worker processes, as a Gymnasium vector env.

    `env` is an id, a name, a class or a function, or a list with one of those for each instance.
    Without `copy`, observations are views of shared memory that the next step overwrites.
    """
    mode = AutoresetMode(autoreset_mode)
    client = VectorClient(env, count, workers, env_arg, step_timeout, mode, check_copies)
    return WorkerVectorEnv(client, mode, copy)


class WorkerVectorEnv(VectorEnv[Any, Any, Any]):
    def __init__(self, client: VectorClient, mode: AutoresetMode, copy: bool) -> None:
        self.num_envs = client.count
        self.copy = copy
        self.autoreset_mode = mode
        self.metadata = {**client.metadata, "autoreset_mode": mode}
        self.render_mode = client.render_mode
        self.single_observation_space = client.observation_space
        self.single_action_space = client.action_space
        self.observation_space = batch_space(client.observation_space, client.count)
        self.action_space = batch_space(client.action_space, client.count)
        self._client = client
        self._split = partial(iterate, self.action_space)

    @property  # type: ignore[misc]  # Read-only, as in Gymnasium's own.
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        count = self.num_envs
        if seed is None or isinstance(seed, int | np.integer):
            seed = [None if seed is None else int(seed) + index for index in range(count)]
        if len(seed) != count:
            raise UsageError(f"reset() got {len(seed)} seeds for {count} envs.")
        options = None if options is None else dict(options)
        mask = np.asarray((options or {}).pop("reset_mask", np.ones(count, bool)))
        if mask.shape != (count,) or mask.dtype != bool or not mask.any():
            raise UsageError(f"reset_mask must be {count} booleans, with at least one true.")
        chosen = np.flatnonzero(mask).tolist()
        self._client.start_reset({i: {"seed": seed[i], "options": options} for i in chosen})

    def reset_wait(self) -> tuple[Any, dict[str, Any]]:
        observations, results = self._client.finish(self.copy)
        return observations, self._infos(results)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        try:
            self.step_async(actions)
            return self.step_wait()
        except KeyboardInterrupt:  # It may come between the two, and the next step must work.
            self._client.awaits_finish = False
            raise

    def step_async(self, actions: Any) -> None:
        self._client.start_step(actions, self._split)

    def step_wait(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        (observations, results), layout = self._client.finish(self.copy), self._client.layout
        outcome = layout.rewards.copy(), layout.terminated.copy(), layout.truncated.copy()
        return observations, *outcome, self._infos(results)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self._client.apply(_call, enumerate([(name, args, kwargs)] * self.num_envs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env. A list or a tuple gives each env its own value."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(f"set_attr() got {len(values)} values for {self.num_envs} envs.")
        self._client.apply(_set, enumerate((name, value) for value in values))

    def close_extras(self, **kwargs: Any) -> None:
        self._client.close()

    def _infos(self, results: list[EnvResult]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for index, info, final, _ in results:
            if final:
                infos = self._add_info(
                    infos, {"final_obs": final[0], "final_info": final[1]}, index
                )
            infos = self._add_info(infos, info, index)
        return infos


def _call(env: Any, request: tuple[str, Any, Any]) -> Any:
    name, args, kwargs = request
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def _set(env: Any, request: tuple[str, Any]) -> None:
    env.set_wrapper_attr(*request)

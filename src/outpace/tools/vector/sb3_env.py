"""The `VecEnv` behind `outpace.sb3_vector`. It behaves as `SubprocVecEnv` does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from outpace.tools.vector.client import VectorClient


class WorkerVecEnv(VecEnv):  # type: ignore[misc]
    metadata: dict[str, Any]

    def __init__(self, client: VectorClient) -> None:
        self._client = client
        super().__init__(client.count, client.observation_space, client.action_space)
        self.metadata = client.metadata | self.metadata

    def reset(self) -> Any:
        self._client.start_reset(
            {
                index: {"seed": seed} | ({"options": options} if options else {})
                for index, (seed, options) in enumerate(
                    zip(self._seeds, self._options, strict=True)
                )
            }
        )
        self._reset_seeds()
        self._reset_options()
        observations, results = self._client.finish(copy=True)
        self.reset_infos = [result.info for result in results]
        return observations

    def step_async(self, actions: Any) -> None:
        self._client.start_step(actions, list)

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        # Always a copy: SB3 reads an observation again after the next step.
        (observations, results), layout = self._client.finish(copy=True), self._client.layout
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for index, info, final, _ in results:
            infos[index] = dict(info)
            if final:
                self.reset_infos[index] = info
                infos[index] = {**final[1], "terminal_observation": final[0]}
        timed_out = layout.truncated & ~layout.terminated
        for info, flag in zip(infos, timed_out.tolist(), strict=True):
            info["TimeLimit.truncated"] = flag
        return observations, layout.rewards.copy(), layout.terminated | layout.truncated, infos

    def close(self) -> None:
        self._client.close()

    def get_images(self) -> Sequence[Any]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        warnings.warn(
            f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2
        )
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(None, lambda env: env.has_wrapper_attr(attr_name)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._apply(indices, lambda env: env.get_wrapper_attr(attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._apply(indices, lambda env: setattr(env, attr_name, value))

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        return self._apply(indices, lambda env: env.get_wrapper_attr(method_name)(*args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type[Any], indices: VecEnvIndices = None) -> list[bool]:
        name = wrapper_class.__module__, wrapper_class.__qualname__

        def is_wrapped(env: Any) -> bool:
            # Classes are compared by name, so that the worker need not import PyTorch.
            while env is not env.unwrapped:
                if any((c.__module__, c.__qualname__) == name for c in type(env).__mro__):
                    return True
                env = env.env
            return False

        return self._apply(indices, is_wrapped)

    def _apply(self, indices: VecEnvIndices, function: Callable[[Any], Any]) -> list[Any]:
        chosen = ((index, None) for index in self._get_indices(indices))
        return self._client.apply(lambda env, _: function(env), chosen)

"""`habitat:CONFIG`, and any `RLEnv` of Habitat-Lab."""

from __future__ import annotations

import contextlib
import inspect
import os
import subprocess
from functools import partial
from typing import Any, Callable, Sequence

from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.adapter import LIBRARY, Adapter, Dict, import_client, list_arg

_INSTALL = (
    "In an environment with habitat-sim, which comes from conda, run "
    "`pip install habitat-lab` for the same version"
)
_OBS_SETTINGS = ("obs_keys", "desired_goal_keys", "achieved_goal_keys")  # Keys of `habitat.gym`.
_open_envs: list[Habitat] = []  # The envs that Outpace has open in this process.

EpisodeLoader = Callable[[Sequence[str]], Any]  # Takes scene names, and returns their episodes.


def from_config(location: str, index: int = 0, overrides: Sequence[str] | str = ()) -> Habitat:
    """Make Habitat's task env. Each instance loads only the episodes of its own scenes."""
    habitat = import_client("habitat", _INSTALL)
    _check_none_is_open()
    config = read_config(location, overrides, index)
    source = config.habitat.dataset

    def dataset(scenes: Sequence[str]) -> Any:
        with habitat.config.read_write(source):
            source.content_scenes = list(scenes)
        return habitat.make_dataset(source.type, config=source)

    try:
        scenes = list(source.content_scenes)
        if "*" in scenes:
            scenes = habitat.make_dataset(source.type).get_scenes_to_load(source)
        scenes = sorted(set(scenes))
        first = dataset([scenes[index % len(scenes)]] if scenes else ["*"])
    except (FileNotFoundError, AssertionError) as error:
        # Habitat's error mentions the episodes even when the scenes are missing.
        paths = {"data_path": source.data_path.format(split=source.split)}
        paths["scenes_dir"] = source.scenes_dir
        missing = [f"{key} ({path})" for key, path in paths.items() if not os.path.exists(path)]
        cause = f"there is nothing at its {' or its '.join(missing)}" if missing else error
        raise UsageError(
            f"Habitat cannot load the dataset from {os.getcwd()}: {cause}. Download it, run from "
            "the folder that holds `data`, or give --env-arg overrides=habitat.dataset.KEY=PATH."
        ) from None
    env = import_client("habitat.core.environments", _INSTALL).RLTaskEnv(config, first)
    return Habitat(env, index, scenes, lambda chosen: dataset(chosen).episodes)


def read_config(path: str, overrides: Sequence[str] | str, index: int) -> Any:
    """Read the config for one instance. GPU 0 counts as unset, since all stock configs name it."""
    habitat, override_list = import_client("habitat", _INSTALL), list_arg("overrides", overrides)
    try:
        config = habitat.get_config(path, override_list)
    except Exception as error:  # Hydra raises many exception types.
        raise UsageError(
            f"Habitat cannot read the config {path!r}: {' '.join(str(error).split())}. Give a "
            "file, or one of Habitat's own, such as benchmark/nav/pointnav/pointnav_gibson.yaml."
        ) from None
    renderer = config.habitat.simulator.habitat_sim_v0
    if renderer.gpu_device_id == 0 and not any("gpu_device_id" in each for each in override_list):
        with habitat.config.read_write(renderer):
            renderer.gpu_device_id = index % max(1, _count_gpus())
    return config


def _count_gpus() -> int:
    """Count the GPUs that CUDA can see, which are the ones that habitat-sim numbers."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return len(visible.strip(", ").split(","))
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # There is no driver.
        lines = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=30).splitlines()
        return sum(line.startswith("GPU ") for line in lines)
    return 0


def is_rl_env(cls: Any) -> bool:
    ancestors = cls.__mro__ if inspect.isclass(cls) else ()
    return any((c.__module__, c.__name__) == ("habitat.core.env", "RLEnv") for c in ancestors)


def from_env(env: Any, index: int, user_closes: bool) -> Habitat:
    """Wrap the user's own `RLEnv`, whose episodes are already loaded."""
    _check_none_is_open()
    episodes = list(env.unwrapped.habitat_env.episodes)

    def load(scenes: Sequence[str]) -> list[Any]:
        selected = set(scenes)
        return [episode for episode in episodes if episode.scene_id in selected]

    adapter = Habitat(env, index, sorted({episode.scene_id for episode in episodes}), load)
    if user_closes:  # Outpace would not see that, and would refuse every later env.
        _open_envs.remove(adapter)
    return adapter


def _check_none_is_open() -> None:
    if _open_envs:
        raise UsageError(
            "A process can hold only one Habitat simulator. Leave --plan and --workers unset, or "
            "give as many workers as envs."
        )


class Habitat(Adapter):
    runs_as = LIBRARY
    render_mode = "rgb_array"

    def __init__(self, env: Any, index: int, scenes: Sequence[str], load: EpisodeLoader) -> None:
        self.env, self._core = env, env.unwrapped.habitat_env
        self._index, self._scenes, self._load_episodes = index, scenes, load
        self._episodes = list(self._core.episodes)
        self._obs: Any = None
        self.observation_space = env.observation_space
        gym = self._core._config.get("gym", {})
        if gym.get("obs_keys") and env.observation_space is self._core.observation_space:
            keys = [key for setting in _OBS_SETTINGS for key in gym.get(setting) or ()]
            self.observation_space = Dict(_select(env.observation_space, keys, "sensor"))
        self.action_space = env.action_space
        self._to_habitat_action: Callable[[Any], Any] = lambda a: int(a) if a.shape == () else a
        if env.action_space is self._core.action_space:
            self._flatten_actions(gym.get("action_keys"))
        _open_envs.append(self)

    def prepare_for_training(self, instances: int) -> None:
        """Split the scenes among the instances, because changing scene reloads the simulator."""
        if self._scenes:
            first = self._index % min(instances, len(self._scenes))
            self._episodes = self._load_episodes(self._scenes[first::instances])
            self._core.episodes = list(self._episodes)

    def prepare_for_evaluation(self) -> None:
        """Mix the scenes. By default Habitat runs all the episodes of one scene before the next."""
        with import_client("habitat", _INSTALL).config.read_write(self._core._config) as config:
            config.environment.iterator_options.group_by_scene = False

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.seed(seed)
            if self._episodes:  # The config's seed sets the order of the episodes.
                with import_client("habitat", _INSTALL).config.read_write(self._core._config):
                    self._core._config.seed = seed
                self._core.episodes = list(self._episodes)
        self._obs = self.env.reset()
        return self._obs, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        self._obs, reward, done, info = self.env.step(self._to_habitat_action(action))
        core = self._core
        if not (done or core.episode_over):
            return self._obs, reward, False, False, info
        truncated = bool(core.episode_over and core.task.is_episode_active)  # STOP ends the task.
        return self._obs, reward, not truncated, truncated, {**core.get_metrics(), **(info or {})}

    def render(self) -> Any:
        """Draw the cameras side by side, and the top-down map if the task measures one."""
        drawing = import_client("habitat.utils.visualizations.utils", _INSTALL)
        return drawing.observations_to_image(self._obs, self._core.get_metrics())

    def close(self) -> None:
        if self in _open_envs:
            _open_envs.remove(self)
            self.env.close()

    def _flatten_actions(self, keys: Sequence[str] | None) -> None:
        """Flatten the named actions into one Discrete in the task's order, or into one Box."""
        flat = import_client("habitat.gym.gym_wrapper", _INSTALL)
        named = self._core.action_space
        if keys:
            named = type(named)(_select(named, keys, "action"))
        self.action_space = box = flat.create_action_space(named)
        if box.shape:
            self._to_habitat_action = partial(flat.continuous_vector_action_to_hab_dict, named, box)
        elif keys:  # The task would read an integer as an index into all of its actions.
            names = [name for name in self._core.task.actions if name in keys]
            self._to_habitat_action = lambda a: names[int(a)]


def _select(space: Any, keys: Sequence[str], noun: str) -> dict[str, Any]:
    for key in keys:
        if key not in space.spaces:
            raise UsageError(
                f"habitat.gym names the {noun} {key!r}, which the task lacks."
                f"{suggest(key, space.spaces)} It has: {', '.join(space.spaces)}."
            )
    return {key: space.spaces[key] for key in keys}

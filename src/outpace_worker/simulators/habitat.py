"""`habitat:CONFIG`, and any `RLEnv` of Habitat-Lab."""

from __future__ import annotations

import contextlib
import inspect
import os
import subprocess
from typing import Any, Callable, Sequence

from outpace_worker.errors import UsageError, suggest
from outpace_worker.simulators.adapter import LIBRARY, Adapter, Dict, client, words

_INSTALL = (
    "In an environment with habitat-sim, which comes from conda, run "
    "`pip install habitat-lab` for the same version"
)
_OBSERVED = ("obs_keys", "desired_goal_keys", "achieved_goal_keys")  # In `habitat.gym`.
_open: list[Habitat] = []  # In this process.

Loader = Callable[[Sequence[str]], Any]  # From names of scenes to their episodes.


def from_config(place: str, index: int = 0, overrides: Sequence[str] | str = ()) -> Habitat:
    """Habitat's own task env. Only the episodes of this copy's scenes are ever loaded."""
    habitat = client("habitat", _INSTALL)
    refuse_a_second()
    config = read_config(place, overrides, index)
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
        # Habitat blames the episodes when it is the scenes that are missing.
        paths = {"data_path": source.data_path.format(split=source.split)}
        paths["scenes_dir"] = source.scenes_dir
        absent = [f"{key} ({path})" for key, path in paths.items() if not os.path.exists(path)]
        cause = f"there is nothing at its {' or its '.join(absent)}" if absent else error
        raise UsageError(
            f"Habitat cannot load the dataset from {os.getcwd()}: {cause}. Download it, run from "
            "the folder that holds `data`, or give --env-arg overrides=habitat.dataset.KEY=PATH."
        ) from None
    env = client("habitat.core.environments", _INSTALL).RLTaskEnv(config, first)
    return Habitat(env, index, scenes, lambda mine: dataset(mine).episodes)


def read_config(path: str, overrides: Sequence[str] | str, index: int) -> Any:
    """For copy number `index`. Habitat's configs all name GPU 0, so that is taken for no choice."""
    habitat, listed = client("habitat", _INSTALL), words("overrides", overrides)
    try:
        config = habitat.get_config(path, listed)
    except Exception as error:  # Hydra has many kinds.
        raise UsageError(
            f"Habitat cannot read the config {path!r}: {' '.join(str(error).split())}. Give a "
            "file, or one of Habitat's own, such as benchmark/nav/pointnav/pointnav_gibson.yaml."
        ) from None
    renderer = config.habitat.simulator.habitat_sim_v0
    if renderer.gpu_device_id == 0 and not any("gpu_device_id" in each for each in listed):
        with habitat.config.read_write(renderer):
            renderer.gpu_device_id = index % max(1, _count_gpus())
    return config


def _count_gpus() -> int:
    """As CUDA numbers them, which is how habitat-sim does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return len(visible.strip(", ").split(","))
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # There is no driver.
        lines = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=30).splitlines()
        return sum(line.startswith("GPU ") for line in lines)
    return 0


def is_rl_env(kind: Any) -> bool:
    ancestors = kind.__mro__ if inspect.isclass(kind) else ()
    return any((c.__module__, c.__name__) == ("habitat.core.env", "RLEnv") for c in ancestors)


def from_env(env: Any, index: int) -> Habitat:
    """The user's own, whose episodes are loaded already."""
    refuse_a_second()
    every = list(env.unwrapped.habitat_env.episodes)

    def load(mine: Sequence[str]) -> list[Any]:
        wanted = set(mine)
        return [episode for episode in every if episode.scene_id in wanted]

    return Habitat(env, index, sorted({episode.scene_id for episode in every}), load)


def refuse_a_second() -> None:
    if _open:
        raise UsageError(
            "A process can hold only one Habitat simulator. Leave --plan and --workers unset, or "
            "give as many workers as envs."
        )


class Habitat(Adapter):
    runs_as = LIBRARY
    render_mode = "rgb_array"

    def __init__(self, env: Any, index: int, scenes: Sequence[str], load: Loader) -> None:
        self.env, self._core = env, env.unwrapped.habitat_env
        self._index, self._scenes, self._load = index, scenes, load
        self._episodes = list(self._core.episodes)
        self._seen: Any = None
        self.observation_space = env.observation_space
        gym = self._core._config.get("gym", {})
        if gym.get("obs_keys") and env.observation_space is self._core.observation_space:
            keys = [key for setting in _OBSERVED for key in gym.get(setting) or ()]
            self.observation_space = Dict(_chosen(env.observation_space, keys, "sensor"))
        self.action_space = env.action_space
        self._as_its_own: Callable[[Any], Any] = lambda a: int(a) if a.shape == () else a
        if env.action_space is self._core.action_space:
            self._flatten_actions(gym.get("action_keys"))
        _open.append(self)

    def take_share(self, instances: int) -> None:
        """A change of scene reloads the simulator, so each copy keeps to a few."""
        if self._scenes:
            first = self._index % min(instances, len(self._scenes))
            self._episodes = self._load(self._scenes[first::instances])
            self._core.episodes = list(self._episodes)

    def sample_widely(self) -> None:
        """Habitat would play all of one scene's episodes before the next scene's."""
        with client("habitat", _INSTALL).config.read_write(self._core._config) as config:
            config.environment.iterator_options.group_by_scene = False

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.seed(seed)
            if self._episodes:  # Their order comes from the config's seed.
                with client("habitat", _INSTALL).config.read_write(self._core._config):
                    self._core._config.seed = seed
                self._core.episodes = list(self._episodes)
        self._seen = self.env.reset()
        return self._seen, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        self._seen, reward, done, info = self.env.step(self._as_its_own(action))
        core = self._core
        if not (done or core.episode_over):
            return self._seen, reward, False, False, info
        is_cut = bool(core.episode_over and core.task.is_episode_active)  # STOP ends the task.
        return self._seen, reward, not is_cut, is_cut, {**core.get_metrics(), **(info or {})}

    def render(self) -> Any:
        """Its cameras side by side, and the top-down map if the task measures one."""
        drawing = client("habitat.utils.visualizations.utils", _INSTALL)
        return drawing.observations_to_image(self._seen, self._core.get_metrics())

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self.env.close()

    def _flatten_actions(self, keys: Sequence[str] | None) -> None:
        """A choice among named actions, in the task's order, or else all their numbers in a row."""
        flat = client("habitat.gym.gym_wrapper", _INSTALL)
        named = self._core.action_space
        if keys:
            named = type(named)(_chosen(named, keys, "action"))
        self.action_space = box = flat.create_action_space(named)
        if box.shape:
            self._as_its_own = lambda a: flat.continuous_vector_action_to_hab_dict(named, box, a)
        elif keys:  # The task takes a number as a place among all of its actions.
            names = [name for name in self._core.task.actions if name in keys]
            self._as_its_own = lambda a: names[int(a)]


def _chosen(space: Any, keys: Sequence[str], kind: str) -> dict[str, Any]:
    for key in keys:
        if key not in space.spaces:
            raise UsageError(
                f"habitat.gym names the {kind} {key!r}, which the task lacks."
                f"{suggest(key, space.spaces)} It has: {', '.join(space.spaces)}."
            )
    return {key: space.spaces[key] for key in keys}

"""The standard Atari preprocessing, for a single env and for ALE's vector env.

That is up to 30 no-ops at the start, max-pooling over an action's last two frames, greyscale and
resizing. A lost life does not end an episode. Sticky actions stay as the id registers them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from outpace_worker.envs.registry import creator_of, make_registered

IMAGE_SIZE = (84, 84)
FPS = 60.0
DEFAULTS: dict[str, Any] = {
    "action_repeat": 4,
    "image_size": IMAGE_SIZE,
    "frame_stack": 4,
    "reward_clip": 1.0,
}
_NO_OPS = 30
_SHARED_ARGS = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def is_atari(registration: Any, args: dict[str, Any]) -> bool:
    from_pixels = {**registration.kwargs, **args}.get("obs_type") != "ram"
    return str(registration.entry_point).startswith("ale_py") and from_pixels


def make_single(registration: Any, args: dict[str, Any], repeat: int, size: tuple[int, int]) -> Any:
    from gymnasium.wrappers import AtariPreprocessing

    _silence_banner()
    env = make_registered(registration, {"obs_type": "grayscale", **args, "frameskip": 1})
    return AtariPreprocessing(env, noop_max=_NO_OPS, frame_skip=repeat, screen_size=size[::-1])


def make_vector(
    registration: Any, args: dict[str, Any], repeat: int, size: tuple[int, int], count: int
) -> Any:
    """Return ALE's threaded vector env, or None if its task would differ from `make_single`'s."""
    from gymnasium.spaces import Box
    from gymnasium.vector import VectorObservationWrapper

    if set(args) - set(_SHARED_ARGS):
        return None

    class OneFrame(VectorObservationWrapper):
        def observations(self, observations: Any) -> Any:
            return observations[:, 0]

    settings = {**registration.kwargs, **args}
    env = creator_of("ale_py.vector_env:AtariVectorEnv")(
        game=settings["game"],
        num_envs=count,
        frameskip=repeat,
        maxpool=repeat > 1,
        img_height=size[0],
        img_width=size[1],
        noop_max=_NO_OPS,
        stack_num=1,  # The rollout stores each frame once, and stacks them itself.
        reward_clipping=False,  # Returns are reported as the game scores them.
        use_fire_reset=False,
        **{key: settings[key] for key in _SHARED_ARGS if key in settings},
    )
    wrapped = OneFrame(env)
    wrapped.single_observation_space = Box(0, 255, size, np.uint8)
    return wrapped


def _silence_banner() -> None:
    """Stop ALE from printing its banner for every instance."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Warning)

"""Drive around a track, seen from above. It needs `pip install "gymnasium[box2d]"`.

outpace train examples/car_racing.py:make --set action_repeat=4 --set frame_stack=2 --time 1h
"""

import gymnasium
import numpy as np

ZOOM_STEPS = 50  # The camera zooms in at the start, so these frames are skipped.
MAX_IDLE_STEPS = 100  # An episode is truncated after this many steps with no new road tile.


class Race(gymnasium.Wrapper):
    """Skips the opening zoom, and truncates an episode when the car makes no progress."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        for _ in range(ZOOM_STEPS):
            obs, *_, info = self.env.step(np.zeros_like(self.action_space.high))
        self._idle_steps = 0
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._idle_steps = 0 if reward > 0 else self._idle_steps + 1
        return obs, reward, terminated, truncated or self._idle_steps >= MAX_IDLE_STEPS, info


def make() -> gymnasium.Env:
    return Race(gymnasium.make("CarRacing-v3", render_mode="rgb_array"))

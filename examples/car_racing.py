"""Drive around a track, seen from above. It needs `pip install "gymnasium[box2d]"`.

outpace train examples/car_racing.py:make --set action_repeat=4 --set frame_stack=2 --time 1h
"""

import gymnasium

ZOOM_STEPS = 50  # The camera flies in first, and those frames look like no others.
PATIENCE = 100  # Steps with no new tile of road, after which a car is taken to be lost.


class Race(gymnasium.Wrapper):
    def reset(self, **keywords):
        observation, info = self.env.reset(**keywords)
        for _ in range(ZOOM_STEPS):
            observation, *_, info = self.env.step(self.action_space.high * 0)
        self._idle_steps = 0
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._idle_steps = 0 if reward > 0 else self._idle_steps + 1
        return observation, reward, terminated, truncated or self._idle_steps >= PATIENCE, info


def make() -> gymnasium.Env:
    return Race(gymnasium.make("CarRacing-v3", render_mode="rgb_array"))

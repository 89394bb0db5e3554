"""Envs whose every picture says which step of which copy it shows."""

import ctypes
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

MARKUP = "<img src=x onerror=document.title='owned'>"


class Numbered(gymnasium.Env):
    """Each pixel is (step, copy, episode). A step pays its own number, and half its action."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 40}

    def __init__(self, index=0, length=12, camera=False, scene="fine", delay=0.0, fails_at=None):
        self.index, self.length, self.scene, self.delay = index, length, scene, delay
        self.has_camera, self.fails_at = camera, fails_at
        state = Box(0, 255, (3,))
        pictures = {"camera": Box(0, 255, (16, 16, 3), np.uint8), "depth": Box(0, 300, (16, 16, 1))}
        self.observation_space = Dict({MARKUP: state, **pictures}) if camera else state
        self.action_space = Discrete(2)
        self.episode = self.all_steps = self.renders = 0
        self.canvas = np.zeros((20, 30, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = 0, (self.episode + 1) % 256
        return self.seen(), {}

    def step(self, action):
        time.sleep(self.delay)
        self.t, self.all_steps = self.t + 1, self.all_steps + 1
        if self.all_steps == self.fails_at:
            raise RuntimeError(MARKUP)
        reward, is_over = self.t - 1 + action / 2, self.t == self.length
        info = {"t": self.t, "copy": self.index, "episode": self.episode, "a/b": 1, "words": "no"}
        return self.seen(), reward, is_over, False, info

    def seen(self):
        state = np.float32([self.t, self.index, self.episode])
        if not self.has_camera:
            return state
        depth = self.t + np.linspace(0, 1, 256, dtype=np.float32).reshape(16, 16, 1)
        return {MARKUP: state, "camera": np.tile(state, (16, 16, 1)).astype("u1"), "depth": depth}

    def render(self):
        if self.scene == "raises":
            raise RuntimeError(MARKUP)
        self.renders += 1
        if self.scene == "segfault" and self.renders == 3:
            ctypes.string_at(0)
        if self.scene == "dice":
            np.random.random()
        self.canvas[:] = self.t, self.index, self.episode  # The same array each time.
        return self.canvas


def numbered_vector(mode):
    makers = [lambda index=index: Numbered(index, 5 + index) for index in range(3)]
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)


class Tied(Numbered):
    """Every step pays 1. Copy 0's first two episodes are short, so it plays more than count."""

    def step(self, action):
        self.length = 2 if self.index == 0 and self.episode < 3 else 5
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


class Dicey(Numbered):
    """It draws on the global generator, to step and to render."""

    def __init__(self):
        super().__init__(scene="dice", delay=0.0005)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.random(), *rest
